//! Reads the kernel through the BPF programs in `bpf/`.
//!
//! Iterators replace the two expensive reads of /proc: every process's limits, and one process's segments.
//! Hooks report limit hits as they happen. If an iterator's result may be incomplete, the caller reads
//! /proc.

mod btf_file;
mod hits;
mod hooks;
mod iterators;
mod kernel_types;
mod object;
mod placeholders;
mod records;
mod sys;

use aya::util::KernelVersion;
pub use hooks::Hooks;
pub use iterators::{DescribedSegment, Iterators};
pub use records::{Hold, Task};
use rustix::thread::CapabilitySet;

use super::namespaces;
use super::proc::ProcessFolder;

/// Why BPF cannot be used. A variant's name is its code in `shmwarden_probe_info`, listed in `docs/probes.md`.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Unavailable {
    #[error("BPF needs root, or CAP_BPF and CAP_PERFMON, outside any user namespace")]
    NoPrivilege,
    #[error("the kernel's types cannot be read from /sys/kernel/btf/vmlinux: {0}")]
    NoBtf(std::io::Error),
    #[error("the BPF probe needs Linux 5.10 or later")]
    OldKernel,
    #[error("/proc belongs to another PID namespace than shmwarden's")]
    ForeignProc,
    #[error("the kernel refused the BPF programs: {0}")]
    Refused(String),
    #[error("BPF and /proc disagree about shmwarden's own process, as in a time namespace")]
    ProcMismatch,
}

impl Unavailable {
    /// Whether the reason is the iterators' own, so that the kernel may still take the hooks.
    pub fn allows_hooks(&self) -> bool {
        matches!(self, Self::OldKernel | Self::Refused(_))
    }

    fn refused(error: &dyn std::error::Error) -> Self {
        let innermost = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Refused(innermost.to_string())
    }
}

/// Loads the iterators. They cost nothing until they are read.
pub fn load() -> Result<Iterators, Unavailable> {
    if !is_privileged() {
        return Err(Unavailable::NoPrivilege);
    }
    if !namespaces::proc_is_own() {
        return Err(Unavailable::ForeignProc);
    }
    // Distributions backport features, so the version is used only to explain a failure.
    let is_old = || KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 10, 0));
    self_test(Iterators::load().map_err(|why| match why {
        Unavailable::Refused(_) if is_old() => Unavailable::OldKernel,
        why => why,
    })?)
}

/// Tests the iterators on this process.
fn self_test(iterators: Iterators) -> Result<Iterators, Unavailable> {
    let refused = |error| Unavailable::refused(&error);
    let own = ProcessFolder::open(std::process::id()).map_err(refused)?;
    let among_all = |_| iterators.tasks().map(|tasks| tasks.into_iter().find(|task| task.pid == own.id.pid));
    let task = iterators.task(own.id.pid).or_else(among_all).map_err(refused)?;
    if task.is_some_and(|task| task.id() == own.id) { Ok(iterators) } else { Err(Unavailable::ProcMismatch) }
}

/// Checked first, so that an unprivileged command does not pay for reading the kernel's BTF.
fn is_privileged() -> bool {
    let has = |wanted| rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted));
    (has(CapabilitySet::BPF | CapabilitySet::PERFMON) || has(CapabilitySet::SYS_ADMIN))
        && !namespaces::is_in_user_namespace()
}
