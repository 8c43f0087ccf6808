#!/bin/bash
# Test the .deb under systemd, from install to purge. Needs revisions 1 and 2 of the package.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
# shellcheck source=tests/platform/guest/faults.sh
source /guest/tests/faults.sh

# stable_metrics URL EXCLUDE: prints an agent's series that do not change over time, except those that match EXCLUDE.
stable_metrics() {
    curl -sSf "$1/metrics" |
        grep -E '^shmwarden_(segments|segment_bytes|mount_(named|unlinked|unattributed)_bytes|blind_spots|probe_)|^shmwarden_workload_(shm|memory_limit).*trainer' |
        grep -v -e pending_processes -e "$2" | sort
}

# sees_what_root_sees EXCLUDE
sees_what_root_sees() {
    local root_metrics
    root_metrics=$(stable_metrics http://127.0.0.1:10747 "$1") && diff <(stable_metrics "$agent_url" "$1") - <<<"$root_metrics"
}

start_as_root() {
    systemd-run --quiet --unit as-root --property RuntimeDirectory=as-root --property StateDirectory=as-root \
        shmwarden serve --config /guest/as-root.toml --web.listen-address 127.0.0.1:10747
}

exposure_is_low() {
    local score
    score=$(systemd-analyze security shmwarden | sed -n 's/.*Overall exposure level.*: \([0-9.]*\) .*/\1/p')
    check "systemd-analyze security scores the unit $score $1" test "${score/./}" -le 30
}

restarted_since() {
    systemctl is-active shmwarden && [ "$(agent_pid)" != "$1" ]
}

last_watchdog_ping() {
    systemctl show --property WatchdogTimestampMonotonic --value shmwarden
}

pinged_watchdog_since() {
    [ "$(last_watchdog_ping)" -gt "$1" ]
}

install_and_start() {
    start_workloads
    install_deb 1
    check "the install enables the service" systemctl is-enabled shmwarden
    check "the agent is ready when the install returns" curl -sSf "$agent_url/-/ready"
    check "the agent listens on loopback only" listens_on 127.0.0.1:10746
    check "the agent runs as its own user" same "$(stat -c %U "/proc/$(agent_pid)")" shmwarden
    check "the agent sizes unlinked segments, open or only mapped" metric_is "$(mib 6)" mount_unlinked_bytes mount=/dev/shm
    check "the agent names a unit and reads its memory limit" \
        metric_is "$(mib 200)" workload_memory_limit_bytes workload=trainer.service
    exposure_is_low "as installed"
    open_the_port
    check "the steps of the install message open the port" listens_on '*:10746'
}

# scrape_shows_trainer COMMAND...: succeeds if a scrape under this command includes the researcher's job.
scrape_shows_trainer() {
    local metrics
    metrics=$("$@" curl -sSf "$agent_url/metrics") || failed "$* could not scrape"
    grep -q trainer.service <<<"$metrics"
}

under_hidepid() {
    local other_user=(setpriv --reuid 1002 --regid 1002 --clear-groups)
    check "any user gets all metrics" scrape_shows_trainer "${other_user[@]}"
    mount -o remount,hidepid=2 /proc
    check "under hidepid, another user does not see the job" not scrape_shows_trainer "${other_user[@]}"
    check "under hidepid, the job's owner sees the job" scrape_shows_trainer runuser -u researcher --
    check "under hidepid, root sees the job" scrape_shows_trainer env
    check "under hidepid, a dynamic user sees the job" scrape_shows_trainer systemd-run --quiet --pipe --property DynamicUser=yes
    mount -o remount,hidepid=0 /proc
}

reload() {
    local pid
    pid=$(agent_pid)
    echo '[gc' >/etc/shmwarden/config.toml
    check "a reload fails on a bad config" not systemctl reload shmwarden
    configure_gc enforce
    sed 's/"enforce"/"off"/' /etc/shmwarden/config.toml >/guest/as-root.toml
    systemctl reload shmwarden
    eventually "a reload applies a good config" metric_is 1 gc_mode mode=enforce
    check "neither reload restarts the agent" same "$(agent_pid)" "$pid"
}

compare_with_root() {
    start_as_root
    check "the agent reports the IPC namespace that it may not enter" metric_is 1 blind_spots reason=ipc_namespaces
    eventually "apart from that, the agent sees what root sees" sees_what_root_sees ipc_namespaces
    systemctl stop as-root
}

collect() {
    local folder
    for folder in /dev/shm "$(isolated_shm)" /srv/ramdisk; do leave_orphans "$folder"; done
    eventually "the agent finds orphans, in a container and in a configured mount too" metric_is "$(mib 9)" orphan_bytes
    check "without enforce.conf the agent logs what is missing" prints enforce.conf journalctl --unit shmwarden
    check "without enforce.conf the agent removes nothing" has_orphans /dev/shm

    add_drop_in enforce.conf
    eventually "with enforce.conf the agent removes a user's files and folders" metric_is "$(mib 9)" gc_freed_bytes_total
    for folder in /dev/shm "$(isolated_shm)" /srv/ramdisk; do check "the orphans are gone from $folder" not has_orphans "$folder"; done
    check "held files and users' data stay" ls /dev/shm/torch_*_77_0 /dev/shm/private/data "$(isolated_shm)/isolated"
}

watchdog() {
    local pid
    eventually "the agent pings the watchdog" pinged_watchdog_since "$(last_watchdog_ping)"
    printf '[Service]\nWatchdogSec=5s\nRestartSec=0\n' >"$drop_ins/watchdog.conf"
    add_drop_in sys-admin.conf
    pid=$(agent_pid)
    kill -STOP "$pid"
    eventually "the watchdog restarts a stuck agent" restarted_since "$pid"
    rm "$drop_ins/watchdog.conf"
}

upgrade() {
    local pid config
    pid=$(agent_pid)
    config=$(cat /etc/shmwarden/config.toml)
    install_deb 2
    check "an upgrade restarts the agent" restarted_since "$pid"
    check "an upgrade keeps the config" same "$(cat /etc/shmwarden/config.toml)" "$config"
    check "an upgrade keeps the drop-ins" prints cap_fowner systemctl show --property AmbientCapabilities shmwarden
    check "an upgrade keeps the audit log" grep -rq torch_99999_12345_0 /var/lib/shmwarden
    check "an upgrade keeps the incidents, and a user can ask for their own" \
        prints memory_limit runuser -u researcher -- shmwarden incidents --json
}

with_both_drop_ins() {
    local pid
    pid=$(main_pid isolated)
    start_as_root
    nsenter --target "$pid" --ipc --setuid 1000 ipcmk --shmem 1M --mode 600 >/dev/null
    eventually "with sys-admin.conf the agent sees a container's System V segment" metric_is 2 segments kind=sysv
    eventually "the agent sees everything that root sees" sees_what_root_sees '^$'
    systemctl stop as-root
    printf '[[gc.rules]]\naction = "collect"\nproducer = "sysv"\n' >>/etc/shmwarden/config.toml
    eventually "the agent removes that segment once a rule collects it" metric_is 1 gc_removed_total producer=sysv
    check "the attached segment stays" same "$(ipcs --shmems | grep -c researcher)" 1
    exposure_is_low "with both drop-ins"
}

purge() {
    dpkg --purge shmwarden >/dev/null
    check "a purge stops the agent" not pgrep -x shmwarden
    check "a purge leaves no file" same "$(find /etc /run/shmwarden* /usr/{bin,lib/systemd,share/{doc,man/man1,shmwarden*}} \
        /var/lib/{shmwarden*,systemd} -name '*shmwarden*' 2>/dev/null || true)" ''
}

mkdir /srv/ramdisk
mount -t tmpfs -o size=32m ramdisk /srv/ramdisk
install_and_start
under_hidepid
reload
compare_with_root
collect
collects_beside_a_busy_job
collects_beside_a_busy_job --property PrivateNetwork=yes
survive_faults
watchdog
upgrade
with_both_drop_ins
purge
