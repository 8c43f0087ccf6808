#!/bin/bash
# Test relief and `grow` with Docker and Podman containers, under the packaged unit.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh

# configure_relief MODE MAX_MOUNT_SIZE
configure_relief() {
    printf '[relief]\nmode = "%s"\nmax_mount_size = "%s"\n' "$1" "$2" >/etc/shmwarden/config.toml
    eventually "relief.mode is $1, up to $2" prints "relief.mode is $1, and relief.max_mount_size is $2" journalctl --unit shmwarden
}

# start RUNTIME NAME [OPTION]...: starts an idle container, with the runtime's default /dev/shm.
start() {
    "$1" run --detach --name "$2" --network none --stop-signal KILL "${@:3}" localhost/busybox /bin/sleep inf >/dev/null
}

# start_watched NAME [OPTION]...: starts a Docker container, and waits until the agent has found its 64 MiB.
start_watched() {
    start docker "$@"
    eventually "the agent finds $1" metric_is "$(mib 64)" mount_size_bytes "mount=$1:/dev/shm"
}

# write RUNTIME NAME MIB: a process of the container adds this much to its /dev/shm, at up to 20 MiB a second.
write() {
    "$1" exec "$2" /bin/sh -ec "for _ in \$(seq $(($3 / 2))); do dd if=/dev/zero bs=1M count=2 >>/dev/shm/data; sleep 0.1; done" \
        2>write.log
}

runs_out_of_space() {
    ! write "$@" && grep -q 'No space left' write.log
}

# size_mib RUNTIME NAME
size_mib() {
    echo $(($(stat --file-system --format '%b * %S' "/proc/$("$1" inspect --format '{{.State.Pid}}' "$2")/root/dev/shm") >> 20))
}

remove() {
    docker rm --force "$@" >/dev/null
}

fd_limits_are() {
    same "$(awk '/open files/ { print $4, $5 }' "/proc/$(main_pid opener)/limits")" "$1"
}

install_deb 1
mkdir -p /etc/docker
echo '{"bridge": "none", "iptables": false}' >/etc/docker/daemon.json
systemctl start docker
for runtime in docker podman; do
    busybox_root | "$runtime" import - localhost/busybox >/dev/null 2>&1
done
systemd-run --quiet --unit opener --uid researcher --property LimitNOFILE=256:400 \
    python3 -c 'import os, signal; [os.dup(0) for _ in range(230)]; signal.pause()'

start_watched unhelped
check "with the defaults a container runs out of space" runs_out_of_space docker unhelped 80
check "with the defaults the mount keeps its size" same "$(size_mib docker unhelped)" 64

configure_relief enforce 1GiB
eventually "without relief.conf the agent logs what is missing" prints relief.conf journalctl --unit shmwarden
check "without relief.conf doctor says what is missing" prints relief.conf shmwarden doctor
configure_relief dry-run 1GiB
add_drop_in relief.conf
eventually "a dry run reports the mount and the process" metric_is 2 relief_decisions_total outcome=would_raise
check "the mount still has its size" same "$(size_mib docker unhelped)" 64
check "the process still has its limit" fd_limits_are "256 400"
check "the audit log is empty" not test -s /var/lib/shmwarden/audit.jsonl
remove unhelped

configure_relief enforce 100MiB
eventually "another user's soft limit is raised, up to the hard limit" fd_limits_are "400 400"
check "with relief.conf the agent misses no privilege" json_has '.agent.troubles == []' shmwarden status --json
start_watched capped
check "a container is not helped past max_mount_size" runs_out_of_space docker capped 120
check "its mount has that size" same "$(size_mib docker capped)" 100
remove capped

configure_relief enforce 2GiB
start_watched helped
check "a container that outgrows its 64 MiB finishes" write docker helped 150
check "the metric names its workload" metric_reaches 1 relief_timestamp_seconds workload=helped outcome=raised
check "the audit log has the change" json_has 'any(.[]; .event == "relief_intent" and .workload == "helped")' \
    jq --slurp . /var/lib/shmwarden/audit.jsonl
remove helped

start_watched limited --memory 160m --memory-swap 160m
check "a container runs out of space before it reaches its memory limit" runs_out_of_space docker limited 200
check "it was helped up to there" test "$(size_mib docker limited)" -gt 100
check "grow refuses to pass the memory limit" prints 'memory limit of 160 MiB' shmwarden grow limited:/dev/shm --size 160MiB
check "nothing was OOM-killed" grep -qx 'oom_kill 0' /proc/vmstat
remove limited

start_watched owner --ipc shareable
start docker joined --ipc container:owner --memory 100m
check "a shared mount keeps to the memory limit of each container" \
    prints 'memory limit of 100 MiB' shmwarden grow owner:/dev/shm --size 160MiB
remove joined owner

mount -o remount,size=64m /dev/shm
start docker host-ipc --ipc host
check "a container with --ipc=host runs out of space" runs_out_of_space docker host-ipc 80
check "grow refuses the host's /dev/shm" prints 'belongs to the host' shmwarden grow /dev/shm --size 128MiB
check "the host's /dev/shm keeps its size" same "$(size_mib docker host-ipc)" 64
rm /dev/shm/data
remove host-ipc

systemctl stop shmwarden
for runtime in docker podman; do
    start "$runtime" "grown-$runtime"
    check "$runtime: grow enlarges a running container's /dev/shm" shmwarden grow "grown-$runtime:/dev/shm" --size 128MiB
    check "$runtime: the container can use the room" write "$runtime" "grown-$runtime" 80
    "$runtime" rm --force "grown-$runtime" >/dev/null
done
