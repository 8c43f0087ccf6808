//! Declares every metric. The reference in `docs/metrics.md` is generated from this table.

pub struct Metric {
    /// Without the prefix `shmwarden_`. A name that ends in `_total` makes the metric a counter.
    pub name: &'static str,
    /// Label names, separated by spaces. `W` stands for the workload labels.
    pub labels: &'static str,
    pub merge: Merge,
    pub help: &'static str,
}

/// How to combine values with the same labels, as under `(other)`.
#[derive(Clone, Copy)]
pub enum Merge {
    Sum,
    Max,
    Min,
}

macro_rules! metrics {
    ($($id:ident = $name:literal, $labels:literal, $merge:ident, $help:literal;)*) => {
        $(pub static $id: Metric = Metric { name: $name, labels: $labels, merge: Merge::$merge, help: $help };)*
        pub static ALL: &[&Metric] = &[$(&$id),*];
    };
}

// CONSTANT = name, labels, merge, help;
metrics! {
    MOUNT_INFO = "mount_info", "mount device W", Max,
        "Always 1. The labels give the mount's device and the workload that owns the mount.";
    MOUNT_SIZE = "mount_size_bytes", "mount", Sum, "Size limit of the mount. Absent if the mount has no limit.";
    MOUNT_USED = "mount_used_bytes", "mount", Sum,
        "Bytes allocated on the mount: the sum of named, unlinked and unattributed bytes.";
    MOUNT_NAMED = "mount_named_bytes", "mount", Sum, "Bytes allocated to files that have a name.";
    MOUNT_UNLINKED = "mount_unlinked_bytes", "mount", Sum,
        "Bytes allocated to deleted files that are still open or mapped.";
    MOUNT_UNATTRIBUTED = "mount_unattributed_bytes", "mount", Sum,
        "Bytes in use that belong to no known segment. They are newer than the inventory, or not visible to the \
         agent.";
    MOUNT_INODES = "mount_inodes", "mount", Sum, "Inode limit of the mount. Absent if the mount has no limit.";
    MOUNT_INODES_USED = "mount_inodes_used", "mount", Sum, "Inodes in use on the mount.";

    SEGMENTS = "segments", "mount kind producer verdict", Sum,
        "Number of segments. The kinds memfd, sysv and anonymous have no mount label.";
    SEGMENT_BYTES = "segment_bytes", "mount kind producer verdict", Sum, "Bytes allocated to segments.";
    UNHELD = "unheld_segments", "verdict reason", Sum,
        "Number of segments that no visible process holds, by the reason for their verdict.";
    UNHELD_BYTES = "unheld_segment_bytes", "verdict reason", Sum,
        "Bytes allocated to segments that no visible process holds.";
    ORPHANS = "orphans", "mount producer user workload", Sum,
        "Number of proved orphans, by owner and last known workload. The agent removes them if gc.mode is enforce.";
    ORPHAN_BYTES = "orphan_bytes", "mount producer user workload", Sum, "Bytes allocated to proved orphans.";
    ORPHAN_AGE = "orphan_oldest_age_seconds", "mount producer user workload", Max, "Age of the oldest proved orphan.";
    LEAKED = "leaked_bytes_total", "user workload producer", Sum,
        "Bytes allocated to orphans. Each orphan counts once, when it is found, in every gc.mode.";
    UNCOLLECTED = "uncollected_bytes", "mount user producer", Sum,
        "Bytes allocated to segments that no visible process holds and no rule collects or protects. System V \
         segments have no mount label.";

    WORKLOAD_PROCESSES = "workload_processes", "W", Sum, "Number of processes in the workload.";
    WORKLOAD_SEGMENTS = "workload_shm_segments", "W", Sum,
        "Number of segments that the workload's processes hold. Each segment counts once.";
    WORKLOAD_BYTES = "workload_shm_bytes", "W", Sum,
        "Bytes allocated to the segments that the workload's processes hold.";
    WORKLOAD_MEMORY_LIMIT = "workload_memory_limit_bytes", "W", Sum,
        "Memory limit of the workload's cgroup, or of the ancestor with the least headroom. Absent if there is no \
         limit.";
    WORKLOAD_UNRECLAIMABLE = "workload_memory_unreclaimable_bytes", "W", Sum,
        "Memory of the workload's cgroup that cannot be reclaimed. Excludes the page cache.";
    WORKLOAD_SHARED = "workload_memory_shared_bytes", "W", Sum,
        "Shared memory charged to the workload's cgroup. It is part of the unreclaimable memory.";

    PROCESS_BYTES = "process_shm_bytes", "pid command W", Sum,
        "Bytes allocated to the segments that the process holds.";
    PROCESS_EXCLUSIVE = "process_shm_exclusive_bytes", "pid command W", Sum,
        "Bytes allocated to the segments that only this process holds.";
    PROCESS_MAPPINGS = "process_mappings", "pid command W", Sum,
        "Number of memory mappings of the process, of any kind.";
    PROCESS_SHM_MAPPINGS = "process_shm_mappings", "pid command W", Sum,
        "Number of shared memory mappings of the process.";
    PROCESS_FDS = "process_open_fds", "pid command W", Sum,
        "Number of open file descriptors of the process, of any kind.";
    PROCESS_SHM_FDS = "process_shm_fds", "pid command W", Sum,
        "Number of file descriptors of the process that refer to shared memory.";
    PROCESS_FDS_LIMIT = "process_open_fds_limit", "pid command W", Sum,
        "Limit on open file descriptors of the process.";

    NODE_MEMORY = "node_memory_size_bytes", "", Sum, "Total RAM of the node.";
    NODE_UNRECLAIMABLE = "node_memory_unreclaimable_bytes", "", Sum, "RAM of the node that cannot be reclaimed.";
    NODE_SHARED = "node_memory_shared_bytes", "", Sum,
        "Shared memory of the node. It is part of the unreclaimable memory.";
    NODE_FDS = "node_open_fds", "", Sum, "Number of open files on the whole node.";
    NODE_FDS_LIMIT = "node_open_fds_limit", "", Sum, "Limit on open files of the whole node (fs.file-max).";
    NODE_MAPPINGS_LIMIT = "node_mappings_limit", "", Sum, "Limit on memory mappings per process (vm.max_map_count).";

    LIMIT_RATIO = "limit_usage_ratio", "resource scope mount W", Max,
        "Usage divided by the limit, from 0 to 1. For a workload, the highest ratio among its processes.";
    LIMIT_PEAK = "limit_peak_usage_ratio", "resource scope mount W", Max,
        "Highest usage ratio in the last two minutes, sampled once a second.";
    LIMIT_EXHAUSTION = "limit_exhaustion_seconds", "resource scope mount W", Min,
        "Forecast time until the limit is reached. Absent if usage is not growing.";
    LIMIT_LEAKING = "limit_leaking", "resource scope mount W", Max,
        "1 if the growth looks like a leak, 0 if it is data files being written. Absent if usage is not growing.";
    LIMIT_CULPRIT = "limit_culprit_info",
        "resource scope mount W culprit_workload culprit_user culprit_namespace culprit_pod culprit_hpc_job pid command", Max,
        "Always 1. The labels name the process or workload that is growing toward the limit, or is the largest user \
         of a limit that is over half used.";
    INCIDENTS = "incidents_total", "cause", Sum, "Number of incidents: limits that were hit, and OOM kills.";
    INCIDENT_TIME = "incident_timestamp_seconds", "cause mount pid command W", Max,
        "Time of the latest incident for each cause, mount and workload. Present for one hour after the incident.";

    GC_MODE = "gc_mode", "mode", Max, "1 for the gc.mode in effect, 0 for the other modes.";
    GC_PASSES = "gc_passes_total", "", Sum, "Number of intervals (gc.interval) in which the collector has run.";
    GC_REMOVED = "gc_removed_total", "producer", Sum,
        "Number of orphans removed by the agent, or by a gc command that writes to the agent's audit log.";
    GC_FREED = "gc_freed_bytes_total", "producer", Sum, "Bytes allocated to the removed orphans.";
    GC_WOULD_FREE = "gc_would_free_bytes_total", "user producer", Sum,
        "Bytes allocated to the orphans that a dry run would have removed. Each orphan counts once.";
    GC_USED_AGAIN = "gc_used_again_total", "producer", Sum,
        "Number of objects that a dry run would have removed, and that were used afterwards. It should stay at 0.";
    GC_ERRORS = "gc_errors_total", "stage", Sum, "Number of collector passes that failed, by the stage that failed.";
    GC_SUCCESSFUL = "gc_last_pass_successful", "", Min, "0 if the latest collector pass failed, otherwise 1.";

    RELIEF_MODE = "relief_mode", "mode", Max, "1 for the relief.mode in effect, 0 for the other modes.";
    RELIEF_DECISIONS = "relief_decisions_total", "resource outcome", Sum,
        "Number of limits that the agent or grow raised, and that the agent would have raised, refused to raise or \
         failed to raise.";
    RELIEF_TIME = "relief_timestamp_seconds", "resource outcome mount W", Max,
        "Time of relief's latest decision for each resource, outcome, mount and workload. Present for one hour.";

    BUILD_INFO = "build_info", "version", Max, "Always 1. The label gives the agent's version.";
    PROBE_INFO = "probe_info", "probe reason", Max,
        "Always 1. The labels give the probe in use (bpf or procfs) and a code for the reason, such as no_btf.";
    PROBE_HOOK = "probe_hook_attached", "hook", Max, "1 if this BPF hook is attached whenever its limit can be reached, otherwise 0.";
    DATA_AGE = "data_age_seconds", "data", Max, "Age of the oldest value in each kind of data.";
    BLIND_SPOTS = "blind_spots", "reason", Sum,
        "Number of processes, files or other items that the agent could not read, by reason.";
    FOLDED = "folded", "what", Sum,
        "Number of mounts, workloads, processes or groups that have no series of their own.";
    SCRAPE_LIMITED = "scrape_limited", "", Max,
        "1 if this scrape omits other users' details because /proc hides them from the client, otherwise 0.";
    ERRORS = "errors_total", "source", Sum, "Number of errors in the agent, by the part that failed.";
    CONFIG_SUCCESSFUL = "config_last_reload_successful", "", Min,
        "0 while the config file is invalid and the previous config stays in effect, otherwise 1.";
    WEB_CONFIG_SUCCESSFUL = "web_config_last_reload_successful", "", Min,
        "0 while the web config or a file that it names cannot be used, otherwise 1.";
    CERTIFICATE_EXPIRY = "web_certificate_expiry_timestamp_seconds", "", Min,
        "Time at which the TLS certificate in use expires. Absent without TLS.";
    SCAN_CPU = "scan_cpu_seconds_total", "scan", Sum,
        "CPU time that the agent spent on each kind of scan: limits, inventory and collection.";
    AGENT_CPU = "agent_cpu_seconds_total", "", Sum, "Total CPU time of the agent.";
    AGENT_RESIDENT = "agent_resident_bytes", "", Sum, "Resident memory of the agent.";
    AGENT_FDS = "agent_open_fds", "", Sum, "Number of open file descriptors of the agent.";
}
