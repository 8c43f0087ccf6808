//! Every metric. `docs/metrics.md` is made from this table.

pub struct Metric {
    /// Without the prefix `shmwarden_`. A name that ends in `_total` is a counter's.
    pub name: &'static str,
    /// `W` stands for the workload labels.
    pub labels: &'static str,
    pub merge: Merge,
    pub help: &'static str,
}

/// How values that come to have the same labels, as under `(other)`, become one.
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

metrics! {
    MOUNT_INFO = "mount_info", "mount device W", Max, "The mount's device, and the workload that it was made for.";
    MOUNT_SIZE = "mount_size_bytes", "mount", Sum, "The mount's size. Absent for a mount without a limit.";
    MOUNT_USED = "mount_used_bytes", "mount", Sum, "Allocated bytes: named, unlinked and unattributed together.";
    MOUNT_NAMED = "mount_named_bytes", "mount", Sum, "Bytes of files that have a name.";
    MOUNT_UNLINKED = "mount_unlinked_bytes", "mount", Sum, "Bytes of files that have no name and are still held.";
    MOUNT_UNATTRIBUTED = "mount_unattributed_bytes", "mount", Sum,
        "Used bytes that no known segment accounts for: newer than the inventory, or out of sight.";
    MOUNT_INODES = "mount_inodes", "mount", Sum, "The mount's inodes. Absent for a mount without a limit.";
    MOUNT_INODES_USED = "mount_inodes_used", "mount", Sum, "Inodes in use.";

    SEGMENTS = "segments", "mount kind producer verdict", Sum,
        "Segments. Those of kind memfd, sysv and anonymous have no mount.";
    SEGMENT_BYTES = "segment_bytes", "mount kind producer verdict", Sum, "Allocated bytes of those segments.";
    UNHELD = "unheld_segments", "verdict reason", Sum,
        "The node's segments without a holder in sight, by why they are kept or may go.";
    UNHELD_BYTES = "unheld_segment_bytes", "verdict reason", Sum, "Allocated bytes of those segments.";
    ORPHANS = "orphans", "mount producer user workload", Sum,
        "Proved orphans, by owner and last known workload. These are what the mode enforce removes.";
    ORPHAN_BYTES = "orphan_bytes", "mount producer user workload", Sum, "Allocated bytes of those orphans.";
    ORPHAN_AGE = "orphan_oldest_age_seconds", "mount producer user workload", Max, "The age of the oldest of them.";

    WORKLOAD_PROCESSES = "workload_processes", "W", Sum, "The workload's processes.";
    WORKLOAD_SEGMENTS = "workload_shm_segments", "W", Sum, "Segments that its processes hold, each counted once.";
    WORKLOAD_BYTES = "workload_shm_bytes", "W", Sum, "Allocated bytes of those segments.";
    WORKLOAD_MEMORY_LIMIT = "workload_memory_limit_bytes", "W", Sum,
        "The limit of its cgroup or of the ancestor with the least headroom. Absent without one.";
    WORKLOAD_UNRECLAIMABLE = "workload_memory_unreclaimable_bytes", "W", Sum,
        "Memory of its cgroup that cannot be reclaimed. Page cache is not in it.";
    WORKLOAD_SHARED = "workload_memory_shared_bytes", "W", Sum, "The part of that which is shared memory.";

    PROCESS_BYTES = "process_shm_bytes", "pid command W", Sum, "Allocated bytes of the segments that the process holds.";
    PROCESS_EXCLUSIVE = "process_shm_exclusive_bytes", "pid command W", Sum, "The part that no other process holds.";
    PROCESS_MAPPINGS = "process_mappings", "pid command W", Sum, "Its mappings of any kind.";
    PROCESS_SHM_MAPPINGS = "process_shm_mappings", "pid command W", Sum, "Its mappings of shared memory.";
    PROCESS_FDS = "process_open_fds", "pid command W", Sum, "Its descriptors of any kind.";
    PROCESS_SHM_FDS = "process_shm_fds", "pid command W", Sum, "Its descriptors of shared memory.";
    PROCESS_FDS_LIMIT = "process_open_fds_limit", "pid command W", Sum, "Its own limit on descriptors.";

    NODE_MEMORY = "node_memory_size_bytes", "", Sum, "The node's RAM.";
    NODE_UNRECLAIMABLE = "node_memory_unreclaimable_bytes", "", Sum, "RAM that cannot be reclaimed.";
    NODE_SHARED = "node_memory_shared_bytes", "", Sum, "The part of that which is shared memory.";
    NODE_FDS = "node_open_fds", "", Sum, "Open files of the whole system.";
    NODE_FDS_LIMIT = "node_open_fds_limit", "", Sum, "The value of fs.file-max.";
    NODE_MAPPINGS_LIMIT = "node_mappings_limit", "", Sum, "The value of vm.max_map_count.";

    LIMIT_RATIO = "limit_usage_ratio", "resource scope mount W", Max,
        "Use of a limit, from 0 to 1. A workload's is that of its worst process.";
    LIMIT_PEAK = "limit_peak_usage_ratio", "resource scope mount W", Max,
        "The highest ratio of the last two minutes, read each second.";
    LIMIT_EXHAUSTION = "limit_exhaustion_seconds", "resource scope mount W", Min,
        "The forecast time until the limit is reached. Absent for what is not growing.";
    LIMIT_CULPRIT = "limit_culprit_info",
        "resource scope mount W culprit_workload culprit_user culprit_namespace culprit_pod culprit_hpc_job pid command", Max,
        "Who is growing toward the limit, or uses most of one that is over half full.";
    INCIDENTS = "incidents_total", "cause", Sum, "Limit hits and OOM kills.";
    INCIDENT_TIME = "incident_timestamp_seconds", "cause mount pid command W", Max,
        "The time of the latest incident of each cause, mount and workload, for an hour after it.";

    GC_MODE = "gc_mode", "mode", Max, "1 for the mode in effect, 0 for the others.";
    GC_PASSES = "gc_passes_total", "", Sum, "Passes of the collector, dry runs too.";
    GC_REMOVED = "gc_removed_total", "producer", Sum, "Orphans that the agent removed.";
    GC_FREED = "gc_freed_bytes_total", "producer", Sum, "Allocated bytes of those orphans.";
    GC_ERRORS = "gc_errors_total", "stage", Sum, "Passes that failed, by where.";
    GC_SUCCESSFUL = "gc_last_pass_successful", "", Min, "0 if the latest pass failed.";

    BUILD_INFO = "build_info", "version", Max, "The agent's version.";
    PROBE_INFO = "probe_info", "probe reason", Max, "How the kernel is read, and why that way.";
    PROBE_HOOK = "probe_hook_attached", "hook", Max, "Whether each hook that reports limit hits is attached.";
    DATA_AGE = "data_age_seconds", "data", Max, "The age of the oldest figure of each kind.";
    BLIND_SPOTS = "blind_spots", "reason", Sum, "How many things are out of sight in each way.";
    FOLDED = "folded", "what", Sum, "How many mounts, workloads and so on have no series of their own.";
    SCRAPE_LIMITED = "scrape_limited", "", Max,
        "1 if this scrape leaves out other users' details, because /proc hides them from the client.";
    ERRORS = "errors_total", "source", Sum, "Errors in the agent's own work.";
    CONFIG_SUCCESSFUL = "config_last_reload_successful", "", Min,
        "0 while the config on disk is refused and the last good one is in effect.";
    WEB_CONFIG_SUCCESSFUL = "web_config_last_reload_successful", "", Min, "The same for the web config.";
    CERTIFICATE_EXPIRY = "web_certificate_expiry_timestamp_seconds", "", Min,
        "When the TLS certificate in use expires. Absent without TLS.";
    SCAN_CPU = "scan_cpu_seconds_total", "scan", Sum, "CPU time spent on reading limits and on inventories.";
    AGENT_CPU = "agent_cpu_seconds_total", "", Sum, "All of the agent's CPU time.";
    AGENT_RESIDENT = "agent_resident_bytes", "", Sum, "The agent's resident memory.";
    AGENT_FDS = "agent_open_fds", "", Sum, "The agent's descriptors.";
}
