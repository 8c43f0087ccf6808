//! Incidents on disk: one JSON object a line, only ever appended, so that a crash can damage
//! nothing but the line being written. A full file takes the place of the one before it.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::Deserialize;

use super::record::{Incident, VERSION};

pub const CURRENT: &str = "incidents.jsonl";
const PREVIOUS: &str = "incidents.1.jsonl";
/// About 1,000 records with full histories.
const FULL_BYTES: u64 = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    pub source: io::Error,
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> FileError {
    let path = path.to_owned();
    move |source| FileError { action, path, source }
}

#[derive(Debug, Default)]
pub struct Loaded {
    /// Oldest first.
    pub incidents: VecDeque<Incident>,
    /// Lines that are torn or are no record.
    pub damaged: u64,
    /// Records of a later version, which are left in the file.
    pub newer: u64,
    pub errors: Vec<FileError>,
}

/// The last `keep` incidents. A missing file or folder has none.
pub fn load(folder: &Path, keep: usize) -> Loaded {
    let mut loaded = Loaded::default();
    for path in [PREVIOUS, CURRENT].map(|name| folder.join(name)) {
        match read(&path, keep, &mut loaded) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => loaded.errors.push(failed("read", &path)(error)),
            _ => {}
        }
    }
    loaded
}

fn read(path: &Path, keep: usize, loaded: &mut Loaded) -> io::Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let (mut file, size) = open(path, OpenOptions::new().read(true))?;
    // Nothing larger was written here, but something else may have been put in its place.
    file.seek(SeekFrom::Start(size.saturating_sub(2 * FULL_BYTES)))?;
    for line in BufReader::new(file.take(2 * FULL_BYTES)).split(b'\n') {
        let line = line?;
        // After a power cut, a file system may have left zeros where a line was to be.
        let line = line.rsplit(|&byte| byte == 0).next().unwrap_or_default().trim_ascii();
        match serde_json::from_slice::<Incident>(line) {
            Ok(incident) if incident.version <= VERSION => loaded.incidents.push_back(incident),
            _ if serde_json::from_slice(line).is_ok_and(|Versioned { version }| version > VERSION) => loaded.newer += 1,
            _ => loaded.damaged += u64::from(!line.is_empty()),
        }
        if loaded.incidents.len() > keep {
            loaded.incidents.pop_front();
        }
    }
    Ok(())
}

/// Appends in order, and calls `written` after each whole record, so that a retry repeats none.
pub fn append<'a>(
    folder: &Path,
    incidents: impl IntoIterator<Item = &'a Incident>,
    mut written: impl FnMut(),
) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed("create", folder))?;
    let path = folder.join(CURRENT);
    let append = || {
        let open_current = || open(&path, OpenOptions::new().read(true).append(true).create(true).mode(0o600));
        let (mut file, mut size) = open_current()?;
        let mut last = [b'\n'];
        file.read_at(&mut last, size.saturating_sub(1))?;
        if last != *b"\n" {
            file.write_all(b"\n")?;
            size += 1;
        }
        for incident in incidents {
            if size >= FULL_BYTES {
                file.sync_data()?;
                std::fs::rename(&path, folder.join(PREVIOUS))?;
                (file, size) = open_current()?;
            }
            let mut line = serde_json::to_vec(incident)?;
            line.push(b'\n');
            // What a full disk let through is taken back. If that fails too, it is a torn line.
            file.write_all(&line).inspect_err(|_| drop(file.set_len(size)))?;
            size += line.len() as u64;
            written();
        }
        file.sync_data()?;
        File::open(folder)?.sync_all()
    };
    append().map_err(failed("write", &path))
}

/// With its size. A FIFO in the file's place must not make anybody wait.
fn open(path: &Path, options: &mut OpenOptions) -> io::Result<(File, u64)> {
    let file = options.custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let facts = file.metadata()?;
    if facts.is_file() { Ok((file, facts.len())) } else { Err(io::Error::other("it is not a regular file")) }
}
