//! Reads the kernel into a [`Snapshot`](crate::model::Snapshot), and changes nothing.
//!
//! Whatever is read may vanish meanwhile, which is an ordinary result. Whatever could not be read
//! is counted as a blind spot, never as zero.

mod bpf;
mod connections;
pub mod guard;
pub mod host;
mod inventory;
mod limit_hits;
mod lock_pacing;
mod mapping_counts;
mod mount_table;
mod mounts;
pub mod node;
mod node_reader;
mod pacing;
pub mod proc;
mod process_reading;
mod processes;
pub mod route;
mod scanner;
pub mod sock_diag;
pub mod sys;
mod tasks;
mod users;
mod view;
mod workloads;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use inventory::listing::list as list_mount;
pub use inventory::sysv::in_ipc_namespace;
pub use pacing::COLLECTORS_PART;
pub use scanner::Scanner;
pub use sys::now;
pub use view::{own_pid_namespace, own_time_namespace};
pub use workloads::cgroups::{Cgroups, Hierarchy};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ProbeChoice {
    /// BPF where the kernel and privileges allow, otherwise /proc
    #[default]
    Auto,
    /// Only /proc
    Procfs,
    /// BPF, or fail
    Bpf,
}

/// Says whether an entry at a mount's root has a name of some kind.
pub type NameTest = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

pub struct Options {
    /// Further tmpfs paths to watch.
    pub extra_mounts: Vec<PathBuf>,
    pub docker_roots: Vec<PathBuf>,
    /// Starts of library file names; each holder says which of them it maps. At most 32.
    pub libraries: Vec<String>,
    /// Programs that listen on a Unix socket; processes say which of them they are connected to.
    pub servers: Vec<String>,
    /// Programs that pass mounts on to processes that shmwarden cannot see. They say which they have.
    pub file_servers: Vec<String>,
    /// Whether the collector may have to act on an entry. Those have a quota of their own in a listing.
    pub is_producer_name: NameTest,
    pub max_files_per_user: usize,
    /// The least time between two inventories of [`Scanner::next_inventory`].
    pub inventory_interval: Duration,
    /// The part of one core that they may use on average.
    pub cpu_share: f64,
}

/// Nothing useful could be read.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot list /proc, which must be a mounted proc file system: {0}")]
    Proc(std::io::Error),
    #[error("cannot use --probe bpf: {0}. Without that flag, /proc is read instead")]
    Bpf(#[from] bpf::Unavailable),
}

/// How far a read trusts what it already knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// What seldom changes is read again only now and then.
    Routine,
    /// Everything that can have changed is read again.
    Thorough,
}

/// A panic ends the agent, so no thread has to cope with a poisoned lock's data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
