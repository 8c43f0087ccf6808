# shellcheck shell=bash disable=SC2154 # lib.sh sets the variables.
# Faults for systemd.sh to cause while the agent collects: an OOM kill, a frozen cgroup and a stepped clock.

# Each file is kept for a different reason: a holder, a custodian, a live creator, and its age.
kept_files=()

survive_faults() {
    local pid
    pid=$(agent_pid)
    oom_kill
    make_live_objects
    frozen_cgroup
    stepped_clock
    check "the agent did not restart during the faults" same "$(agent_pid)" "$pid"
    systemctl stop queue
    rm -f "${kept_files[@]:1}"
}

oom_kill() {
    systemd-run --quiet --unit greedy --uid researcher --property MemoryMax=60M \
        sh -c 'head -c 40M /dev/zero >/dev/shm/greedy; until [ -e /run/more ]; do sleep 1; done; head -c 40M /dev/zero >>/dev/shm/greedy'
    # On older kernels this counter lags by a few pages.
    eventually "the agent sees a job near its memory limit" metric_reaches "$(mib 39)" workload_memory_shared_bytes workload=greedy.service
    touch /run/more
    eventually "the agent records the job's OOM kill" metric_reaches 1 incidents_total cause=memory_limit
    rm /dev/shm/greedy
    check "the OOM killer would choose the agent last" same "$(cat "/proc/$(agent_pid)/oom_score_adj")" -900
}

make_live_objects() {
    printf '[[gc.rules]]\naction = "collect"\nproducer = "nccl"\nmin_age = "1h"\n' >>/etc/shmwarden/config.toml
    systemctl reload shmwarden
    # A copy of sleep is enough, since the agent recognises a custodian by its name.
    cp /bin/sleep /usr/local/bin/torch_shm_manager
    systemd-run --quiet --unit queue --uid researcher --service-type exec torch_shm_manager inf
    kept_files=(/dev/shm/torch_*_77_0 /dev/shm/torch_99997_1_0 "/dev/shm/__KMP_REGISTERED_LIB_$(main_pid trainer)_1000" /dev/shm/nccl-young1)
    for file in "${kept_files[@]:1}"; do install -o researcher -m600 /etc/hostname "$file"; done
    eventually "three objects wait, with no holder" metric_is 3 segments verdict=waiting
}

# The removal of a new orphan shows that a pass has also checked the older objects, which are past min_age too.
collects_new_orphan() {
    install -o researcher -m600 /etc/hostname /dev/shm/mpich_shar_tmpAb12Cd
    eventually "$1: the agent collects a new orphan" not test -e /dev/shm/mpich_shar_tmpAb12Cd
    check "$1: the agent removes nothing that is live or young" ls "${kept_files[@]}"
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
        check "clock $step: the agent is healthy" curl -sSf "$agent_url/-/healthy"
        check "clock $step: the agent's data has not aged" not metric_reaches 600 data_age_seconds
    done
    check "the steps made no incident" metric_is "$incidents" incidents_total
    date --set '+1 day' >/dev/null
}
