//! Reads the removals back from the audit log. It takes no lock, so it never delays a collector.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::audit::{FILE_NAME, ROTATED_FILE_NAME};
use crate::model::{Relief, Removal, Uid};

/// A real record has about 1 KiB. A longer line is read in pieces, none of which is valid.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// One call reads about this much, which bounds its time and memory.
const CHUNK_BYTES: usize = 256 << 10;

/// The records of a part of the log.
#[derive(Default)]
pub struct Chunk {
    pub removals: Vec<Removal>,
    /// The mounts that the `grow` command enlarged.
    pub grown: Vec<Relief>,
}

/// Reads the rotated file and then the current file. Each item has the removals of one chunk, and may be empty.
pub struct AuditReader {
    files: VecDeque<BufReader<File>>,
    owner: Option<Uid>,
}

impl AuditReader {
    /// Reads only the removals of `owner`'s objects, if that is given. A missing log counts as empty.
    pub fn open(folder: &Path, owner: Option<Uid>) -> io::Result<Self> {
        // In this order, a rotation in between gives the same file twice and loses nothing.
        let (current, rotated) = (open(&folder.join(FILE_NAME))?, open(&folder.join(ROTATED_FILE_NAME))?);
        let rotated = rotated.filter(|rotated| current.as_ref().is_none_or(|current| inode(current) != inode(rotated)));
        Ok(Self { files: rotated.into_iter().chain(current).collect(), owner })
    }
}

impl Iterator for AuditReader {
    type Item = io::Result<Vec<Removal>>;

    fn next(&mut self) -> Option<Self::Item> {
        let chunk = read_chunk(self.files.front_mut()?, self.owner).map(|chunk| chunk.map(|chunk| chunk.removals));
        if !matches!(chunk, Ok(Some(_))) {
            self.files.pop_front();
        }
        Some(chunk.map(Option::unwrap_or_default))
    }
}

/// Reads the records that are appended to the log, across rotations.
pub struct AuditFollower {
    path: PathBuf,
    file: Option<BufReader<File>>,
}

impl AuditFollower {
    /// Skips the records that the log already has.
    pub fn at_end(folder: &Path) -> Self {
        let path = folder.join(FILE_NAME);
        let file = open(&path).ok().flatten().and_then(|mut file| file.seek(SeekFrom::End(0)).ok().map(|_| file));
        Self { path, file }
    }

    /// The next chunk of new records. `None` if there is nothing new, or if the log cannot be read now.
    pub fn next_chunk(&mut self) -> Option<Chunk> {
        // Look for a new file first. The old one is then complete when its end is read.
        let newer = open(&self.path)
            .ok()
            .flatten()
            .filter(|newer| self.file.as_ref().is_none_or(|old| inode(old) != inode(newer)));
        let chunk = self.file.as_mut().and_then(|file| read_chunk(file, None).ok().flatten());
        if chunk.is_none() && newer.is_some() {
            self.file = newer;
            return Some(Chunk::default());
        }
        chunk
    }
}

/// The agent's user owns the folder, and must not be able to make root read another file or wait on a FIFO.
fn open(path: &Path) -> io::Result<Option<BufReader<File>>> {
    match File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path) {
        Ok(file) if file.metadata()?.is_file() => Ok(Some(BufReader::new(file))),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn inode(file: &BufReader<File>) -> Option<u64> {
    file.get_ref().metadata().ok().map(|metadata| metadata.ino())
}

/// `None` at the end of the file. An unfinished last line is left unread, since its writer may still complete it.
fn read_chunk(file: &mut BufReader<File>, owner: Option<Uid>) -> io::Result<Option<Chunk>> {
    let (mut chunk, mut line, mut bytes_read) = (Chunk::default(), Vec::new(), 0);
    let owner_text = owner.map(|uid| uid.to_string()).unwrap_or_default();
    while bytes_read < CHUNK_BYTES {
        line.clear();
        let length = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") && (length as u64) < MAX_LINE_BYTES {
            file.seek_relative(-(length as i64))?;
            break;
        }
        bytes_read += length;
        // Searching for text is far cheaper than parsing, and rules out most lines.
        let has = |text: &str| memchr::memmem::find(&line, text.as_bytes()).is_some();
        if has("\"removed\"") && has(&owner_text) {
            let removal = parse::<Removal>(&line, "removed");
            chunk.removals.extend(removal.filter(|removal| owner.is_none_or(|uid| uid == removal.uid)));
        }
        if has("\"relief_raised\"") {
            let record = parse::<ByWriter>(&line, "relief_raised");
            chunk.grown.extend(record.filter(|record| record.by == Relief::BY_COMMAND).map(|record| record.relief));
        }
    }
    Ok((bytes_read > 0).then_some(chunk))
}

#[derive(serde::Deserialize)]
struct ByWriter {
    by: String,
    #[serde(flatten)]
    relief: Relief,
}

fn parse<T: serde::de::DeserializeOwned>(line: &[u8], event: &str) -> Option<T> {
    #[derive(serde::Deserialize)]
    struct Record<T> {
        event: String,
        #[serde(flatten)]
        fields: T,
    }
    let record: Record<T> = serde_json::from_slice(line).ok()?;
    (record.event == event).then_some(record.fields)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_follower_reads_each_new_record_once_across_a_rotation_and_a_partial_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE_NAME);
        let record = |name: &str| {
            let mut record = serde_json::to_value(Removal { name: name.into(), ..Removal::default() }).unwrap();
            record["event"] = "removed".into();
            format!("{record}\n")
        };
        let append =
            |text: &str| write!(File::options().append(true).create(true).open(&path).unwrap(), "{text}").unwrap();
        append(&record("old"));
        let mut follower = AuditFollower::at_end(folder.path());
        let mut new_names = || {
            Vec::from_iter(
                std::iter::from_fn(|| follower.next_chunk())
                    .flat_map(|chunk| chunk.removals)
                    .map(|removal| removal.name),
            )
        };
        append(&record("a")[..50]);
        assert_eq!(new_names(), [""; 0]);
        append(&record("a")[50..]);
        std::fs::rename(&path, folder.path().join(ROTATED_FILE_NAME)).unwrap();
        append(&format!("{}\n{}", "x".repeat(200_000), record("b")));
        assert_eq!(new_names(), ["a", "b"]);
        assert_eq!(new_names(), [""; 0]);
    }
}
