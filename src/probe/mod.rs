//! Reads the kernel into a [`Snapshot`](crate::model::Snapshot), and changes nothing. Start at [`Scanner`].
//!
//! A process, file or mount may vanish during a read, and that is not an error. Data that could not be read
//! is counted as a blind spot, never as zero.

mod bpf;
mod changes;
mod connections;
pub mod host;
mod inventory;
mod limit_hits;
mod lock_pacing;
mod mapping_counter;
mod mapping_counts;
pub mod mount_table;
mod mounts;
mod namespaces;
pub mod node;
mod node_reader;
mod pacing;
pub mod proc;
mod process_reader;
mod processes;
mod scanner;
pub mod sock_diag;
pub mod sys;
mod task_details;
pub mod timeout_runner;
pub mod tmpfs;
mod tracked_process;
mod users;
mod view;
mod workloads;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use inventory::listing::list as list_mount;
pub use inventory::sysv::in_ipc_namespace;
pub use mounts::runtime_origin;
pub use namespaces::{own_pid_namespace, own_time_namespace, proc_is_own};
pub use pacing::{COLLECTOR_BUDGET_SHARE, Pace};
pub use scanner::Scanner;
pub use sys::now;
pub use workloads::cgroups::{Cgroups, Hierarchy};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ProbeChoice {
    /// BPF if the kernel and privileges allow it, otherwise /proc
    #[default]
    Auto,
    /// Only /proc
    Procfs,
    /// BPF, or fail
    Bpf,
}

/// Tests the name of an entry at a mount's root.
pub type NameTest = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

pub struct Options {
    /// More tmpfs paths to watch.
    pub extra_mounts: Vec<PathBuf>,
    pub docker_roots: Vec<PathBuf>,
    /// Prefixes of library file names, for [`Holder::libraries`](crate::model::Holder::libraries). At most 32.
    pub libraries: Vec<String>,
    /// Programs that listen on a Unix socket. The probe finds which processes are connected to them.
    pub servers: Vec<String>,
    /// Programs that serve mounts to processes that are not visible, as in a virtual machine. The probe
    /// reads their mount tables.
    pub file_servers: Vec<String>,
    /// Whether the collector may have to act on an entry. Such entries have their own quota in a listing.
    pub is_producer_name: NameTest,
    pub max_files_per_user: usize,
    /// The minimum time between two inventories of [`Scanner::next_inventory`].
    pub inventory_interval: Duration,
    /// The share of one core that inventories may use on average.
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

/// How much a read relies on cached data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Data that seldom changes is read again only when it is due.
    Routine,
    /// Everything that can have changed is read again.
    Thorough,
}

/// Locks a mutex and ignores poisoning. A panic ends the agent, so no thread goes on with poisoned data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
