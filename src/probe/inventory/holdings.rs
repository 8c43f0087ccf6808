//! Reads which segments one process holds.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use memchr::memmem;

use super::descriptors::Descriptors;
use super::internal::InternalDevices;
use super::room::Room;
use crate::model::{Device, FileFacts, HashMap, HashSet, Kind, Name, ProcessId, Segment, SegmentId};
use crate::probe::bpf::Iterators;
use crate::probe::proc::ProcessFolder;
use crate::probe::proc::maps::{self, Mapping};
use crate::probe::sys::FileStatus;

const DELETED: &[u8] = b" (deleted)";

/// What the reads of one round share.
pub struct Round {
    /// The watched mounts, each with its path, which names in /proc may begin with.
    pub mounts: HashMap<Device, Vec<u8>>,
    pub internal: InternalDevices,
    pub iterators: Option<Arc<Iterators>>,
    pub libraries: Vec<String>,
    /// By one process.
    pub most_held: usize,
    pub segments: Room,
    pub holdings: Room,
    /// Segments that a listing or an earlier process has described. Forked workers share thousands.
    pub described: Mutex<HashSet<SegmentId>>,
    /// Of the process that /proc was last asked about.
    pub previous: Mutex<Descriptors>,
}

#[derive(Default)]
pub struct Holdings {
    /// In order, each once.
    pub segments: Vec<SegmentId>,
    /// The segments without a name in a mount that this read was the first to describe.
    pub described: Vec<Segment>,
    pub shm_fds: u32,
    pub shm_mappings: u32,
    pub mappings: u64,
    pub libraries: u32,
    pub left_out: u64,
    /// `segments` is in order, and takes no more.
    full: bool,
}

impl Holdings {
    fn tidy(&mut self) {
        // A stable sort, because it profits from runs that are in order already.
        self.segments.sort();
        self.segments.dedup();
    }
}

impl Round {
    /// `held_before` is how many segments are on record for the process.
    pub fn read(&self, id: ProcessId, ipc_namespace: Option<u32>, held_before: usize) -> io::Result<Holdings> {
        let through_bpf = self.iterators.as_ref().and_then(|iterators| self.read_through_bpf(iterators, id));
        let mut holdings = through_bpf.map_or_else(|| self.read_through_proc(id, ipc_namespace), Ok)?;
        holdings.tidy();
        let kept = self.holdings.swap(held_before, holdings.segments.len());
        holdings.left_out += (holdings.segments.len() - kept) as u64;
        holdings.segments = holdings.segments[..kept].to_vec();
        Ok(holdings)
    }

    fn read_through_proc(&self, id: ProcessId, ipc_namespace: Option<u32>) -> io::Result<Holdings> {
        let process = ProcessFolder::open_exactly(id)?;
        let mut holdings = Holdings::default();
        // Descriptors first: a file that is mapped and then closed meanwhile is still seen.
        let read = self.read_descriptors(&process, &mut holdings).and_then(|descriptors| {
            holdings.mappings = self.read_mappings(&process, ipc_namespace, &mut holdings)?;
            Ok(descriptors)
        });
        let descriptors = read.inspect_err(|_| self.abandon(&holdings))?;
        if let Ok(mut previous) = self.previous.lock() {
            *previous = descriptors;
        }
        Ok(holdings)
    }

    fn read_mappings(
        &self,
        process: &ProcessFolder,
        ipc_namespace: Option<u32>,
        holdings: &mut Holdings,
    ) -> io::Result<u64> {
        holdings.tidy();
        let (open, mut last_file) = (holdings.segments.clone(), None);
        maps::read(process, |mapping| {
            let is_internal = self.internal.contains(mapping.device);
            // A private mapping of huge pages has a file too, but shares nothing.
            let is_private = is_internal && !mapping.is_shared && mapping.path.starts_with(b"/anon_hugepage");
            if self.is_watched(mapping.device) && !is_private {
                holdings.shm_mappings += 1;
                let id = match self.internal.tmpfs.filter(|_| is_internal && mapping.path.starts_with(b"/SYSV")) {
                    // The kernel's table of these does not say which are of huge pages.
                    Some(device) => {
                        SegmentId { device, ipc_namespace: ipc_namespace.unwrap_or(u32::MAX), inode: mapping.inode }
                    }
                    None => SegmentId::file(mapping.device, mapping.inode),
                };
                if open.binary_search(&id).is_err() {
                    self.note_mapping(process, mapping, id, holdings);
                }
            }
            // A library may lie in a watched mount too.
            if last_file.replace((mapping.device, mapping.inode)) != Some((mapping.device, mapping.inode)) {
                holdings.libraries |= self.libraries_in(mapping.path);
            }
        })
    }

