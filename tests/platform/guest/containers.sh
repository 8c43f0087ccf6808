#!/bin/bash
# Test the packaged agent with Docker and Podman containers.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
logged_units+=(docker)

node_shared_mib_at_most() {
    [ "$(node_shared_mib)" -le "$1" ]
}

test_runtime() {
    local runtime=$1 name=trainer-$1 before pid
    busybox_root | "$runtime" import - localhost/busybox >/dev/null 2>&1
    before=$(node_shared_mib)
    "$runtime" run --detach --name "$name" --network none --shm-size 64m --memory 200m localhost/busybox /bin/sh -c \
        'trap exit TERM; exec 3>/dev/shm/batch; rm /dev/shm/batch; dd if=/dev/zero bs=1M count=48 >&3; sleep inf & wait' >/dev/null

    eventually "$runtime: the container appears under its name with its 48 MiB" \
        metric_is "$(mib 48)" workload_shm_bytes "workload=$name" workload_kind=container
    check "$runtime: the container has its memory limit" metric_is "$(mib 200)" workload_memory_limit_bytes "workload=$name"
    check "$runtime: the container's /dev/shm is listed with 64 MiB" metric_is "$(mib 64)" mount_size_bytes "mount=$(mount_of "$name")"
    check "$runtime: ps names the container" json_has "any(.processes[]; .workload == \"$name\")" shmwarden ps --json

    # An agent that starts now gets a copy of the host's mounts, and Podman's /dev/shm is among them.
    systemctl restart shmwarden
    pid=$(agent_pid)
    eventually "$runtime: a restarted agent finds the container" metric_is "$(mib 48)" workload_shm_bytes "workload=$name"
    leave_orphans "/proc/$("$runtime" inspect --format '{{.State.Pid}}' "$name")/root/dev/shm"
    eventually "$runtime: orphans inside the container are removed" metric_is "$(mib 3)" gc_freed_bytes_total

    head -c 10M /dev/zero >"/proc/$("$runtime" inspect --format '{{.State.Pid}}' "$name")/root/dev/shm/data"
    eventually "$runtime: a named file inside the container is counted" metric_is "$(mib 10)" mount_named_bytes "mount=$(mount_of "$name")"
    check "$runtime: the node holds that memory" not node_shared_mib_at_most $((before + 55))
    "$runtime" stop "$name" >/dev/null
    eventually "$runtime: stopping the container frees its memory" node_shared_mib_at_most $((before + 3))
    eventually "$runtime: the container's series disappear" metric_is absent mount_info "workload=$name"
    check "$runtime: the agent ran throughout" same "$(agent_pid)" "$pid"
}

mount_of() {
    curl -sSf "$agent_url/metrics" | grep "^shmwarden_mount_info.*workload=\"$1\"" | sed 's/.*[{,]mount="\([^"]*\)".*/\1/'
}

install_deb 1
configure_gc enforce
add_drop_in enforce.conf

mkdir -p /etc/docker
echo '{"bridge": "none", "iptables": false}' >/etc/docker/daemon.json
systemctl start docker
test_runtime docker
test_runtime podman

for runtime in docker podman; do
    "$runtime" load --quiet --input /guest/dist/shmwarden-*-image-*.tar >/dev/null
    check "$runtime: the agent's own image loads and runs" \
        prints '^shmwarden [0-9]' "$runtime" run --rm --network none "shmwarden:$(shmwarden --version | cut -d' ' -f2)" --version
done
