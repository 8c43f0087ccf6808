//! Reads the web config and the files that it names, and detects changes to them.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use crate::text;

/// About four times a distribution's whole CA bundle.
const MAX_BYTES: u64 = 1 << 20;

/// Has a folder for each systemd unit with credentials.
const CREDENTIALS_FOLDER: &str = "/run/credentials";

/// The files that one load of the web config read or tried to read, with their contents.
#[derive(Default)]
pub struct SourceFiles(Vec<(PathBuf, Result<Vec<u8>, String>)>);

impl SourceFiles {
    pub fn read(&mut self, path: &Path) -> Result<String, String> {
        let content = read(path);
        let text = content.as_deref().map(text::decode).map_err(String::clone);
        self.0.push((path.to_owned(), content));
        text
    }

    /// The last file that was tried, if it is a credential of a unit whose credentials this process cannot see.
    pub fn hidden_credential(&self) -> Option<&Path> {
        let (path, content) = self.0.last()?;
        let unit = path.strip_prefix(CREDENTIALS_FOLDER).ok()?.iter().next()?;
        let is_visible = Path::new(CREDENTIALS_FOLDER).join(unit).read_dir().is_ok_and(|mut all| all.next().is_some());
        (content.is_err() && !is_visible).then_some(path)
    }

    /// Compares contents, which detects every way of replacing a file, on any file system.
    pub fn have_changed(&self) -> bool {
        self.0.iter().any(|(path, content)| read(path) != *content)
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    read_regular_file(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn read_regular_file(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut content = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_BYTES {
        return Err(io::Error::other("the file is larger than 1 MiB"));
    }
    Ok(content)
}