    /// The descriptions go with a failed read, so the next holder has to make them again.
    pub(super) fn abandon(&self, holdings: &Holdings) {
        holdings.described.iter().for_each(|segment| self.release(segment.id));
    }

    pub(super) fn is_watched(&self, device: Device) -> bool {
        self.internal.contains(device) || self.mounts.contains_key(&device)
    }

    fn note_mapping(&self, process: &ProcessFolder, mapping: &Mapping, id: SegmentId, holdings: &mut Holdings) {
        let may_be_unlinked = mapping.path.ends_with(DELETED) || self.internal.contains(mapping.device);
        if !(self.hold(id, holdings) && may_be_unlinked && self.claim(id, holdings)) {
            return;
        }
        let link = mapping.link();
        let facts = match FileStatus::behind_link(process, &link) {
            Ok(status) if status.id().inode == id.inode && status.facts().links == 0 => Some(status.facts()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            // It was unmapped meanwhile, or is newer than the listing and has another name.
            _ => return self.release(id),
        };
        // Only the link tells a newline from the text `\012`.
        let exact = memmem::find(mapping.path, b"\\012").and_then(|_| link_target(process, &link));
        holdings.described.push(self.describe(id, exact.as_deref().unwrap_or(mapping.path), facts));
    }

    /// Returns whether there was room for it.
    pub(super) fn hold(&self, id: SegmentId, holdings: &mut Holdings) -> bool {
        // A segment is pushed for each descriptor and each mapping, so there may be room after all.
        if !holdings.full && holdings.segments.len() >= self.most_held.saturating_mul(2) {
            holdings.tidy();
            holdings.full = holdings.segments.len() > self.most_held;
        }
        if !holdings.full {
            holdings.segments.push(id);
        } else if holdings.segments.binary_search(&id).is_err() {
            holdings.left_out += 1;
            return false;
        }
        true
    }

    pub(super) fn unclaimed(&self, ids: &[SegmentId]) -> HashSet<SegmentId> {
        let Ok(described) = self.described.lock() else { return HashSet::default() };
        ids.iter().copied().filter(|id| !described.contains(id)).collect()
    }

    /// Returns whether it falls to this read to describe the segment.
    pub(super) fn claim(&self, id: SegmentId, holdings: &mut Holdings) -> bool {
        let Ok(mut described) = self.described.lock() else { return false };
        if described.contains(&id) {
            return false;
        }
        let has_room = self.segments.take(holdings.described.len());
        holdings.left_out += u64::from(!has_room);
        has_room && described.insert(id)
    }

    pub(super) fn release(&self, id: SegmentId) {
        if let Ok(mut described) = self.described.lock() {
            described.remove(&id);
        }
    }

    /// A segment that has no name in a mount, from the path that /proc shows for it.
    pub(super) fn describe(&self, id: SegmentId, path: &[u8], facts: Option<FileFacts>) -> Segment {
        let path = path.strip_suffix(DELETED).unwrap_or(path);
        let (kind, name) = match self.mounts.get(&id.device) {
            Some(mount_path) => (Kind::Unlinked, within_mount(path, mount_path)),
            None if id.ipc_namespace != 0 => (Kind::Sysv, &path[1..]),
            None => path.strip_prefix(b"/memfd:").map_or((Kind::Anonymous, path), |name| (Kind::Memfd, name)),
        };
        Segment { id, kind, name: Name::new(name), facts, ..Segment::default() }
    }

    pub(super) fn libraries_in(&self, path: &[u8]) -> u32 {
        let file = base_name(path);
        let matches = self.libraries.iter().enumerate().filter(|(_, library)| file.starts_with(library.as_bytes()));
        matches.fold(0, |bits, (bit, _)| bits | 1 << bit)
    }
}

pub(super) fn link_target(folder: impl AsFd, link: impl rustix::path::Arg) -> Option<Vec<u8>> {
    Some(rustix::fs::readlinkat(folder, link, Vec::new()).ok()?.into_bytes())
}

/// The path is as the holder sees it, and it may have the mount anywhere.
fn within_mount<'a>(path: &'a [u8], mount_path: &[u8]) -> &'a [u8] {
    let beneath = |folder: &[u8]| path.strip_prefix(folder)?.strip_prefix(b"/");
    beneath(mount_path).or_else(|| beneath(b"/dev/shm")).unwrap_or_else(|| base_name(path))
}

fn base_name(path: &[u8]) -> &[u8] {
    memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}
