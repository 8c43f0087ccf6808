//! This process's own /dev/shm, and the files in it that a log names.

use std::io;
use std::path::Path;

use rustix::fs::{Access, CWD, FileType};
use rustix::io::Errno;

use crate::diagnosis::{Log, Measured, ShmFile};
use crate::model::Route;
use crate::probe::route::OpenTmpfs;
use crate::probe::sys::{self, FileStatus};

const FOLDER: &str = "/dev/shm";

/// `None` where it is missing, or is no tmpfs.
pub fn open() -> Option<OpenTmpfs> {
    OpenTmpfs::open(&Route { through: None, path: FOLDER.into() }).ok()?
}

pub fn measure(log: &Log, measured: &mut Measured) {
    let folder = Path::new(FOLDER);
    if let Some(mount) = open() {
        (measured.shm_device, measured.shm_bytes, measured.shm_inodes) =
            (Some(mount.device), mount.bytes, mount.inodes);
    }
    measured.shm_is_missing = !folder.is_dir();
    measured.shm_closed_by = closed_by(folder, Access::WRITE_OK | Access::EXEC_OK);
    // A name comes from the log, so it must not lead out of the mount.
    for name in log.names().into_iter().filter(|name| !name.contains('/') && !name.starts_with("..")) {
        match file_in(folder, name) {
            Ok(file) => measured.files.push(file),
            Err(error) if sys::is_gone(&error) => measured.absent_files.push(name.into()),
            Err(_) => {}
        }
    }
}

fn file_in(folder: &Path, name: &str) -> io::Result<ShmFile> {
    let path = folder.join(name);
    let status = FileStatus::of_entry(CWD, &path)?;
    let is_file = status.file_type() == FileType::RegularFile;
    Ok(ShmFile {
        closed_by: is_file.then(|| closed_by(&path, Access::READ_OK | Access::WRITE_OK)).flatten(),
        ..ShmFile::new(name, status.facts(), sys::now().wall)
    })
}

fn closed_by(path: &Path, wanted: Access) -> Option<String> {
    match rustix::fs::access(path, wanted).err()? {
        Errno::ROFS => Some("a read-only mount".into()),
        Errno::ACCESS => {
            let facts = FileStatus::of_entry(CWD, path.canonicalize().ok()?).ok()?.facts();
            Some(format!("owner {} and mode {:o}", facts.uid, facts.mode))
        }
        _ => None,
    }
}
