//! `run --find-holders`: gives the job's Python processes a `sitecustomize` module, and reads what they found.
//!
//! Each process that holds many shared tensors writes `PID.json` into the module's folder.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::Pid;
use crate::text;

const MODULES: &[(&str, &str)] = &[
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("shmwarden_start.py", include_str!("shmwarden_start.py")),
    ("shmwarden_watch.py", include_str!("shmwarden_watch.py")),
    ("shmwarden_walk.py", include_str!("shmwarden_walk.py")),
    ("shmwarden_lines.py", include_str!("shmwarden_lines.py")),
];
/// The job can write to the folder, so nothing there is trusted to be small.
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Holders {
    pub pid: Pid,
    /// The segments of PyTorch that the process held.
    pub tensors: u64,
    /// Those to which no variable leads, such as the tensors that autograd holds.
    pub untraced: u64,
    /// False if the search reached its limit on time or memory.
    pub complete: bool,
    /// Largest first.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Holder {
    /// Such as `model.val_outputs[*]['y']`.
    pub path: String,
    pub tensors: u64,
    pub bytes: u64,
    /// The lines that may add to the variable, likeliest first.
    pub lines: Vec<SourceLine>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SourceLine {
    pub file: String,
    pub line: usize,
    #[serde(default)]
    pub text: Option<String>,
}

pub struct HolderSearch {
    folder: PathBuf,
}

impl HolderSearch {
    pub fn create() -> io::Result<Self> {
        let name = format!("shmwarden-holders-{}-{}", std::process::id(), crate::probe::now().uptime.as_nanos());
        let search = Self { folder: std::path::absolute(std::env::temp_dir().join(name))? };
        std::fs::DirBuilder::new().mode(0o700).create(&search.folder)?;
        MODULES.iter().try_for_each(|(name, source)| std::fs::write(search.folder.join(name), source))?;
        Ok(search)
    }

    /// The job's `PYTHONPATH`, with the folder first.
    pub fn python_path(&self) -> io::Result<OsString> {
        let before = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let folders = [self.folder.clone()].into_iter().chain(before.iter().flat_map(std::env::split_paths));
        std::env::join_paths(folders).map_err(io::Error::other)
    }

    /// The result of the process that traced the most tensors. A forked worker also has its parent's, but fewer.
    pub fn result(&self) -> Option<Holders> {
        let paths = std::fs::read_dir(&self.folder).ok()?.flatten().map(|entry| entry.path());
        let results = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        let read = |path: &Path| serde_json::from_reader::<_, Holders>(open(path)?).ok();
        // A process may be rewriting its file.
        let results = results.filter_map(|path| read(&path).or_else(|| read(&path)));
        let mut best = results.max_by_key(|found| (found.tensors.saturating_sub(found.untraced), found.tensors))?;
        for line in best.holders.iter_mut().flat_map(|holder| &mut holder.lines) {
            let text =
                open(Path::new(&line.file)).and_then(|file| file.split(b'\n').nth(line.line.checked_sub(1)?)?.ok());
            line.text = text.map(|text| text::shortened(&text::from_bytes(text.trim_ascii())).into_owned());
        }
        Some(best)
    }

    /// For a process that never drops the search: a fork, or one that is about to execute the job.
    pub fn remove(&self) {
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}

impl Drop for HolderSearch {
    fn drop(&mut self) {
        self.remove();
    }
}

fn open(path: &Path) -> Option<impl BufRead + use<>> {
    let file = path.is_file().then(|| std::fs::File::open(path).ok())??;
    Some(io::BufReader::new(file.take(MAX_FILE_BYTES)))
}
