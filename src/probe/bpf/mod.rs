//! Reads the kernel through the BPF programs in `bpf/`.
//!
//! Iterators stand in for the two costly reads of /proc: every process's limits, and what one
//! process holds. Hooks report limit hits as they happen. Whatever an iterator cannot vouch for,
//! the caller reads through /proc.

mod hits;
mod hooks;
mod iterators;
mod kernel_types;
mod object;
mod records;
mod sys;

use aya::util::KernelVersion;
pub use hooks::Hooks;
pub use iterators::{Described, Iterators};
pub use records::{Hold, Task};
use rustix::thread::CapabilitySet;

use super::proc::ProcessFolder;
use super::view;
use crate::model::Pid;

/// Why BPF cannot be used. Each reads as a sentence's end, and is a metric's label.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("BPF takes root, or CAP_BPF and CAP_PERFMON, outside any user namespace")]
    NoPrivilege,
    #[error("the kernel's types cannot be read from /sys/kernel/btf/vmlinux: {0}")]
    NoBtf(std::io::Error),
    #[error("the BPF probe takes Linux 6.1 or later")]
    OldKernel,
    #[error("/proc belongs to another PID namespace than BPF would show")]
    ForeignProc,
    #[error("the kernel refused the BPF programs: {0}")]
    Refused(String),
    #[error("BPF and /proc disagree about shmwarden's own process, as in a time namespace")]
    Disagrees,
}

impl Unavailable {
    fn refused(error: &dyn std::error::Error) -> Self {
        let innermost = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Refused(innermost.to_string())
    }
}

/// Loads the iterators, which cost nobody anything until they are read.
pub fn load() -> Result<Iterators, Unavailable> {
    if !is_privileged() {
        return Err(Unavailable::NoPrivilege);
    }
    if !view::proc_is_own() {
        return Err(Unavailable::ForeignProc);
    }
    // Distributions add features to old versions, so the version only explains a failure.
    let is_old = || KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(6, 1, 0));
    Iterators::load().and_then(checked).map_err(|why| if is_old() { Unavailable::OldKernel } else { why })
}

/// Tries them on a process that cannot exist, and on this one.
fn checked(iterators: Iterators) -> Result<Iterators, Unavailable> {
    let refused = |error| Unavailable::refused(&error);
    if iterators.task(i32::MAX as Pid).map_err(refused)?.is_some() {
        return Err(Unavailable::OldKernel);
    }
    let own = ProcessFolder::open(std::process::id()).map_err(refused)?;
    let task = iterators.task(own.id.pid).map_err(refused)?;
    if task.is_some_and(|task| task.id() == own.id) { Ok(iterators) } else { Err(Unavailable::Disagrees) }
}

/// Asked first, to spare everyone else the cost of reading the kernel's types.
fn is_privileged() -> bool {
    let has = |wanted| rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted));
    (has(CapabilitySet::BPF | CapabilitySet::PERFMON) || has(CapabilitySet::SYS_ADMIN)) && !view::is_in_user_namespace()
}
