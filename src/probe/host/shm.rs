//! Reads this process's own /dev/shm, and looks up files there.

use std::io;
use std::path::Path;

use rustix::fs::{Access, CWD, FileType};
use rustix::io::Errno;

use crate::model::{FileLookup, MountPath, ShmFile};
use crate::probe::sys::{self, FileStatus};
use crate::probe::tmpfs::OpenTmpfs;

const FOLDER: &str = "/dev/shm";

/// `None` if /dev/shm is missing or is not a tmpfs.
pub fn open() -> Option<OpenTmpfs> {
    OpenTmpfs::open(&MountPath { pid: None, path: FOLDER.into() }).ok()?
}

pub fn is_missing() -> bool {
    !Path::new(FOLDER).is_dir()
}

pub fn creation_denied_by() -> Option<String> {
    denied_by(Path::new(FOLDER), Access::WRITE_OK | Access::EXEC_OK)
}

/// A name whose lookup fails for another reason than absence is left out of the result.
pub fn look_up_files<'a>(names: impl IntoIterator<Item = &'a str>) -> FileLookup {
    let mut files = FileLookup::default();
    // The names come from a log, so they must not lead out of the mount.
    for name in names.into_iter().filter(|name| !name.contains('/') && !name.starts_with("..")) {
        match look_up(name) {
            Ok(file) => files.present.push(file),
            Err(error) if sys::is_gone(&error) => files.absent.push(name.into()),
            Err(_) => {}
        }
    }
    files
}

fn look_up(name: &str) -> io::Result<ShmFile> {
    let path = Path::new(FOLDER).join(name);
    let status = FileStatus::of_entry(CWD, &path)?;
    let is_file = status.file_type() == FileType::RegularFile;
    Ok(ShmFile {
        denied_by: is_file.then(|| denied_by(&path, Access::READ_OK | Access::WRITE_OK)).flatten(),
        ..ShmFile::new(name, status.facts(), sys::now().wall)
    })
}

fn denied_by(path: &Path, wanted: Access) -> Option<String> {
    match rustix::fs::access(path, wanted).err()? {
        Errno::ROFS => Some("a read-only mount".into()),
        Errno::ACCESS => {
            let facts = FileStatus::of_entry(CWD, path.canonicalize().ok()?).ok()?.facts();
            Some(format!("owner {} and mode {:o}", facts.uid, facts.mode))
        }
        _ => None,
    }
}
