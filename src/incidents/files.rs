//! Reads and writes the incident files, which have one JSON object a line.
//!
//! Records are only appended, so a crash can damage only the line being written.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::Deserialize;

use super::record::{Incident, VERSION};
use crate::rotating_log::{RotatingLog, open_for_append};

pub const CURRENT: &str = "incidents.jsonl";
const PREVIOUS: &str = "incidents.1.jsonl";
/// Room for about 1,000 records with full histories, which is as many as the agent serves.
const MAX_FILE_BYTES: u64 = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    pub source: io::Error,
}

fn file_error(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> FileError {
    let path = path.to_owned();
    move |source| FileError { action, path, source }
}

#[derive(Debug, Default)]
pub struct Loaded {
    /// Oldest first.
    pub incidents: VecDeque<Incident>,
    /// Lines that are incomplete or are not a record.
    pub damaged: u64,
    /// Records of a later version. They stay in the file.
    pub newer: u64,
    pub errors: Vec<FileError>,
}

/// Loads the latest `max_incidents`. A missing file or folder is not an error.
pub fn load(folder: &Path, max_incidents: usize) -> Loaded {
    let mut loaded = Loaded::default();
    for path in [PREVIOUS, CURRENT].map(|name| folder.join(name)) {
        match read(&path, max_incidents, &mut loaded) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                loaded.errors.push(file_error("read", &path)(error))
            }
            _ => {}
        }
    }
    loaded
}

fn read(path: &Path, max_incidents: usize, loaded: &mut Loaded) -> io::Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    // O_NONBLOCK, since opening a FIFO would block.
    let mut file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Read only the end of an oversized file. The agent writes none, but another program may have.
    file.seek(SeekFrom::Start(metadata.len().saturating_sub(2 * MAX_FILE_BYTES)))?;
    for line in BufReader::new(file.take(2 * MAX_FILE_BYTES)).split(b'\n') {
        let line = line?;
        // After a power cut, a file system may have left zeros in place of a line.
        let line = line.rsplit(|&byte| byte == 0).next().unwrap_or_default().trim_ascii();
        match serde_json::from_slice::<Incident>(line) {
            Ok(incident) if incident.version <= VERSION => loaded.incidents.push_back(incident),
            _ if serde_json::from_slice(line).is_ok_and(|Versioned { version }| version > VERSION) => loaded.newer += 1,
            _ => loaded.damaged += u64::from(!line.is_empty()),
        }
        if loaded.incidents.len() > max_incidents {
            loaded.incidents.pop_front();
        }
    }
    Ok(())
}

/// Appends in order, and calls `on_written` after each complete record, so that a retry writes no record twice.
pub fn append<'a>(
    folder: &Path,
    incidents: impl IntoIterator<Item = &'a Incident>,
    mut on_written: impl FnMut(),
) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(file_error("create", folder))?;
    let log =
        RotatingLog { current: folder.join(CURRENT), previous: folder.join(PREVIOUS), max_file_bytes: MAX_FILE_BYTES };
    let append = || {
        for incident in incidents {
            log.append(format!("{}\n", serde_json::to_string(incident)?).as_bytes())?;
            on_written();
        }
        open_for_append(&log.current)?.sync_data()?;
        File::open(folder)?.sync_all()
    };
    append().map_err(file_error("write", &log.current))
}
