//! A tmpfs that serves as shared memory, and how its used bytes divide.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Pid, Process, Resource, Usage, WallTime, WorkloadId};

/// A file system's device number, in the kernel's own encoding: 12 bits major, 20 bits minor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Device(pub u32);

impl Device {
    pub fn new(major: u32, minor: u32) -> Self {
        Self(major << 20 | minor & 0xf_ffff)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0 >> 20, self.0 & 0xf_ffff)
    }
}

/// Where to open a mount. Keeping a descriptor would be simpler, but would pin a dead container's memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MountPath {
    /// The process in whose root `path` is resolved; `None` is shmwarden's own root.
    pub pid: Option<Pid>,
    pub path: PathBuf,
}

/// Why a mount is watched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum MountOrigin {
    /// The mount is some process's /dev/shm, or a container runtime made it to be one.
    #[default]
    DevShm,
    /// A pod's memory `emptyDir`, which its containers may mount anywhere.
    PodVolume { pod_uid: String },
    /// NVIDIA's device plugin made the mount, as the /dev/shm of every pod that shares a GPU through MPS.
    Mps,
    /// The mount is in `scan.extra_mounts`.
    Configured,
}

/// One tmpfs, however many processes and containers see it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mount {
    /// Unique on the node, such as `/dev/shm` or `web:/dev/shm`.
    pub id: Arc<str>,
    pub device: Device,
    pub origin: MountOrigin,
    pub location: MountPath,
    /// The path follows a symbolic link, so it may end in a folder that is not meant for shared memory.
    pub behind_link: bool,
    /// The host may use this tmpfs for something else, as after `-v /tmp:/dev/shm`. Any user can make such a mount.
    pub borrowed: bool,
    /// The workload that the mount was made for. `None` for the host's mounts and for MPS's.
    pub workload: Option<Arc<WorkloadId>>,
    /// tmpfs has birth times from Linux 5.18.
    pub born: Option<WallTime>,
    /// When an entry in the mount's root was last created or removed.
    pub changed: WallTime,
    /// `None` for a mount without a limit, whose usage the kernel does not count.
    pub bytes: Option<Usage>,
    pub inodes: Option<Usage>,
}

impl Mount {
    /// The inodes for `Resource::ShmInodes`, and otherwise the bytes.
    pub fn usage(&self, resource: Resource) -> Option<Usage> {
        if resource == Resource::ShmInodes { self.inodes } else { self.bytes }
    }

    /// Whether the mount is known to be meant for shared memory. shmwarden changes nothing in other mounts.
    pub fn is_meant_for_shm(&self) -> bool {
        !self.behind_link && !self.borrowed
    }

    /// A pod with a user namespace has id-mapped volumes, so a file's uid need not match its process's.
    pub fn may_be_id_mapped(&self) -> bool {
        matches!(self.origin, MountOrigin::PodVolume { .. } | MountOrigin::Mps)
    }

    /// Whether the process may be able to open names in this mount. True when in doubt.
    pub fn may_be_used_by(&self, process: &Process) -> bool {
        process.shm.may_be(self.device)
            || match &self.origin {
                MountOrigin::DevShm | MountOrigin::Mps => false,
                MountOrigin::PodVolume { pod_uid } => process.cgroup.replace('_', "-").contains(pod_uid),
                MountOrigin::Configured => true,
            }
    }
}

/// A mount's used bytes, divided so that the parts add up to the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MountSplit {
    pub used: u64,
    pub named: u64,
    pub unlinked: u64,
    /// `None` where the kernel gives no total to compare with.
    pub unattributed: Option<u64>,
}

impl MountSplit {
    /// The parts and the total were read at different times, so each part is capped at the rest of the total.
    pub fn new(used: Option<u64>, named: u64, unlinked: u64) -> Self {
        let Some(used) = used else {
            return Self { used: named + unlinked, named, unlinked, unattributed: None };
        };
        let named = named.min(used);
        let unlinked = unlinked.min(used - named);
        Self { used, named, unlinked, unattributed: Some(used - named - unlinked) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_whatever_was_read() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let (used, named, unlinked) = (random.u64(..50), random.u64(..50), random.u64(..50));
            let split = MountSplit::new(Some(used), named, unlinked);
            assert_eq!(split.named + split.unlinked + split.unattributed.unwrap(), used);
            if named + unlinked <= used {
                assert_eq!((split.named, split.unlinked), (named, unlinked));
            }
        }
    }
}
