//! Reads which segments one process holds, through /proc.
//!
//! Following the links in `fd/` is the most expensive part of a scan, and forked workers inherit thousands
//! of descriptors. So each descriptor is first compared with the same number in the previous process, which
//! is far cheaper. If `kcmp` says that both are the same open file, the earlier result is reused. That
//! result is from this round, so it is not older than the listing.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;

use memchr::memmem;
use rustix::fs::FileType;

use super::holdings::{DELETED, Holdings, HoldingsReader, OpenFds};
use crate::model::{ProcessId, SegmentId};
use crate::probe::namespaces;
use crate::probe::proc::maps::{self, Mapping};
use crate::probe::proc::{self, ProcessFolder};
use crate::probe::sys::{self, FileStatus};

/// Comparing stops once the mismatches exceed the matches by this many: the processes are then unrelated.
const MAX_EXCESS_MISMATCHES: i64 = 16;

impl HoldingsReader {
    pub(super) fn read_through_proc(&self, id: ProcessId, ipc_namespace: Option<u32>) -> io::Result<Holdings> {
        let process = ProcessFolder::open_exactly(id)?;
        let mut holdings = Holdings::default();
        // Read descriptors first, so that a file that is mapped and then closed meanwhile is still found.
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

    fn read_descriptors(&self, process: &ProcessFolder, holdings: &mut Holdings) -> io::Result<OpenFds> {
        let folder = sys::open_folder(process, c"fd")?;
        let previous = self.previous.lock().map(|mut previous| std::mem::take(&mut *previous)).unwrap_or_default();
        let mut theirs = previous.open.iter().peekable();
        let mut mismatches_left = if namespaces::proc_is_own() { MAX_EXCESS_MISMATCHES } else { 0 };
        let (mut open, mut denied) = (Vec::new(), None);
        proc::each_descriptor(&folder, |number, name| {
            while theirs.next_if(|their| their.0 < number).is_some() {}
            let shared = theirs.next_if(|their| their.0 == number).filter(|_| mismatches_left > 0).filter(|_| {
                let same = sys::is_same_open_file([process.thread, previous.thread], number);
                mismatches_left += if same { 1 } else { -1 };
                same
            });
            let segment = match shared {
                Some(&(_, segment)) => Ok(segment.inspect(|&id| _ = self.hold(id, holdings))),
                None => self.follow_descriptor(&folder, name, holdings),
            };
            match segment {
                Ok(segment) => {
                    holdings.shm_fds += u32::from(segment.is_some());
                    open.extend((open.len() < self.max_per_process).then_some((number, segment)));
                    true
                }
                Err(error) => {
                    if error.kind() == io::ErrorKind::PermissionDenied && link_target(&folder, name).is_none() {
                        denied = Some(error);
                    }
                    false
                }
            }
        })?;
        denied.map_or(Ok(OpenFds { thread: process.thread, open }), Err)
    }

    fn follow_descriptor(
        &self,
        folder: impl AsFd,
        name: &CStr,
        holdings: &mut Holdings,
    ) -> io::Result<Option<SegmentId>> {
        let status = FileStatus::behind_link(&folder, name)?;
        if !self.is_watched(status.device()) || status.file_type() != FileType::RegularFile {
            return Ok(None);
        }
        let (id, facts) = (status.id(), status.facts());
        if self.hold(id, holdings) && facts.links == 0 && self.claim(id, holdings) {
            match link_target(folder, name) {
                Some(path) => holdings.described.push(self.describe(id, &path, Some(facts))),
                None => self.release(id),
            }
        }
        Ok(Some(id))
    }

    fn read_mappings(
        &self,
        process: &ProcessFolder,
        ipc_namespace: Option<u32>,
        holdings: &mut Holdings,
    ) -> io::Result<u64> {
        holdings.sort_and_dedup();
        let (open, mut last_file) = (holdings.segments.clone(), None);
        maps::read(process, |mapping| {
            let is_internal = self.internal.contains(mapping.device);
            // A private mapping of huge pages has a file too, but shares nothing.
            let is_private = is_internal && !mapping.is_shared && mapping.path.starts_with(b"/anon_hugepage");
            if self.is_watched(mapping.device) && !is_private {
                holdings.shm_mappings += 1;
                let id = match self.internal.tmpfs.filter(|_| is_internal && mapping.path.starts_with(b"/SYSV")) {
                    // /proc/sysvipc/shm does not say which segments use huge pages, so all get the same device.
                    Some(device) => {
                        SegmentId { device, ipc_namespace: ipc_namespace.unwrap_or(u32::MAX), inode: mapping.inode }
                    }
                    None => SegmentId::file(mapping.device, mapping.inode),
                };
                if open.binary_search(&id).is_err() {
                    self.note_mapping(process, mapping, id, holdings);
                }
            }
            // Check every mapped file, since a library may be in a watched mount too.
            if last_file.replace((mapping.device, mapping.inode)) != Some((mapping.device, mapping.inode)) {
                holdings.libraries |= self.libraries_in(mapping.path);
            }
        })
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
            // The segment was unmapped meanwhile, or is newer than the listing and has another name.
            _ => return self.release(id),
        };
        // `maps` writes a newline as `\012`. Only the link distinguishes it from that literal text.
        let exact = memmem::find(mapping.path, b"\\012").and_then(|_| link_target(process, &link));
        holdings.described.push(self.describe(id, exact.as_deref().unwrap_or(mapping.path), facts));
    }
}

fn link_target(folder: impl AsFd, link: impl rustix::path::Arg) -> Option<Vec<u8>> {
    Some(rustix::fs::readlinkat(folder, link, Vec::new()).ok()?.into_bytes())
}
