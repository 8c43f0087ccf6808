#!/bin/bash
# Test the aarch64 packages in the guest of tests/guest/arm/run.
#
#   arm.sh PAGE_BYTES hooks|no-hooks
#
# The arguments say what to expect of the guest's kernel: its page size, and whether BPF can trace its functions.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
trap '[ $? = 0 ] || tail -n 30 ./*.log ./*.json >&2' EXIT
as_researcher=(setpriv --reuid 1000 --regid 1000 --clear-groups env HOME=/tmp)

inventory() {
    local probe=$1 holder=$2 expected
    expected=$(jq -nc '[["named", 1], ["unlinked", 2], ["memfd", 3], ["unlinked", 4], ["anonymous", 5], ["sysv", 6]]')
    shmwarden ls --json --probe "$probe" >ls.json
    check "$probe: ls has every kind of segment, with its size and its holder" same "$(jq -c "[.segments[]
        | select(.holders == [$holder]) | [.kind, .allocated_bytes / $(mib 1)]] | sort_by(.[1])" ls.json)" "$expected"
    check "$probe: status accounts for every byte" json_has "any(.mounts[]; .id == \"/dev/shm\" and .named_bytes == $(mib 8)
        and .unlinked_bytes == $(mib 6) and .unattributed_bytes == 0)" shmwarden status --json --probe "$probe"
    local descriptors=("/proc/$holder/fd"/*)
    check "$probe: ps counts mappings and descriptors as /proc does" json_has "any(.processes[]; .pid == $holder
        and .mappings == $(wc -l <"/proc/$holder/maps") and .open_fds == ${#descriptors[@]})" shmwarden ps --json --probe "$probe"

    leave_orphans /dev/shm
    check "$probe: gc frees the orphans" \
        json_has ".freed_bytes == $(mib 3)" shmwarden gc --apply --min-age 0s --json --probe "$probe"
    check "$probe: gc keeps held files and users' data" ls /dev/shm/torch_*_77_0 /dev/shm/private/data
}

# agent PROBE [COMMAND...]: runs the command while an agent serves.
agent() {
    local pid
    shmwarden serve --probe "$1" >agent.log 2>&1 &
    pid=$!
    eventually "$1: the agent serves the unlinked bytes" metric_is "$(mib 6)" mount_unlinked_bytes mount=/dev/shm
    check "$1: the agent uses that probe" metric_is 1 probe_info "probe=$1"
    "${@:2}"
    kill "$pid"
    wait "$pid"
}

records_brief_limit_hit() {
    "${as_researcher[@]}" bash -c 'ulimit -n 32; while exec {copy}</dev/null; do :; done' 2>/dev/null || true
    eventually "bpf: a hook records a brief hit of the limit on open files" metric_reaches 1 incidents_total cause=fd_limit
}

# This job fills /dev/shm through a mapping, as a DataLoader worker does, and dies of SIGBUS.
run_explains_a_full_mount() {
    local status=0
    "${as_researcher[@]}" shmwarden run --report /tmp/report.json -- python3 -c '
import mmap, tempfile, time
file = tempfile.TemporaryFile(dir="/dev/shm")
file.truncate(100 << 20)
memory = mmap.mmap(file.fileno(), 0)
while True:
    memory.write(bytes(1 << 20))
    time.sleep(0.2)' >job.log 2>&1 || status=$?
    check "run ends as the job did" same "$status" 135
    check "run finds that /dev/shm was full" jq -e '.findings[0].cause == "shm_full"' /tmp/report.json
}

check "the guest is $(uname -srm), with pages of $1 bytes" same "$(uname -m) $(getconf PAGESIZE)" "aarch64 $1"
chmod 1777 /tmp

mkdir image
tar -xOf /guest/dist/shmwarden-*-image-arm64.tar layer.tar | tar -x -C image
mount --bind image image
for folder in proc sys dev; do mkdir "image/$folder" && mount --rbind "/$folder" "image/$folder"; done
check "the image's binary runs on the image's libraries" prints /dev/shm chroot image /usr/bin/shmwarden status
umount --lazy image

# The guest's packages are unpacked but not registered, so dpkg cannot resolve dependencies.
dpkg --install --force-depends /guest/dist/shmwarden_*_arm64.deb >install.log 2>&1
"${as_researcher[@]}" /guest/tests/hold.py &
holder=$!
eventually "a job holds its segments" prints "^$(mib 7)$" stat -c %s /dev/shm/private/data
inventory procfs "$holder"
inventory bpf "$holder"
agent procfs
if [ "$2" = hooks ]; then agent bpf records_brief_limit_hit; else agent bpf; fi
run_explains_a_full_mount
