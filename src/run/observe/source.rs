//! Collects the job's command lines and the scripts that they name. They show the job's framework and settings, which a
//! worker's traceback does not.

use std::cell::OnceCell;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::diagnosis::{self, Log};
use crate::model::{HashSet, Pid};

// These bound the memory and the time for a job that runs many commands.
const MAX_COMMAND_LINES: usize = 256;
const MAX_SCRIPT_BYTES: u64 = 64 << 10;
const MAX_TEXT_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct JobSource {
    command_lines: HashSet<String>,
    scripts: HashSet<String>,
    text: Vec<u8>,
    /// The result of scanning `text`, until that grows.
    log: OnceCell<Log>,
}

impl JobSource {
    /// A script's path is relative to the working directory of `pid`.
    pub fn add(&mut self, command_line: &str, pid: Pid) {
        if self.command_lines.len() >= MAX_COMMAND_LINES || self.command_lines.contains(command_line) {
            return;
        }
        self.log.take();
        self.command_lines.insert(command_line.into());
        self.text.extend(command_line.bytes().chain(*b"\n"));
        for script in command_line.split(' ').filter(|word| word.ends_with(".py") || word.ends_with(".sh")) {
            if self.text.len() < MAX_TEXT_BYTES && self.scripts.insert(script.into()) {
                self.add_script(&Path::new(&format!("/proc/{pid}/cwd")).join(script));
            }
        }
    }

    fn add_script(&mut self, path: &Path) {
        // Opening or reading a pipe would take the job's input.
        if path.is_file()
            && let Ok(file) = std::fs::File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
        {
            let _ = file.take(MAX_SCRIPT_BYTES).read_to_end(&mut self.text);
            self.text.push(b'\n');
        }
    }

    pub fn names_shm_entry(&self, entry: &[u8]) -> bool {
        memchr::memmem::find(&self.text, &[b"/dev/shm/", entry].concat()).is_some()
    }

    pub fn as_log(&self) -> Log {
        self.log.get_or_init(|| diagnosis::read_log(&self.text[..]).0).clone()
    }
}
