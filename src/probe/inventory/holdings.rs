//! Collects the segments that a process holds. The readers for /proc and for BPF both use this.

use std::sync::{Arc, Mutex};

use super::internal::InternalDevices;
use crate::model::{Device, FileFacts, HashMap, HashSet, Kind, Name, Pid, Quota, Segment, SegmentId};
use crate::probe::bpf::Iterators;

/// /proc appends this to the path of an unlinked file.
pub const DELETED: &[u8] = b" (deleted)";

/// The state that the reads of one round share.
pub struct HoldingsReader {
    /// The watched mounts, each with its path. The paths in /proc may begin with that path.
    pub mounts: HashMap<Device, Vec<u8>>,
    pub internal: InternalDevices,
    pub iterators: Option<Arc<Iterators>>,
    pub libraries: Vec<String>,
    /// The maximum number of segments kept for one process.
    pub max_per_process: usize,
    pub segment_quota: Quota,
    pub holding_quota: Quota,
    /// The segments that the listings show, in order.
    pub listed: Vec<SegmentId>,
    /// The unnamed segments that a read of this round has described. Forked workers share thousands.
    pub described: Mutex<HashSet<SegmentId>>,
    /// The descriptors of the process that was last read through /proc.
    pub previous: Mutex<OpenFds>,
}

/// The descriptors that a process had open.
#[derive(Default)]
pub struct OpenFds {
    pub thread: Pid,
    /// In order of number, each with its segment if it has one.
    pub open: Vec<(u32, Option<SegmentId>)>,
}

/// The result of reading one process.
#[derive(Default)]
pub struct Holdings {
    /// Sorted and without duplicates once the read has finished.
    pub segments: Vec<SegmentId>,
    /// The unnamed segments that this read was the first to describe.
    pub described: Vec<Segment>,
    pub shm_fds: u32,
    pub shm_mappings: u32,
    pub mappings: u64,
    pub libraries: u32,
    /// How many segments exceeded a quota.
    pub over_quota: u64,
    /// `segments` is sorted and has reached its maximum.
    full: bool,
}

impl Holdings {
    pub fn sort_and_dedup(&mut self) {
        // A stable sort is faster on input that is already partly sorted.
        self.segments.sort();
        self.segments.dedup();
    }
}

impl HoldingsReader {
    /// Releases the claims of a failed read, so that the next holder describes those segments.
    pub fn abandon(&self, holdings: &Holdings) {
        holdings.described.iter().for_each(|segment| self.release(segment.id));
    }

    pub fn is_watched(&self, device: Device) -> bool {
        self.mounts.contains_key(&device) || self.internal.contains(device)
    }

    /// Records that the process holds the segment. Returns false if the process is at its maximum.
    pub fn hold(&self, id: SegmentId, holdings: &mut Holdings) -> bool {
        // A segment is pushed for each descriptor and each mapping, so remove duplicates before giving up.
        if !holdings.full && holdings.segments.len() >= self.max_per_process.saturating_mul(2) {
            holdings.sort_and_dedup();
            holdings.full = holdings.segments.len() > self.max_per_process;
        }
        if !holdings.full {
            holdings.segments.push(id);
        } else if holdings.segments.binary_search(&id).is_err() {
            holdings.over_quota += 1;
            return false;
        }
        true
    }

    fn is_listed(&self, id: SegmentId) -> bool {
        self.listed.binary_search(&id).is_ok()
    }

    pub fn unclaimed(&self, ids: &[SegmentId]) -> HashSet<SegmentId> {
        let Ok(described) = self.described.lock() else { return HashSet::default() };
        ids.iter().copied().filter(|id| !described.contains(id) && !self.is_listed(*id)).collect()
    }

    /// Returns whether this read must describe the segment: no other read has, and the quota allows it.
    pub fn claim(&self, id: SegmentId, holdings: &mut Holdings) -> bool {
        let Ok(mut described) = self.described.lock() else { return false };
        if described.contains(&id) || self.is_listed(id) {
            return false;
        }
        let is_granted = self.segment_quota.take(holdings.described.len());
        holdings.over_quota += u64::from(!is_granted);
        is_granted && described.insert(id)
    }

    pub fn release(&self, id: SegmentId) {
        if let Ok(mut described) = self.described.lock() {
            described.remove(&id);
        }
    }

    /// Builds a segment that has no name in a mount, from the path that /proc shows for it.
    pub fn describe(&self, id: SegmentId, path: &[u8], facts: Option<FileFacts>) -> Segment {
        let path = path.strip_suffix(DELETED).unwrap_or(path);
        let (kind, name) = match self.mounts.get(&id.device) {
            Some(mount_path) => (Kind::Unlinked, within_mount(path, mount_path)),
            None if id.ipc_namespace != 0 => (Kind::Sysv, &path[1..]),
            None => path.strip_prefix(b"/memfd:").map_or((Kind::Anonymous, path), |name| (Kind::Memfd, name)),
        };
        Segment { id, kind, name: Name::new(name), facts, ..Segment::default() }
    }

    pub fn libraries_in(&self, path: &[u8]) -> u32 {
        let file = base_name(path);
        // This runs for each mapped segment. Comparing the first byte saves most calls of memcmp.
        let is_start = |library: &[u8]| library.first() == file.first() && file.starts_with(library);
        let matches = self.libraries.iter().enumerate().filter(|(_, library)| is_start(library.as_bytes()));
        matches.fold(0, |bits, (bit, _)| bits | 1 << bit)
    }
}

/// The name within the mount. `path` is the holder's view, and the holder may have the mount anywhere.
fn within_mount<'a>(path: &'a [u8], mount_path: &[u8]) -> &'a [u8] {
    let beneath = |folder: &[u8]| path.strip_prefix(folder)?.strip_prefix(b"/");
    beneath(mount_path).or_else(|| beneath(b"/dev/shm")).unwrap_or_else(|| base_name(path))
}

fn base_name(path: &[u8]) -> &[u8] {
    memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}
