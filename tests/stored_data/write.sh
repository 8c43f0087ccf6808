#!/bin/sh
# Makes the `shmwarden` in PATH write one kind of stored data: write.sh audit|incidents|reports
# Run this only in a sandbox (tests/support/sandbox.sh), since it fills /dev/shm and removes objects.
set -eu
: "${SHMWARDEN_TEST_SCRATCH:?not in a sandbox}"

# Removes a file and a System V segment.
audit() {
    leave /dev/shm/torch_77777_1_1
    ipcmk --shmem 4096 --mode 0600
    printf '[[gc.rules]]\naction = "collect"\nproducer = "sysv"\n' >sysv.toml
    shmwarden gc --apply --min-age 0s --assume-full-view --config sysv.toml
}

wait_for_incident() {
    until shmwarden incidents --json --cause "$1" | grep -q '"cause"'; do sleep 0.2; done
}

# Starts a Python process that repeats a statement until it fails, and waits for that incident.
exhaust() {
    python3 -c "
import ctypes, os, resource, time
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
libc = ctypes.CDLL(None)
fd = os.open('/dev/shm/data', os.O_RDWR | os.O_CREAT)
try:
    for n in range(1 << 30): $2
except (OSError, AssertionError): time.sleep(600)" &
    wait_for_incident "$1"
    kill $!
    wait $! || true
    rm /dev/shm/*
}

incidents() {
    mount -t tmpfs -o size=8m,nr_inodes=100 shm /dev/shm
    shmwarden serve &
    agent=$!
    exhaust shm_full 'os.write(fd, bytes(1 << 20)); time.sleep(1)'
    exhaust shm_inodes "open(f'/dev/shm/{n}', 'w').close()"
    exhaust fd_limit 'os.dup(0); time.sleep(0.1)'
    exhaust map_count 'assert libc.mmap(None, 4096, 1, 1, fd, 0) != -1'
    kill $agent
    wait $agent
}

# One job succeeds. The other fills /dev/shm, fails, and leaves a file and a process behind. Each waits
# for its warning, so that `run` has measured it.
reports() {
    fill='head -c 60M /dev/zero >/dev/shm/data; until grep -q shmwarden job.log; do sleep 0.1; done'
    shmwarden run --json -- sh -c "$fill; rm /dev/shm/data" >run-reports.jsonl 2>job.log
    ! shmwarden run --json -- sh -c "sleep 600 & $fill; head -c 8M /dev/zero >>/dev/shm/data" >>run-reports.jsonl 2>job.log
}

"$1"
