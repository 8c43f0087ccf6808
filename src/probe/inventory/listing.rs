//! Lists the named files of one mount.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::fs::FileType;

use super::bounds;
use crate::model::{
    BlindSpot, BlindSpots, Device, Folder, HashMap, HashSet, Inventory, Listing, Mount, Name, Quota, SET_ASIDE_PREFIX,
    Segment, Uid,
};
use crate::probe::mounts::BytesAndInodes;
use crate::probe::sys::{self, FileStatus};
use crate::probe::tmpfs::OpenTmpfs;
use crate::probe::{NameTest, Options, lock};

/// Each level keeps a descriptor open and uses some stack.
const MAX_FOLDER_DEPTH: usize = 32;

#[derive(Default)]
pub struct Listed {
    pub files: Vec<Segment>,
    pub listing: Listing,
    pub blind_spots: BlindSpots,
    /// Read right after the listing, so that the totals match the files as far as a busy mount allows.
    pub totals: BytesAndInodes,
}

/// Limits how many files the listings of one round keep.
///
/// Each user has a quota across all mounts, so that one user's flood of files hides no other user's files.
/// Files with a producer's name have a separate quota, so that a data set hides no orphans.
pub(super) struct ListingQuota {
    is_producer_name: NameTest,
    only_producers: bool,
    /// The maximum for each user in one mount.
    max_files_per_mount: usize,
    /// For other names, and for producers' names.
    quotas: [Quota; 2],
    kept: Mutex<HashMap<(Uid, bool), usize>>,
}

impl ListingQuota {
    /// `kept` are the files of the mounts that are not listed again.
    pub fn new(options: &Options, only_producers: bool, kept: &[Segment]) -> Self {
        let mut counts: HashMap<_, usize> = HashMap::default();
        for file in kept {
            *counts
                .entry((file.uid().unwrap_or(0), (options.is_producer_name)(file.name.root_entry())))
                .or_default() += 1;
        }
        Self::with(options.is_producer_name.clone(), only_producers, options.max_files_per_user, counts)
    }

    fn with(is_producer_name: NameTest, only_producers: bool, max: usize, kept: HashMap<(Uid, bool), usize>) -> Self {
        let taken =
            |class| kept.iter().filter(|((_, of_producer), _)| *of_producer == class).map(|(_, count)| count).sum();
        let quotas = [false, true].map(|class| Quota::new(bounds::max_segments(max), taken(class)));
        Self { is_producer_name, only_producers, max_files_per_mount: max, quotas, kept: kept.into() }
    }

    fn take(&self, uid: Uid, of_producer: bool) -> bool {
        let mut kept = lock(&self.kept);
        let kept = kept.entry((uid, of_producer)).or_default();
        let is_granted = self.quotas[usize::from(of_producer)].take(*kept);
        *kept += usize::from(is_granted);
        is_granted
    }
}

struct Walk<'a> {
    quota: &'a ListingQuota,
    /// A file that was listed before shares its name with this inventory, which saves memory.
    earlier: &'a Inventory,
    device: Device,
    /// The current entry of the mount's root has a producer's name.
    of_producer: bool,
    kept_by_user: HashMap<(Uid, bool), usize>,
    /// Hard links, and renames during the walk, show a file twice.
    seen: HashSet<u64>,
    listed: Listed,
}

pub fn list(mount: &Mount, max_files_per_user: usize) -> io::Result<Listed> {
    let quota = ListingQuota::with(Arc::new(|_| false), false, max_files_per_user, HashMap::default());
    list_within(mount, &quota, &Inventory::default())
}

pub(super) fn list_within(mount: &Mount, quota: &ListingQuota, earlier: &Inventory) -> io::Result<Listed> {
    let (read_at, cpu_before) = (sys::now().uptime, sys::thread_cpu());
    let root = OpenTmpfs::reopen(mount)?.root()?;
    let listed = Listed { listing: Listing { read_at, complete: true, ..Listing::default() }, ..Listed::default() };
    let (kept_by_user, seen) = Default::default();
    let mut walk = Walk { quota, earlier, device: mount.device, of_producer: false, kept_by_user, seen, listed };
    walk.folder(&root, &mut Vec::new(), 0)?;
    let after = OpenTmpfs::reopen(mount)?;
    walk.listed.listing.cost = sys::thread_cpu() - cpu_before;
    Ok(Listed { totals: (after.bytes, after.inodes), ..walk.listed })
}

