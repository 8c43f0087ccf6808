//! Decides whether a limit needs more room, and how much it may get. These are pure functions of their arguments.

use std::sync::Arc;

use crate::config::Size;
use crate::model::{MountOrigin, Resource, Usage};
use crate::text;

const MIB: u64 = 1 << 20;
/// A limit this full is raised even if its usage is flat, since one more batch could fill it.
const NEARLY_FULL: f64 = 0.8;
/// Below this ratio no rate counts, since every job starts with a burst.
const HALF_FULL: f64 = 0.5;
/// From half full, a limit is raised if it would be reached this soon. That leaves time for a slow audit log.
const LOOKAHEAD_SECONDS: f64 = 3.0;
/// A step makes room for this much more growth at the same rate.
const STEP_SECONDS: f64 = 20.0;
/// Doubling leaves a nearly full limit under half full, so flat usage gets one step only.
const MIN_FACTOR: u64 = 2;
/// Granted room is withheld from other mounts. So a step stays in proportion to what the job has used.
const MAX_FACTOR: u64 = 16;
/// Under a cap that moves, the agent takes no step below this fraction of the limit. Such a step saves no job.
const MIN_STEP_DIVISOR: u64 = 8;
/// This fraction of each memory limit stays free, for the page cache and for private memory that still grows.
const MARGIN_DIVISOR: u64 = 10;
/// The margin of a small cgroup. It holds an interpreter's code, and covers the lag of `memory.stat`.
const MIN_MARGIN_BYTES: u64 = 32 * MIB;
/// The kernel memory of a tmpfs inode and its dentry is about 1 KiB. Long names and accounting add to that.
const INODE_BYTES: u64 = 2048;
/// `max_mount_size` allows one inode for each 4 KiB, which is the ratio of the kernel's defaults.
const SIZE_PER_INODE: u64 = 4096;

/// The limit that this usage calls for, if it is about to be reached. `rate` is the growth in a second.
pub fn wanted_limit(usage: Usage, rate: f64) -> Option<u64> {
    let fills_soon = usage.ratio() >= HALF_FULL && rate * LOOKAHEAD_SECONDS >= usage.free() as f64;
    (usage.ratio() >= NEARLY_FULL || fills_soon).then(|| {
        let factor = (usage.used as f64 + rate * STEP_SECONDS) / usage.limit.max(1) as f64;
        usage.limit.saturating_mul((factor.ceil() as u64).clamp(MIN_FACTOR, MAX_FACTOR))
    })
}

/// The memory that this many more bytes or inodes of a mount would use.
pub fn memory_for(resource: Resource, amount: u64) -> u64 {
    amount.saturating_mul(if resource == Resource::ShmInodes { INODE_BYTES } else { 1 })
}

