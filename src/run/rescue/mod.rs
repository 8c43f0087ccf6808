//! `run --rescue`: moves PyTorch's tensors out of a small /dev/shm, and raises the soft limit on open files.
//!
//! | file | its job |
//! | --- | --- |
//! | `plan.rs` | decides what to change, and says so |
//! | `preload.c` | replaces `shm_open` and `shm_unlink` in the job, so that each tensor is a memfd |
//! | `library.rs` | puts that library in a memfd |
//! | `server.rs` | the process that has the library and the names open for as long as the job needs them |
//! | `names.rs` | its table of names, which the `file_system` strategy opens tensors by |
//!
//! A folder could hold the named tensors too. But a disk can fill or be slow, its files outlast SIGKILL, and they count
//! as nobody's shared memory.

mod library;
mod names;
mod plan;
mod server;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use plan::{Facts, Plan, Tensors};
use serde::Serialize;
use server::Server;

use crate::model::Pid;
use crate::probe::host;

/// What `--rescue` did. This is part of the report.
#[derive(Clone, Debug, Serialize)]
pub struct Changes {
    pub moves_tensors: bool,
    /// The new soft limit, if it was raised.
    pub open_fds_limit: Option<u64>,
    /// What changed, or why nothing did.
    pub message: String,
}

pub struct Rescue {
    pub changes: Changes,
    server: Option<Server>,
}

impl Rescue {
    /// Changes this process's limit and environment, which the job inherits. `client` is a program such as `docker`
    /// that runs the job elsewhere. The process must have no other thread.
    pub fn start(program: &OsStr, client: Option<&str>) -> Self {
        let (soft_fds, hard_fds) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
        let host = host::read();
        let mut plan = Plan::new(&Facts {
            program: program.to_string_lossy().rsplit('/').next().unwrap_or_default(),
            is_static: is_static(program) == Some(true),
            client,
            is_nested: server_pid().is_some(),
            shm_is_unusable: host.shm_is_missing || host.shm_denied_by.is_some(),
            usage: host.usage,
            soft_fds,
            hard_fds,
        });
        plan.fd_limit.take_if(|&mut (_, to)| setrlimit(Resource::RLIMIT_NOFILE, to, hard_fds).is_err());
        let server = matches!(plan.tensors, Tensors::Move { .. }).then(preload).transpose().unwrap_or_else(|error| {
            plan.tensors = Tensors::Cannot(error.to_string());
            None
        });
        let changes = Changes {
            moves_tensors: server_pid().is_some(),
            open_fds_limit: plan.fd_limit.map(|(_, to)| to),
            message: plan.describe(),
        };
        Self { changes, server }
    }

    /// Call this after the job has ended. The server stays if the job has left a process.
    pub fn finish(self) {
        self.server.into_iter().for_each(Server::stop_if_job_is_gone);
    }
}

/// The server of the library that this process passes on to its children. An outer `run` may have started it.
pub fn server_pid() -> Option<Pid> {
    let preloads = std::env::var_os("LD_PRELOAD")?;
    let mut paths = preloads.to_str()?.split([':', ' ']);
    paths.find(|path| library::is_at(path))?.split('/').nth(2)?.parse().ok()
}

fn preload() -> io::Result<Server> {
    let server = Server::start()?;
    // The user's libraries come first, as a sanitizer or an allocator requires.
    let mut preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    preloads.push(if preloads.is_empty() { "" } else { ":" });
    preloads.push(&server.library_path);
    // SAFETY: `run` has no other thread.
    unsafe { std::env::set_var("LD_PRELOAD", preloads) };
    Ok(server)
}

/// Whether `program` is a 64-bit ELF file that names no dynamic linker. `None` if it cannot be read.
fn is_static(program: &OsStr) -> Option<bool> {
    let path = match program.as_encoded_bytes().contains(&b'/') {
        true => PathBuf::from(program),
        false => {
            let folders = std::env::var_os("PATH")?;
            std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())?
        }
    };
    let file = File::open(path.is_file().then_some(path)?).ok()?;
    let number = |offset, length| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..length], offset).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let is_elf = number(0, 6)? == u64::from_le_bytes(*b"\x7fELF\x02\x01\0\0");
    let (e_phoff, e_phentsize, e_phnum) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let mut types = (0..e_phnum).map(|index| number(e_phoff.saturating_add(index * e_phentsize), 4));
    Some(is_elf && types.all(|p_type| p_type.is_some_and(|p_type| p_type != u64::from(nix::libc::PT_INTERP))))
}