impl Walk<'_> {
    /// Returns whether the folder holds only regular files, all of which were kept.
    fn folder(&mut self, folder: &OwnedFd, path: &mut Vec<u8>, depth: usize) -> io::Result<bool> {
        let (prefix, mut plain, mut failure) = (path.len(), true, None);
        sys::each_entry(folder, |name| {
            if depth == 0 {
                self.of_producer = (self.quota.is_producer_name)(name.to_bytes());
                self.listed.listing.producer_entries += usize::from(self.of_producer);
                self.listed.listing.has_set_aside |= name.to_bytes().starts_with(SET_ASIDE_PREFIX);
            }
            if self.quota.only_producers && !self.of_producer {
                return;
            }
            path.truncate(prefix);
            path.extend(name.to_bytes());
            let status = match FileStatus::of_entry(folder, name) {
                Ok(status) => status,
                Err(error) if sys::is_gone(&error) => return,
                Err(error) => return failure = Some(error),
            };
            let ours = status.device() == self.device && !status.is_mount_point();
            plain &= match status.file_type() {
                FileType::RegularFile if ours => self.file(&status, path),
                FileType::Directory if ours => {
                    self.subfolder(sys::open_folder(folder, name), &status, path, depth);
                    false
                }
                _ => false,
            };
        })?;
        failure.map_or(Ok(plain), Err)
    }

    fn subfolder(&mut self, opened: io::Result<OwnedFd>, status: &FileStatus, path: &mut Vec<u8>, depth: usize) {
        let name = (depth == 0).then(|| Name::new(&path));
        path.push(b'/');
        let walked = opened.and_then(|folder| {
            // The folder may have been replaced, or mounted over, since `status` was read.
            if depth == MAX_FOLDER_DEPTH || FileStatus::of_open(&folder)?.id() != status.id() {
                return Err(io::Error::other("not walked"));
            }
            self.folder(&folder, path, depth + 1)
        });
        match (walked, name) {
            (Ok(true), Some(name)) if self.of_producer && self.admit(status.facts().uid) => {
                self.listed
                    .listing
                    .plain_folders
                    .insert(name, Folder { inode: status.id().inode, facts: status.facts() });
            }
            (Err(error), _) if !sys::is_gone(&error) => self.listed.blind_spots.add(BlindSpot::UnreadableFolders, 1),
            _ => {}
        }
    }

    /// Returns whether the file was kept under this name.
    fn file(&mut self, status: &FileStatus, path: &[u8]) -> bool {
        let (id, facts) = (status.id(), status.facts());
        if self.seen.contains(&id.inode) {
            return false;
        }
        if !self.admit(facts.uid) {
            self.listed.listing.unlisted_bytes += facts.allocated_bytes / u64::from(facts.links.max(1));
            self.listed.blind_spots.add(BlindSpot::UnlistedFiles, 1);
            return false;
        }
        self.seen.insert(id.inode);
        let known_name = self.earlier.segment(id).map(|file| &file.name).filter(|name| name.bytes() == path);
        let name = known_name.cloned().unwrap_or_else(|| Name::new(path));
        self.listed.files.push(Segment { id, name, facts: Some(facts), ..Segment::default() });
        true
    }

    fn admit(&mut self, uid: Uid) -> bool {
        let kept = self.kept_by_user.entry((uid, self.of_producer)).or_default();
        let admitted = *kept < self.quota.max_files_per_mount && self.quota.take(uid, self.of_producer);
        *kept += usize::from(admitted);
        self.listed.listing.complete &= admitted || !self.of_producer;
        admitted
    }
}