/// The highest value that a limit may get, and the cause of that.
#[derive(Clone, Debug, PartialEq)]
pub struct Ceiling {
    /// Never below the present limit. `None` if there is no limit.
    pub limit: Option<u64>,
    pub cap: Cap,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Cap {
    #[error("it belongs to the host, not to a workload")]
    HostMount,
    #[error("it is a Kubernetes emptyDir, and a pod is evicted if it passes a sizeLimit that shmwarden cannot see")]
    PodVolume,
    #[error("it is not the pod's default /dev/shm, so it may have a Kubernetes sizeLimit")]
    MaybePodVolume,
    #[error("its tmpfs is also mounted at another path, or is reached through a symbolic link")]
    OtherPurpose,
    #[error("it may be the host's, since shmwarden is not in the host's PID namespace")]
    MaybeInherited,
    #[error("no running process has it as /dev/shm, so its memory limit is unknown")]
    NoProcess,
    #[error("it has no limit")]
    Unlimited,
    #[error("{0} could not be read")]
    Unknown(&'static str),
    #[error("relief.max_mount_size is {}", Size(*.0))]
    MaxMountSize(u64),
    #[error("{}", .0.describe())]
    Memory(Memory),
    #[error("the hard limit is {}", text::number(*.0))]
    HardLimit(u64),
    #[error("the node is near fs.file-max")]
    FileMax,
}

/// The RAM of the node, or the memory limit of a cgroup. Swap does not count as room.
#[derive(Clone, Debug, PartialEq)]
pub struct Memory {
    /// `None` for the node.
    pub cgroup: Option<Arc<str>>,
    pub usage: Usage,
    /// Room that other mounts under this limit were granted and have not used yet.
    pub granted: u64,
}

impl Memory {
    fn margin(&self) -> u64 {
        (self.usage.limit / MARGIN_DIVISOR).max(MIN_MARGIN_BYTES)
    }

    fn room(&self) -> u64 {
        self.usage.free().saturating_sub(self.margin()).saturating_sub(self.granted)
    }

    fn describe(&self) -> String {
        let [limit, free, margin, granted] =
            [self.usage.limit, self.usage.free(), self.margin(), self.granted].map(text::bytes);
        let state = match self.cgroup {
            Some(_) => format!("the workload's memory limit of {limit} has {free} left"),
            None => format!("the node has {free} of memory available"),
        };
        let granted =
            if self.granted > 0 { format!(" and {granted} is granted to other mounts") } else { String::new() };
        format!("{state}, of which {margin} must stay free{granted}")
    }
}

/// What is known of a mount just before a change. `None` means unknown.
#[derive(Clone, Debug)]
pub struct MountFacts {
    pub resource: Resource,
    /// `None` if the mount has no limit.
    pub usage: Option<Usage>,
    /// For each place where the host has this tmpfs mounted, what a runtime made that place for, if one did.
    pub host_mount_points: Option<Vec<Option<MountOrigin>>>,
    /// The processes reach the tmpfs through a link, or have it at another path too.
    pub has_other_path: bool,
    /// The host's mount table is out of reach, and the mount may be older than this PID namespace.
    pub may_be_inherited: bool,
    pub has_process: bool,
    pub in_pod: bool,
    /// Every memory limit over any process that has the mount. A page is charged to whichever writes it first.
    pub cgroups: Option<Vec<Memory>>,
    pub node: Option<Memory>,
    pub max_mount_size: u64,
}

pub fn mount_ceiling(facts: &MountFacts) -> Ceiling {
    lowest_cap(facts).unwrap_or_else(|cap| Ceiling { limit: facts.usage.map(|usage| usage.limit), cap })
}

fn lowest_cap(facts: &MountFacts) -> Result<Ceiling, Cap> {
    check_is_workloads_own(facts)?;
    let usage = facts.usage.ok_or(Cap::Unlimited)?;
    let cgroups = facts.cgroups.as_ref().ok_or(Cap::Unknown("the workload's memory limit"))?;
    let node = facts.node.as_ref().ok_or(Cap::Unknown("the node's available memory"))?;
    // A whole number of MiB is a whole number of pages, so the kernel does not round the size up past a cap.
    let (configured, unit) = match facts.resource {
        Resource::ShmInodes => (facts.max_mount_size / SIZE_PER_INODE, 1),
        _ => (facts.max_mount_size, MIB),
    };
    let mut lowest = (configured, Cap::MaxMountSize(facts.max_mount_size));
    for memory in cgroups.iter().chain([node]) {
        let limit = usage.used.saturating_add(memory.room() / memory_for(facts.resource, 1));
        if limit < lowest.0 {
            lowest = (limit, Cap::Memory(memory.clone()));
        }
    }
    Ok(Ceiling { limit: Some((lowest.0 / unit * unit).max(usage.limit)), cap: lowest.1 })
}

fn check_is_workloads_own(facts: &MountFacts) -> Result<(), Cap> {
    let on_host = facts.host_mount_points.as_ref().ok_or(Cap::Unknown("the host's mount table"))?;
    let rules = [
        (on_host.iter().any(|origin| matches!(origin, Some(MountOrigin::PodVolume { .. }))), Cap::PodVolume),
        (on_host.iter().any(|origin| *origin != Some(MountOrigin::DevShm)), Cap::HostMount),
        // The kubelet may have a mount namespace of its own, which hides its volumes from the host's table.
        (facts.in_pod && on_host.is_empty(), Cap::MaybePodVolume),
        (facts.has_other_path, Cap::OtherPurpose),
        (facts.may_be_inherited, Cap::MaybeInherited),
        (!facts.has_process, Cap::NoProcess),
    ];
    rules.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, cap)| Err(cap))
}

