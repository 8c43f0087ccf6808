//! This process's own /dev/shm, and the files in it that a log names.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use super::Machine;
use crate::diagnosis::{Log, Measured, ShmFile};
use crate::model::{Usage, WallTime};

impl Machine {
    pub(super) fn measure_shm(&self, log: &Log, measured: &mut Measured) {
        let folder = self.path("dev/shm");
        match statvfs(&folder) {
            Ok(mount) => {
                // A mount without a limit reports a size of 0.
                let usage =
                    |limit: u64, free: u64| (limit > 0).then(|| Usage { used: limit.saturating_sub(free), limit });
                measured.shm_bytes =
                    usage(mount.blocks() * mount.fragment_size(), mount.blocks_free() * mount.fragment_size());
                measured.shm_inodes = usage(mount.files(), mount.files_free());
            }
            Err(error) => measured.shm_is_missing = matches!(error, Errno::ENOENT | Errno::ENOTDIR),
        }
        measured.shm_closed_by = closed_by(&folder, AccessFlags::W_OK | AccessFlags::X_OK);
        // A name comes from the log, so it must not lead out of the mount.
        for name in log.names().into_iter().filter(|name| !name.contains('/') && !name.starts_with("..")) {
            match file_in(&folder, name) {
                Ok(file) => measured.files.push(file),
                Err(error) if error.kind() == ErrorKind::NotFound => measured.absent_files.push(name.into()),
                Err(_) => {}
            }
        }
    }
}

fn file_in(folder: &Path, name: &str) -> std::io::Result<ShmFile> {
    let path = folder.join(name);
    let facts = path.symlink_metadata()?;
    let born = facts.created().or_else(|_| facts.modified())?;
    let since_epoch = born.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Ok(ShmFile {
        name: name.into(),
        size_bytes: facts.size(),
        allocated_bytes: facts.blocks() * 512,
        born: WallTime::new(since_epoch.as_secs() as i64, since_epoch.subsec_nanos()),
        age: born.elapsed().unwrap_or_default(),
        too_young: false,
        closed_by: facts.is_file().then(|| closed_by(&path, AccessFlags::R_OK | AccessFlags::W_OK)).flatten(),
    })
}

fn closed_by(path: &Path, wanted: AccessFlags) -> Option<String> {
    match access(path, wanted).err()? {
        Errno::EROFS => Some("a read-only mount".into()),
        Errno::EACCES => {
            path.metadata().ok().map(|facts| format!("owner {} and mode {:o}", facts.uid(), facts.mode() & 0o7777))
        }
        _ => None,
    }
}
