#!/bin/bash
# Test the packaged agent without the features that Linux 4.18 lacks. The guest's kernel is not really 4.18.
# Newer system calls return ENOSYS, newer capabilities are withheld, and leases are refused.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
missing_calls='~bpf openat2 pidfd_open pidfd_getfd clone3 close_range faccessat2'

old_kernel() {
    systemd-run --quiet --pipe --wait --property "SystemCallFilter=$missing_calls" \
        --property SystemCallErrorNumber=ENOSYS "$@"
}

start_workloads
install_deb 1
configure_gc enforce
sysctl --quiet fs.leases-enable=0
cat >"$drop_ins/old-kernel.conf" <<END
[Service]
SystemCallFilter=$missing_calls
CapabilityBoundingSet=~CAP_CHECKPOINT_RESTORE CAP_BPF CAP_PERFMON
AmbientCapabilities=~CAP_CHECKPOINT_RESTORE CAP_BPF CAP_PERFMON
END
leave_orphans /dev/shm
add_drop_in enforce.conf

eventually "the agent falls back to /proc" metric_is 1 probe_info probe=procfs
eventually "the agent still finds a container's mount" metric_is 1 mount_info workload=isolated.service
eventually "the agent reports the sizes that it cannot read" metric_reaches 1 blind_spots reason=unsized_segments
add_drop_in sys-admin.conf
eventually "sys-admin.conf makes the sizes readable" metric_is "$(mib 6)" mount_unlinked_bytes mount=/dev/shm

eventually "without leases the verdict is unknown" metric_reaches 1 segments producer=torch verdict=unknown
eventually "passes run" metric_reaches 4 gc_passes_total
old_kernel shmwarden gc --apply >/dev/null || true
check "neither the agent nor gc removes anything" ls /dev/shm/torch_99999_12345_0 /dev/shm/joblib_*/1-2-3.pkl
check "doctor names the missing leases" prints '[Ll]ease' old_kernel shmwarden doctor
check "doctor names the missing BPF" prints BPF old_kernel shmwarden doctor

sysctl --quiet fs.leases-enable=1
systemctl restart shmwarden
eventually "with leases enabled, the agent collects without the newer calls" metric_is "$(mib 3)" gc_freed_bytes_total
