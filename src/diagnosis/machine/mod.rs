//! Reads the facts that a diagnosis needs and a snapshot lacks. Nothing here fails: what cannot be
//! read is unknown.

mod cgroup;
mod logind;
mod place;
mod shm;

use std::path::{Path, PathBuf};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

pub use logind::RemoveIpc;

use super::{Limits, Log, Measured};
use crate::model::Usage;

/// The files of a machine: the real one at `/`, or a fixture.
pub struct Machine {
    root: PathBuf,
}

/// The machine as this process sees it now, and the files that `log` names.
pub fn measure(log: &Log) -> Measured {
    let machine = Machine::at("/");
    let uid = nix::unistd::geteuid();
    let limit = |resource| getrlimit(resource).ok();
    let finite = |limit: &u64| *limit != RLIM_INFINITY;
    let mut measured = Measured {
        place: machine.place(|name| std::env::var_os(name).is_some()),
        is_root: uid.is_root(),
        limits: Limits {
            fds: limit(Resource::RLIMIT_NOFILE).map(|(soft, _)| soft),
            fds_hard: limit(Resource::RLIMIT_NOFILE).map(|(_, hard)| hard),
            mappings: machine.read("proc/sys/vm/max_map_count").and_then(|text| text.trim().parse().ok()),
            address_space: limit(Resource::RLIMIT_AS).map(|(soft, _)| soft).filter(finite),
        },
        node_memory: machine.node_memory(),
        system_fds: machine.system_fds(),
        remove_ipc: machine.remove_ipc().filter(|_| machine.logind_cleans_up_after(uid.as_raw())).map(|on| on.source),
        ..Measured::default()
    };
    if let Some(memory) = machine.memory_limit() {
        (measured.memory, measured.memory_shared_bytes) = (Some(memory.usage), Some(memory.shared_bytes));
    }
    machine.measure_shm(log, &mut measured);
    measured
}

/// The CPUs that this process may use: those it may run on, or its quota if that is less.
pub fn cpus() -> Option<u64> {
    let set = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).ok()?;
    let allowed = (0..nix::sched::CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count() as u64;
    Some(Machine::at("/").cpu_quota().map_or(allowed, |quota| allowed.min(quota.ceil() as u64)))
}

impl Machine {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let path = self.path(path);
        // A FIFO in a config folder would never answer.
        path.is_file().then(|| std::fs::read(path).ok()).flatten().map(|bytes| crate::text::decode(&bytes))
    }

    fn node_memory(&self) -> Option<Usage> {
        let table = self.read("proc/meminfo")?;
        let (total, available) = (field(&table, "MemTotal:")? << 10, field(&table, "MemAvailable:")? << 10);
        Some(Usage { used: total.saturating_sub(available), limit: total })
    }

    fn system_fds(&self) -> Option<Usage> {
        let numbers: Vec<u64> = self.read("proc/sys/fs/file-nr")?.split_whitespace().flat_map(str::parse).collect();
        Some(Usage { used: *numbers.first()?, limit: *numbers.get(2)? })
    }
}

/// The number after `key` in a table of one key a line.
fn field(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == key).and(words.next()?.parse().ok())
    })
}

#[cfg(test)]
fn fixture(files: &[(&str, &str)]) -> (tempfile::TempDir, Machine) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let machine = Machine::at(root.path());
    (root, machine)
}
