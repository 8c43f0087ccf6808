#!/bin/bash
# Test that the packaged agent reads a process with a million mappings in little memory.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
timeout_seconds=900

sysctl --quiet vm.max_map_count=1048576
start_workloads
# Neighbouring pages with different permissions cannot be merged into one mapping.
systemd-run --quiet --unit mapper --uid nobody python3 -c '
import ctypes, mmap, signal
shared = mmap.mmap(-1, 1_000_000 * mmap.PAGESIZE, mmap.MAP_SHARED | 0x4000)  # MAP_NORESERVE
start, libc = ctypes.addressof(ctypes.c_char.from_buffer(shared)), ctypes.CDLL(None)
for page in range(0, 1_000_000, 2):
    assert libc.mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, mmap.PROT_READ) == 0
open("/run/lock/mapped", "w").close()
signal.pause()'
eventually "a process has a million mappings" test -e /run/lock/mapped
install_deb 1

for probe in procfs bpf; do
    echo "ARGS=--probe=$probe" >/etc/default/shmwarden
    systemctl restart shmwarden
    pid=$(agent_pid)
    eventually "$probe: the agent counts the mappings" metric_reaches 1000000 process_mappings workload=mapper.service
    check "$probe: the mappings count as one segment" metric_is 1 workload_shm_segments workload=mapper.service
    check "$probe: another user's job still shows" metric_is "$(mib 21)" workload_shm_bytes workload=trainer.service
    peak=$(awk '/^VmHWM/ { print int($2 / 1024) }' "/proc/$pid/status")
    check "$probe: the agent's peak was $peak MiB" test "$peak" -lt 128
done
