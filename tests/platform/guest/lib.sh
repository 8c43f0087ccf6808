# shellcheck shell=bash
# Shared by the scripts in this folder, which run in the guest. Packages are in /guest/dist.
# shellcheck source=tests/platform/guest/checks.sh
source /guest/tests/checks.sh
trap '[ $? = 0 ] || show_logs >&2' EXIT

agent_url=http://127.0.0.1:10746
drop_ins=/etc/systemd/system/shmwarden.service.d
logged_units=(shmwarden)

show_logs() {
    for unit in "${logged_units[@]}"; do
        journalctl --no-pager --quiet --lines 20 --output cat --unit "$unit" | cut -c1-400
    done
    curl -s -m 10 "$agent_url/metrics" | grep -E '^shmwarden_(mount_info|segment_bytes|workload_(shm_b|memory_l)|gc_|blind|probe)' |
        grep -v ' 0$' || true
}

# metric NAME [LABEL=VALUE]...: the sum of the matching series, or "absent". Fails without an agent.
metric() {
    local series label
    series=$(curl -sSf -m 30 "$agent_url/metrics") || return
    series=$(grep "^shmwarden_$1[{ ]" <<<"$series") || true
    for label in "${@:2}"; do
        series=$(grep -F -e "{${label%%=*}=\"${label#*=}\"" -e ",${label%%=*}=\"${label#*=}\"" <<<"$series") || true
    done
    if [ -n "$series" ]; then awk '{ sum += $NF } END { printf "%.0f\n", sum }' <<<"$series"; else echo absent; fi
}

# metric_is VALUE NAME [LABEL=VALUE]...
metric_is() {
    same "$(metric "${@:2}")" "$1"
}

# metric_reaches VALUE NAME [LABEL=VALUE]...
metric_reaches() {
    local value
    value=$(metric "${@:2}") && [ "$value" != absent ] && [ "$value" -ge "$1" ]
}

mib() {
    echo $(($1 << 20))
}

node_shared_mib() {
    # The kernel counts Shmem per CPU. Reading stat_refresh brings the total up to date.
    cat /proc/sys/vm/stat_refresh
    awk '/^Shmem:/ { print int($2 / 1024) }' /proc/meminfo
}

# install_deb REVISION
install_deb() {
    dpkg --install /guest/dist/shmwarden_*-"$1"_*.deb >install.log
}

listens_on() {
    same "$(ss -Hltn 'sport = 10746' | awk '{ print $4 }')" "$1"
}

# Follows the steps that the install message in install.log gives.
open_the_port() {
    sed -i "s/^listen_address.*/$(sed -n 's/.*config.toml, set: //p' install.log)/" /etc/shmwarden/config.toml
    eval "$(sed -n 's/.*Run: //p' install.log)"
}

# configure_gc MODE. Under emulation the default CPU budget would leave minutes between inventories.
configure_gc() {
    cat >/etc/shmwarden/config.toml <<END
[web]
listen_address = ":10746"
[scan]
inventory_interval = "1s"
cpu_percent = 50
extra_mounts = ["/srv/ramdisk"]
[gc]
mode = "$1"
min_age = "2s"
interval = "2s"
END
}

# Follows the steps in the drop-in's header.
add_drop_in() {
    ln -s "/usr/share/shmwarden/systemd/$1" "$drop_ins/"
    systemctl daemon-reload && systemctl restart shmwarden
}

# Prints a tar archive of a root file system that holds only busybox.
busybox_root() {
    local root
    root=$(mktemp -d)
    chmod 755 "$root"
    install -D /bin/busybox "$root/bin/busybox"
    chroot "$root" /bin/busybox --install -s /bin
    tar -c -C "$root" .
}

# Starts two units. `trainer` has a memory limit and holds every kind of segment. `isolated` has its own
# namespaces and /dev/shm, like a container.
start_workloads() {
    systemd-run --quiet --unit trainer --uid researcher --property MemoryMax=200M /guest/tests/hold.py
    systemd-run --quiet --unit isolated unshare --mount --pid --ipc --fork --mount-proc sh -c \
        'mount -t tmpfs -o size=32m shm /dev/shm && head -c 1M /dev/zero >/dev/shm/isolated && exec sleep inf'
    eventually "the workloads have started" test -s /dev/shm/private/data -a -s "$(isolated_shm)/isolated"
}

isolated_shm() {
    echo "/proc/$(main_pid isolated)/root/dev/shm"
}

# leave_orphans FOLDER: creates the files that a user's killed PyTorch and joblib processes leave, 3 MiB in all.
leave_orphans() {
    local folder=$1/joblib_memmapping_folder_99998_0a1b2c3d4e5f60718293a4b5c6d7e8f9_00112233445566778899aabbccddeeff
    install -d -o researcher -m700 "$folder"
    head -c 1M /dev/zero | install -o researcher -m600 /dev/stdin "$folder/1-2-3.pkl"
    head -c 2M /dev/zero | install -o researcher -m600 /dev/stdin "$1/torch_99999_12345_0"
}

# collects_beside_a_busy_job [SYSTEMD-RUN OPTION]...
# Checks that an agent in enforce can read which torch_shm_manager a job is connected to.
# shellcheck disable=SC2120
collects_beside_a_busy_job() {
    local unit busy killed
    for unit in busy killed; do
        systemd-run --quiet --collect --unit "$unit" --uid researcher "$@" /guest/tests/stand_in_job.py
        eventually "the $unit job has a tensor" test -e "/dev/shm/torch_$(main_pid "$unit")_88_0"
    done
    busy=/dev/shm/torch_$(main_pid busy)_88_0 killed=/dev/shm/torch_$(main_pid killed)_88_0
    eventually "the agent sees the tensor held" metric_reaches 1 workload_shm_segments workload=killed.service
    systemctl kill --signal KILL killed
    eventually "a killed job's tensor is removed beside an older, busy job $*" not test -e "$killed"
    check "the busy job's tensor stays" test -e "$busy"
    systemctl stop busy
    rm -f "$busy"
}

has_orphans() {
    compgen -G "$1/torch_99999_*" || compgen -G "$1/joblib_*"
}

main_pid() {
    systemctl show --property MainPID --value "$1"
}

agent_pid() {
    main_pid shmwarden
}