/// `open` has the soft limit. One process may get half of the node's free file table.
pub fn fd_ceiling(open: Usage, hard_limit: u64, node_fds: Option<Usage>) -> Ceiling {
    let (limit, cap) = match node_fds.map(|node| open.used.saturating_add(node.free() / 2)) {
        None => (0, Cap::Unknown("fs.file-max")),
        Some(limit) if limit < hard_limit => (limit, Cap::FileMax),
        Some(_) => (hard_limit, Cap::HardLimit(hard_limit)),
    };
    Ceiling { limit: Some(limit.max(open.limit)), cap }
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// From `grow`.
    Exactly(u64),
    /// From the agent.
    UpTo(u64),
}

/// The new limit, which is above `current` and within the ceiling. `None` is a refusal.
pub fn new_limit(request: Request, current: u64, ceiling: &Ceiling) -> Option<u64> {
    let highest = ceiling.limit?;
    let is_fixed = matches!(ceiling.cap, Cap::MaxMountSize(_) | Cap::HardLimit(_));
    match request {
        Request::Exactly(limit) => (limit <= highest).then_some(limit),
        Request::UpTo(limit) => Some(limit.min(highest))
            .filter(|limit| is_fixed || limit.saturating_sub(current) >= current / MIN_STEP_DIVISOR),
    }
    .filter(|&limit| limit > current)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mib(used: u64, limit: u64) -> Usage {
        Usage { used: used * MIB, limit: limit * MIB }
    }

    fn cgroup(used: u64, limit: u64, granted: u64) -> Memory {
        Memory { cgroup: Some("/job".into()), usage: mib(used, limit), granted: granted * MIB }
    }

    fn node(used: u64, limit: u64, granted: u64) -> Option<Memory> {
        Some(Memory { cgroup: None, ..cgroup(used, limit, granted) })
    }

    /// A container with 60 of 64 MiB used and no memory limit, on a large and idle node.
    fn ceiling_with(change: fn(&mut MountFacts)) -> Ceiling {
        let mut facts = MountFacts {
            resource: Resource::ShmBytes,
            usage: Some(mib(60, 64)),
            host_mount_points: Some(Vec::new()),
            has_other_path: false,
            may_be_inherited: false,
            has_process: true,
            in_pod: false,
            cgroups: Some(Vec::new()),
            node: node(0, 100_000, 0),
            max_mount_size: 8192 * MIB,
        };
        change(&mut facts);
        mount_ceiling(&facts)
    }

    #[test]
    fn a_limit_is_raised_when_it_is_nearly_full_or_fills_fast() {
        // Used of 100, growth in a second, and the wanted limit.
        for (used, rate, wanted) in [
            (0, 0.0, None),
            (79, 0.0, None),
            (80, 0.0, Some(200)),
            (100, 0.0, Some(200)),
            (49, 1000.0, None),
            (50, 16.0, None),
            (50, 17.0, Some(400)),
            (70, 10.0, Some(300)),
            (50, 1e30, Some(1600)),
        ] {
            assert_eq!(wanted_limit(Usage { used, limit: 100 }, rate), wanted, "{used} at {rate}");
            assert_eq!(wanted.and_then(|limit| wanted_limit(Usage { used, limit }, 0.0)), None, "a second step");
        }
    }

    #[test]
    fn the_lowest_cap_decides() {
        type Case = (fn(&mut MountFacts), u64, &'static str);
        let cases: [Case; 12] = [
            (|_| {}, 8192, "max_mount_size is 8GiB"),
            (|f| f.max_mount_size = 100 * MIB + 1, 100, "max_mount_size"),
            (|f| f.max_mount_size = 0, 64, "max_mount_size"),
            (|f| f.cgroups = Some(vec![cgroup(300, 1000, 0)]), 660, "limit of 1000 MiB has 700 MiB left"),
            (|f| f.cgroups = Some(vec![cgroup(70, 200, 0)]), 158, "32 MiB must stay free"),
            (|f| f.cgroups = Some(vec![cgroup(300, 1000, 500)]), 160, "500 MiB is granted"),
            (|f| f.cgroups = Some(vec![cgroup(300, 1000, 0), cgroup(3500, 4000, 0)]), 160, "limit of 3.9 GiB"),
            (|f| f.cgroups = Some(vec![cgroup(1100, 1000, 0)]), 64, "0 B left"),
            (|f| f.node = node(8000, 10_000, 0), 1060, "the node has"),
            (|f| f.node = node(8000, 10_000, 5000), 64, "granted to other mounts"),
            (|f| f.host_mount_points = Some(vec![Some(MountOrigin::DevShm)]), 8192, "max_mount_size"),
            (|f| (f.in_pod, f.host_mount_points) = (true, Some(vec![Some(MountOrigin::DevShm)])), 8192, "max_mount"),
        ];
        for (change, limit, cause) in cases {
            let ceiling = ceiling_with(change);
            assert!(ceiling.limit == Some(limit * MIB) && ceiling.cap.to_string().contains(cause), "{ceiling:?}");
        }
    }

    #[test]
    fn a_mount_that_is_not_known_to_be_a_workloads_own_keeps_its_size() {
        type Case = (fn(&mut MountFacts), Cap);
        let cases: [Case; 11] = [
            (|f| f.host_mount_points = Some(vec![None]), Cap::HostMount),
            (|f| f.host_mount_points = Some(vec![Some(MountOrigin::DevShm), None]), Cap::HostMount),
            (|f| f.host_mount_points = Some(vec![Some(MountOrigin::Mps)]), Cap::HostMount),
            (
                |f| f.host_mount_points = Some(vec![None, Some(MountOrigin::PodVolume { pod_uid: "u".into() })]),
                Cap::PodVolume,
            ),
            (|f| f.in_pod = true, Cap::MaybePodVolume),
            (|f| f.has_other_path = true, Cap::OtherPurpose),
            (|f| f.may_be_inherited = true, Cap::MaybeInherited),
            (|f| f.has_process = false, Cap::NoProcess),
            (|f| f.host_mount_points = None, Cap::Unknown("the host's mount table")),
            (|f| f.cgroups = None, Cap::Unknown("the workload's memory limit")),
            (|f| f.node = None, Cap::Unknown("the node's available memory")),
        ];
        for (change, cap) in cases {
            assert_eq!(ceiling_with(change), Ceiling { limit: Some(64 * MIB), cap });
        }
        assert_eq!(ceiling_with(|f| f.usage = None), Ceiling { limit: None, cap: Cap::Unlimited });
    }

    #[test]
    fn inodes_count_as_kernel_memory() {
        fn inodes(facts: &mut MountFacts) {
            (facts.resource, facts.usage) = (Resource::ShmInodes, Some(Usage { used: 90, limit: 100 }));
        }
        assert_eq!(ceiling_with(inodes).limit, Some(2 << 20));
        let limited = ceiling_with(|facts| {
            inodes(facts);
            facts.cgroups = Some(vec![cgroup(167, 200, 0)]);
        });
        assert_eq!(limited.limit, Some(90 + 512));
    }

    #[test]
    fn descriptors_keep_to_the_hard_limit_and_the_file_table() {
        for (hard, free, limit) in
            [(4096, Some(1 << 40), 4096), (1024, Some(1 << 40), 1024), (4096, Some(2000), 1900), (4096, None, 1024)]
        {
            let node = free.map(|limit| Usage { used: 0, limit });
            assert_eq!(fd_ceiling(Usage { used: 900, limit: 1024 }, hard, node).limit, Some(limit));
        }
    }

    #[test]
    fn a_new_limit_is_higher_and_within_the_ceiling() {
        use Request::*;
        // The limit is 80.
        for (request, highest, cap, expected) in [
            (Exactly(81), 100, Cap::FileMax, Some(81)),
            (Exactly(100), 100, Cap::FileMax, Some(100)),
            (Exactly(101), 100, Cap::FileMax, None),
            (Exactly(80), 100, Cap::FileMax, None),
            (Exactly(0), 100, Cap::FileMax, None),
            (UpTo(160), 1000, Cap::FileMax, Some(160)),
            (UpTo(160), 90, Cap::FileMax, Some(90)),
            (UpTo(160), 89, Cap::FileMax, None),
            (UpTo(160), 81, Cap::HardLimit(81), Some(81)),
            (UpTo(160), 80, Cap::HardLimit(80), None),
        ] {
            assert_eq!(
                new_limit(request, 80, &Ceiling { limit: Some(highest), cap }),
                expected,
                "{request:?} {highest}"
            );
        }
    }
}
