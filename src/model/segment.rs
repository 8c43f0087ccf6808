//! A segment: one object of shared memory, with or without a name.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Device, Pid, Uid, WallTime};
use crate::text;

/// A segment's identity: its device and inode, never its path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SegmentId {
    pub device: Device,
    /// 0 except for System V, where `inode` is an id that is unique only within this IPC namespace.
    pub ipc_namespace: u32,
    pub inode: u64,
}

impl SegmentId {
    pub fn file(device: Device, inode: u64) -> Self {
        Self { device, ipc_namespace: 0, inode }
    }
}

/// In the order of the fields. An inventory compares ids millions of times, and one number needs no branch.
impl Ord for SegmentId {
    fn cmp(&self, other: &Self) -> Ordering {
        let number =
            |id: &Self| u128::from(id.device.0) << 96 | u128::from(id.ipc_namespace) << 64 | u128::from(id.inode);
        number(self).cmp(&number(other))
    }
}

impl PartialOrd for SegmentId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// A file that has a name in a mount
    #[default]
    Named,
    /// A deleted file that a process still has open or mapped
    Unlinked,
    /// Made by memfd_create
    Memfd,
    /// A System V segment
    Sysv,
    /// A shared anonymous mapping
    Anonymous,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A path within a mount. Users choose it, so it may contain any bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<[u8]>);

impl Name {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The first component of the path.
    pub fn root_entry(&self) -> &[u8] {
        memchr::memchr(b'/', &self.0).map_or(&self.0[..], |slash| &self.0[..slash])
    }

    /// How many folders lie between the mount's root and the file.
    pub fn depth(&self) -> usize {
        memchr::memchr_iter(b'/', &self.0).count()
    }

    /// The name as a string, with `\xNN` for each byte that is not UTF-8.
    pub fn text(&self) -> Cow<'_, str> {
        text::from_bytes(&self.0)
    }
}

/// A segment's metadata, from `statx`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileFacts {
    pub size_bytes: u64,
    pub allocated_bytes: u64,
    pub uid: Uid,
    /// The permission bits.
    pub mode: u16,
    pub links: u16,
    /// The birth time or, where the kernel keeps none, the change time, which is never earlier.
    pub born: WallTime,
    /// The newest of the file's timestamps.
    pub touched: WallTime,
}

/// The fields that only /proc/sysvipc/shm has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysvFacts {
    pub attachments: u32,
    pub creator: Pid,
}

/// Indexes into [`Inventory::holders`](super::Inventory::holders), in order of pid. Clones share the list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HolderSet(Option<Arc<Vec<u32>>>);

impl std::ops::Deref for HolderSet {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        self.0.as_ref().map_or(&[], |holders| holders)
    }
}

impl FromIterator<u32> for HolderSet {
    fn from_iter<I: IntoIterator<Item = u32>>(holders: I) -> Self {
        Self(Some(Vec::from_iter(holders)).filter(|holders| !holders.is_empty()).map(Arc::new))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    pub id: SegmentId,
    pub kind: Kind,
    pub name: Name,
    /// `None` for a segment that is only mapped, where the privilege to inspect mappings is missing.
    pub facts: Option<FileFacts>,
    pub sysv: Option<SysvFacts>,
    pub holders: HolderSet,
}

impl Segment {
    /// For sums, where an unknown size adds nothing and is reported as a blind spot.
    pub fn known_bytes(&self) -> u64 {
        self.facts.map_or(0, |facts| facts.allocated_bytes)
    }

    /// Whether a listing shows the segment. The others are found only through their holders.
    pub fn is_listed(&self) -> bool {
        self.kind == Kind::Named || self.sysv.is_some()
    }

    pub fn uid(&self) -> Option<Uid> {
        self.facts.map(|facts| facts.uid)
    }
}
