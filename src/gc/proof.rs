//! Test 7 of `docs/safety.md`: a write lease proves that the file is not open anywhere. Under the lease, a few bytes
//! are read to check that the producer wrote the file.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::lease::{self, Lease};
use super::target::{Contents, Entry, Target};
use crate::analysis::verdicts::KernelAnswer;
use crate::model::{FileFacts, WallTime};
use crate::probe::sys::{self, FileStatus};
use crate::producers::{Content, ContentTest, Sample};

/// An object that no process has open. Dropping it releases the leases.
pub struct Proven<'a> {
    pub root: &'a OwnedFd,
    pub target: &'a Target,
    /// The object itself, if it is a folder.
    pub folder: Option<OwnedFd>,
    leases: Vec<Lease>,
}

/// Leases the object, or every file in it. Sets `accessed` if reading the content changed the file's access time.
pub fn prove<'a>(
    root: &'a OwnedFd,
    target: &'a Target,
    accessed: &mut Option<WallTime>,
) -> Result<Proven<'a>, KernelAnswer> {
    let (folder, leases) = match &target.contents {
        Contents::Folder(files) => {
            let folder = sys::open_folder(root, target.entry.name.bytes()).map_err(|error| answer_for(&error))?;
            let status = FileStatus::of_open(&folder).map_err(|error| answer_for(&error))?;
            let same = status.id() == target.entry.id && status.facts().touched <= target.entry.facts.touched;
            if !same || status.is_mount_point() {
                return Err(KernelAnswer::Changed);
            }
            let leases = files.iter().map(|file| lease_file(&folder, file)).collect::<Result<_, _>>()?;
            (Some(folder), leases)
        }
        _ => (None, vec![lease_file(root, &target.entry)?]),
    };
    if let Contents::File(Some(expected)) = target.contents {
        let content = read_content(&leases[0], &target.entry, expected.test).map_err(|error| answer_for(&error))?;
        let touched = FileStatus::of_open(&leases[0]).ok().map(|status| status.facts().touched);
        *accessed = touched.filter(|&touched| touched != target.entry.facts.touched);
        match content {
            Content::Foreign => return Err(KernelAnswer::ForeignContent),
            Content::Ambiguous if !expected.was_held_by_producer => return Err(KernelAnswer::AmbiguousName),
            _ => {}
        }
    }
    let proven = Proven { root, target, folder, leases };
    proven.check(target.entry.name.bytes())?;
    Ok(proven)
}

impl Proven<'_> {
    /// Confirms that `name` is still the object, that no file was added to it, and that no process has tried to open
    /// it.
    pub fn check(&self, name: &[u8]) -> Result<(), KernelAnswer> {
        let is_entry = |folder: &OwnedFd, name: &[u8], entry: &Entry| {
            FileStatus::of_entry(folder, name).is_ok_and(|status| status.id() == entry.id)
        };
        let mut same = is_entry(self.root, name, &self.target.entry);
        if let (Some(folder), Contents::Folder(files)) = (&self.folder, &self.target.contents) {
            let mut count = 0;
            let listed = sys::open_folder(folder, c".").and_then(|listing| sys::each_entry(listing, |_| count += 1));
            same &= listed.is_ok()
                && count == files.len()
                && files.iter().all(|file| is_entry(folder, file.name.bytes(), file));
        }
        match (same, self.leases.iter().all(Lease::is_unbroken)) {
            (false, _) => Err(KernelAnswer::Changed),
            (true, false) => Err(KernelAnswer::Held),
            (true, true) => Ok(()),
        }
    }
}

fn lease_file(folder: impl AsFd, entry: &Entry) -> Result<Lease, KernelAnswer> {
    // The name may now be a FIFO or a device, so check it through an `O_PATH` handle before opening it.
    let open = || {
        let handle = rustix::fs::openat(
            folder,
            entry.name.bytes(),
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        if !is_unchanged_since_scan(&FileStatus::of_open(&handle)?, entry) {
            return Err(Errno::NOENT.into());
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok((rustix::fs::openat(CWD, sys::path_of(&handle), flags, Mode::empty())?, handle))
    };
    let (file, handle) = open().map_err(|error: io::Error| answer_for(&error))?;
    let lease = Lease::take(file).map_err(|error| match error {
        Errno::AGAIN if !lease::refusal_means_held() => KernelAnswer::LeasesUnusable,
        Errno::INVAL => KernelAnswer::LeasesUnusable,
        error => answer_for(&error.into()),
    })?;
    // A process may have written and closed the file between the check and the lease.
    FileStatus::of_open(&handle)
        .is_ok_and(|status| is_unchanged_since_scan(&status, entry))
        .then_some(lease)
        .ok_or(KernelAnswer::Changed)
}

fn read_content(file: impl AsFd, entry: &Entry, test: ContentTest) -> io::Result<Content> {
    // Only the owner, or a process with CAP_FOWNER, may set `O_NOATIME`.
    let _ = rustix::fs::fcntl_setfl(&file, OFlags::NOATIME | OFlags::NONBLOCK);
    let (size, mut head, mut tail) = (entry.facts.size_bytes, [0; Sample::HEAD_BYTES], [0; Sample::TAIL_BYTES]);
    let head_length = rustix::io::pread(&file, &mut head, 0)?;
    let tail_length = rustix::io::pread(&file, &mut tail, size.saturating_sub(Sample::TAIL_BYTES as u64))?;
    Ok(test(&Sample { name: entry.name.bytes(), size, head: &head[..head_length], tail: &tail[..tail_length] }))
}

fn is_unchanged_since_scan(status: &FileStatus, entry: &Entry) -> bool {
    let same_facts = FileFacts { allocated_bytes: entry.facts.allocated_bytes, ..status.facts() } == entry.facts;
    status.file_type() == FileType::RegularFile && status.id() == entry.id && !status.is_mount_point() && same_facts
}

pub fn answer_for(error: &io::Error) -> KernelAnswer {
    match Errno::from_io_error(error) {
        Some(Errno::AGAIN) => KernelAnswer::Held,
        Some(Errno::NOENT | Errno::SRCH | Errno::NOTDIR | Errno::LOOP) => KernelAnswer::Changed,
        Some(Errno::ACCESS | Errno::PERM) => KernelAnswer::Denied,
        _ => KernelAnswer::Failed,
    }
}
