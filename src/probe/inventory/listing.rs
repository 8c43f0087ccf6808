//! Lists the named files of one mount.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::FileType;

use super::room::{self, Room};
use crate::model::{BlindSpot, BlindSpots, Device, Folder, HashMap, HashSet, Listing, Mount, Name, Segment, Uid};
use crate::probe::mounts::BytesAndInodes;
use crate::probe::route::OpenTmpfs;
use crate::probe::sys::{self, FileStatus};

/// Each level holds a descriptor and some stack.
const DEEPEST_FOLDER: usize = 32;

#[derive(Default)]
pub struct Listed {
    pub files: Vec<Segment>,
    pub listing: Listing,
    pub blind_spots: BlindSpots,
    /// Read right after the files, so that the two agree as far as a busy mount allows.
    pub totals: BytesAndInodes,
}

struct Walk<'a> {
    room: &'a Room,
    device: Device,
    max_files_per_user: usize,
    kept_by_user: HashMap<Uid, usize>,
    /// Hard links, and renames during the walk, show a file twice.
    seen: HashSet<u64>,
    listed: Listed,
}

pub fn list(mount: &Mount, max_files_per_user: usize) -> io::Result<Listed> {
    list_within(mount, max_files_per_user, &Room::new(room::most_segments(max_files_per_user), 0))
}

pub(super) fn list_within(mount: &Mount, max_files_per_user: usize, room: &Room) -> io::Result<Listed> {
    let root = OpenTmpfs::reopen(mount)?.root()?;
    let mut walk = Walk {
        room,
        device: mount.device,
        max_files_per_user,
        kept_by_user: HashMap::default(),
        seen: HashSet::default(),
        listed: Listed::default(),
    };
    walk.listed.listing.complete = true;
    walk.folder(&root, &mut Vec::new(), 0)?;
    let after = OpenTmpfs::reopen(mount)?;
    Ok(Listed { totals: (after.bytes, after.inodes), ..walk.listed })
}

impl Walk<'_> {
    /// Returns whether the folder holds only regular files, all of which were kept.
    fn folder(&mut self, folder: &OwnedFd, path: &mut Vec<u8>, depth: usize) -> io::Result<bool> {
        let (prefix, mut plain, mut failure) = (path.len(), true, None);
        sys::each_entry(folder, |name| {
            path.truncate(prefix);
            path.extend(name.to_bytes());
            let status = match FileStatus::of_entry(folder, name) {
                Ok(status) => status,
                Err(error) if sys::is_gone(&error) => return,
                Err(error) => return failure = Some(error),
            };
            let ours = status.device() == self.device && !status.is_mount_point();
            plain &= match status.file_type() {
                FileType::RegularFile if ours => self.file(&status, path, depth),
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
            // Something else may have been put or mounted there since it was looked at.
            if depth == DEEPEST_FOLDER || FileStatus::of_open(&folder)?.id() != status.id() {
                return Err(io::Error::other("not walked"));
            }
            self.folder(&folder, path, depth + 1)
        });
        match (walked, name) {
            (Ok(true), Some(name)) if self.admit(status.facts().uid) => {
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
    fn file(&mut self, status: &FileStatus, path: &[u8], depth: usize) -> bool {
        let (id, facts) = (status.id(), status.facts());
        if self.seen.contains(&id.inode) {
            return false;
        }
        if !self.admit(facts.uid) {
            self.listed.listing.unlisted_bytes += facts.allocated_bytes / u64::from(facts.links.max(1));
            self.listed.listing.complete &= depth > 0;
            self.listed.blind_spots.add(BlindSpot::UnlistedFiles, 1);
            return false;
        }
        self.seen.insert(id.inode);
        self.listed.files.push(Segment { id, name: Name::new(path), facts: Some(facts), ..Segment::default() });
        true
    }

    /// The bound is for each user, so that one user's flood hides nobody else's files.
    fn admit(&mut self, uid: Uid) -> bool {
        let kept = self.kept_by_user.get(&uid).copied().unwrap_or(0);
        let admitted = kept < self.max_files_per_user && self.room.take(kept);
        if admitted {
            self.kept_by_user.insert(uid, kept + 1);
        }
        admitted
    }
}
