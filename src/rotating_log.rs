//! Appends lines to a file, and renames a full file over the previous one. The audit log and the incidents use it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

pub struct RotatingLog {
    pub current: PathBuf,
    pub previous: PathBuf,
    pub max_file_bytes: u64,
}

impl RotatingLog {
    /// Appends complete lines in one write. Returns the file, for a caller that must wait until they are on disk.
    pub fn append(&self, lines: &[u8]) -> io::Result<File> {
        let mut file = open_for_append(&self.current)?;
        let mut size = file.metadata()?.len();
        if size > 0 && size + lines.len() as u64 >= self.max_file_bytes {
            file.sync_data()?;
            fs::rename(&self.current, &self.previous)?;
            (file, size) = (open_for_append(&self.current)?, 0);
        }
        // If a crash cut the last line short, end that line, so that the new one is not joined to it.
        let mut last_byte = [b'\n'];
        file.read_at(&mut last_byte, size.saturating_sub(1))?;
        let newline: &[u8] = if last_byte == *b"\n" { b"" } else { b"\n" };
        // Undo a partial write on a full disk. If that fails too, the next append ends the line.
        file.write_all(&[newline, lines].concat()).inspect_err(|_| drop(file.set_len(size)))?;
        Ok(file)
    }
}

/// Opens or creates a regular file that only its owner may read.
///
/// `gc` run by root writes in a folder that the agent's user owns. That user must not be able to redirect the write
/// with a link, and must still be able to write to the file afterwards.
pub fn open_for_append(path: &Path) -> io::Result<File> {
    let flags = O_NOFOLLOW | O_NONBLOCK;
    let file = File::options().read(true).append(true).create(true).mode(0o600).custom_flags(flags).open(path)?;
    let (metadata, folder) = (file.metadata()?, fs::metadata(path.with_file_name("."))?);
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if folder.uid() != rustix::process::geteuid().as_raw() {
        if metadata.nlink() > 1 {
            return Err(io::Error::other("it has a second hard link"));
        }
        if metadata.uid() == 0 {
            let _ = std::os::unix::fs::fchown(&file, Some(folder.uid()), Some(folder.gid()));
        }
    }
    Ok(file)
}
