//! Reads a process's descriptors through /proc.
//!
//! Following a link there is the dearest thing that a scan does, and forked workers inherit
//! thousands of descriptors. So each is first compared with the same number in the process read
//! just before, which costs a fraction. If the kernel says that the two are one open file, the
//! earlier answer stands: it is from this round too, and so no older than the listing.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::FileType;

use super::holdings::{Holdings, Round, link_target};
use crate::model::{Pid, SegmentId};
use crate::probe::proc::{self, ProcessFolder};
use crate::probe::sys::{self, FileStatus};
use crate::probe::view;

/// Comparing stops after this many descriptors that differ, and as many more as have matched.
const PATIENCE: i64 = 16;

/// What a process had open.
#[derive(Default)]
pub struct Descriptors {
    thread: Pid,
    /// In order of number, each with its segment if it has one.
    open: Vec<(u32, Option<SegmentId>)>,
}

impl Round {
    pub(super) fn read_descriptors(&self, process: &ProcessFolder, holdings: &mut Holdings) -> io::Result<Descriptors> {
        let folder = sys::open_folder(process, c"fd")?;
        let previous = self.previous.lock().map(|mut previous| std::mem::take(&mut *previous)).unwrap_or_default();
        let mut theirs = previous.open.iter().peekable();
        let mut patience = if view::proc_is_own() { PATIENCE } else { 0 };
        let (mut open, mut denied) = (Vec::new(), None);
        proc::each_descriptor(&folder, |number, name| {
            while theirs.next_if(|their| their.0 < number).is_some() {}
            let shared = theirs.next_if(|their| their.0 == number).filter(|_| patience > 0).filter(|_| {
                let same = sys::is_same_open_file([process.thread, previous.thread], number);
                patience += if same { 1 } else { -1 };
                same
            });
            let segment = match shared {
                Some(&(_, segment)) => Ok(segment.inspect(|&id| _ = self.hold(id, holdings))),
                None => self.follow(&folder, name, holdings),
            };
            match segment {
                Ok(segment) => {
                    holdings.shm_fds += u32::from(segment.is_some());
                    open.extend((open.len() < self.most_held).then_some((number, segment)));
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
        denied.map_or(Ok(Descriptors { thread: process.thread, open }), Err)
    }

    fn follow(&self, folder: impl AsFd, name: &CStr, holdings: &mut Holdings) -> io::Result<Option<SegmentId>> {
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
}
