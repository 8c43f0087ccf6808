//! Finds the features that the running kernel lacks. Distributions backport features, so each is
//! tested directly where that is possible.

use std::path::Path;

use procfs::KernelVersion;
use rustix::fs::CWD;

use super::shm;
use crate::model::MissingFeature;
use crate::probe::node;
use crate::probe::sys::{self, FileStatus};

const CAP_CHECKPOINT_RESTORE: u64 = 40;
const WITHOUT_BPF: &str = "without the BPF probe, scans cost more and a limit hit between two readings can be missed";

/// With `has_bpf`, the features that the BPF probe needs or replaces are not tested. `tmpfs_has_leases`
/// says whether this kernel can grant a write lease on a tmpfs file.
pub fn missing_features(has_bpf: bool, tmpfs_has_leases: bool) -> Vec<MissingFeature> {
    let status = |path| FileStatus::of_entry(CWD, path).ok();
    let setting = |name| sys::leading_number(&std::fs::read(Path::new("/proc/sys").join(name)).ok()?);
    let is_before = |major, minor| KernelVersion::current().is_ok_and(|now| now < KernelVersion::new(major, minor, 0));
    let features = [
        (
            !tmpfs_has_leases || setting("fs/leases-enable") == Some(0),
            MissingFeature::FILE_LEASES,
            "Linux 5.3 and fs.leases-enable=1",
            "no file can be proved an orphan, so none is removed",
        ),
        (
            shm::open().is_some_and(|mount| mount.born.is_none()),
            "tmpfs_birth_times",
            "Linux 5.18",
            "some orphans are kept longer, and in a container all are kept unless assume_full_view is set",
        ),
        (
            !has_bpf && Path::new("/sys/kernel").is_dir() && !Path::new("/sys/kernel/btf/vmlinux").exists(),
            "btf",
            "CONFIG_DEBUG_INFO_BTF",
            WITHOUT_BPF,
        ),
        (!has_bpf && is_before(5, 10), "bpf_task_iterators", "Linux 5.10", WITHOUT_BPF),
        (
            !has_bpf && status("/proc/self/fd").is_some_and(|folder| folder.facts().size_bytes == 0),
            "descriptor_counts",
            "Linux 6.2",
            "descriptors are counted by listing them, which uses more CPU",
        ),
        (
            setting("kernel/cap_last_cap").is_some_and(|last| last < CAP_CHECKPOINT_RESTORE),
            "cap_checkpoint_restore",
            "Linux 5.9",
            "without CAP_SYS_ADMIN, the size of a segment that is only mapped is unknown",
        ),
        (
            status("/proc").is_some_and(|proc| !proc.is_mount_point()),
            "statx_mount_root",
            "Linux 5.8",
            "a file that is bind-mounted within its own tmpfs is listed under both names",
        ),
        (node::read().oom_kills.is_none(), "oom_kill_counters", "Linux 4.13", "OOM kills are not recorded"),
    ];
    let missing = features.into_iter().filter(|&(is_missing, ..)| is_missing);
    missing.map(|(_, feature, needs, cost)| MissingFeature { feature, needs, cost }).collect()
}
