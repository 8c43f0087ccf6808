//! An object that shmwarden removed.

use serde::{Deserialize, Serialize};

use super::{Device, SegmentId, Uid, WallTime, rfc3339};

/// A `removed` record of the audit log. `docs/safety.md` describes the fields. Older records lack the last three.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Removal {
    #[serde(with = "rfc3339")]
    pub time: WallTime,
    /// `None` for a System V segment.
    pub mount: Option<String>,
    pub name: String,
    pub uid: Uid,
    pub user: String,
    pub workload: Option<String>,
    pub producer: String,
    pub allocated_bytes: u64,
    pub rule: String,
    /// [`Self::BY_AGENT`] or [`Self::BY_COMMAND`].
    pub by: String,
    pub inode: u64,
    pub device: Option<String>,
    pub ipc_namespace: Option<u32>,
    pub born_unix_nanoseconds: Option<WallTime>,
}

impl Removal {
    pub const BY_AGENT: &str = "agent";
    pub const BY_COMMAND: &str = "gc";

    /// Whether `path`, within a mount, is the removed file or is in the removed folder. An error names a
    /// semaphore without the `sem.` that its file has.
    pub fn covers(&self, path: &str) -> bool {
        path.split('/').next() == Some(&self.name) || self.name.strip_prefix("sem.") == Some(path)
    }

    pub fn id(&self) -> Option<SegmentId> {
        let (major, minor) = self.device.as_ref()?.split_once(':')?;
        let device = Device::new(major.parse().ok()?, minor.parse().ok()?);
        Some(SegmentId { device, ipc_namespace: self.ipc_namespace?, inode: self.inode })
    }
}
