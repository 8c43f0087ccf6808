# shellcheck shell=bash disable=SC2154 # lib.sh sets the variables.
# What only a guest can do to a collecting agent: an OOM kill, a frozen cgroup and a stepped clock.

# Each is kept for a reason of its own: a holder, a custodian, a live creator, and its age.
kept_files=()

survive_troubles() {
    local pid
    pid=$(agent_pid)
    oom_kill
    make_live_objects
    frozen_cgroup
    stepped_clock
    check "the agent ran through all of that" same "$(agent_pid)" "$pid"
    systemctl stop queue
    rm -f "${kept_files[@]:1}"
}

oom_kill() {
    systemd-run --quiet --unit greedy --uid researcher --property MemoryMax=60M \
        sh -c 'head -c 40M /dev/zero >/dev/shm/greedy; until [ -e /run/more ]; do sleep 1; done; head -c 40M /dev/zero >>/dev/shm/greedy'
    # Older kernels hold a few pages of this count back.
    eventually "it sees a job near its memory limit" metric_reaches "$(mib 39)" workload_memory_shared_bytes workload=greedy.service
    touch /run/more
    eventually "it records the job's OOM kill" metric_reaches 1 incidents_total cause=memory_limit
    rm /dev/shm/greedy
    check "the OOM killer would take the agent last" same "$(cat "/proc/$(agent_pid)/oom_score_adj")" -900
}

make_live_objects() {
    printf '[[gc.rules]]\naction = "collect"\nproducer = "nccl"\nmin_age = "1h"\n' >>/etc/shmwarden/config.toml
    systemctl reload shmwarden
    # A stand-in, since only the name makes a custodian.
    cp /bin/sleep /usr/local/bin/torch_shm_manager
    systemd-run --quiet --unit queue --uid researcher --service-type exec torch_shm_manager inf
    kept_files=(/dev/shm/torch_*_77_0 /dev/shm/torch_99997_1_0 "/dev/shm/__KMP_REGISTERED_LIB_$(main_pid trainer)_1000" /dev/shm/nccl-young1)
    for file in "${kept_files[@]:1}"; do install -o researcher -m600 /etc/hostname "$file"; done
    eventually "three objects wait, with no holder" metric_is 3 segments verdict=waiting
}

# Its removal shows that a pass has judged every older object, at more than the minimum age.
collects_new_orphan() {
    install -o researcher -m600 /etc/hostname /dev/shm/mpich_shar_tmpAb12Cd
    eventually "$1: it collects a new orphan" not test -e /dev/shm/mpich_shar_tmpAb12Cd
    check "$1: it removes nothing that is live or young" ls "${kept_files[@]}"
}

frozen_cgroup() {
    local unit
    for unit in trainer queue; do echo 1 >"/sys/fs/cgroup/system.slice/$unit.service/cgroup.freeze"; done
    eventually "a job and a custodian are frozen" not grep 'frozen 0' /sys/fs/cgroup/system.slice/{trainer,queue}.service/cgroup.events
    collects_new_orphan "frozen"
    check "frozen: a fresh scan reads all that the job holds" \
        json_has ".processes[] | select(.workload == \"trainer.service\") | .shm_bytes == $(mib 21)" shmwarden ps --json
    for unit in trainer queue; do echo 0 >"/sys/fs/cgroup/system.slice/$unit.service/cgroup.freeze"; done
}

stepped_clock() {
    local step incidents
    incidents=$(metric incidents_total)
    for step in '+1 day' '-2 days'; do
        date --set "$step" >/dev/null
        shmwarden gc --apply >/dev/null
        collects_new_orphan "clock $step"
        check "clock $step: it is healthy" curl -sSf "$agent_url/-/healthy"
        check "clock $step: its data has not aged" not metric_reaches 600 data_age_seconds
    done
    check "the steps made no incident" metric_is "$incidents" incidents_total
    date --set '+1 day' >/dev/null
}
