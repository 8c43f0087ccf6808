//! Builds a process from the BPF iterator's record, and reads the few missing fields from /proc.

use std::hash::Hash;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::bpf::{Iterators, Task};
use super::proc::{CgroupPaths, ProcessFolder, is_fd_open};
use super::tmpfs::OpenTmpfs;
use crate::model::{HashMap, Process, ShmMount};
use crate::text;

/// While this stays the same, a process has not called `exec`, changed its root or moved to another cgroup, and has
/// the same limits. Another process can change the last two while this one sleeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    execs: u64,
    cgroups: u64,
    root: [u64; 2],
    limits: [u64; 3],
}

impl Task {
    pub fn fingerprint(&self) -> Fingerprint {
        let limits = [self.fd_limit, self.fd_hard_limit, self.address_space_limit];
        Fingerprint { execs: self.execs, cgroups: self.cgroups, root: [self.root[0], self.root[1]], limits }
    }

    pub fn cpu(&self) -> Duration {
        Duration::from_nanos(self.cpu_ns)
    }

    /// Copies every field of the record but the command.
    pub fn update(&self, process: &mut Process) {
        let page = rustix::param::page_size() as u64;
        (process.parent, process.uid, process.own_pid) = (self.parent, self.uid, self.own_pid);
        (process.pid_namespace, process.ipc_namespace) = (Some(self.pid_namespace), Some(self.ipc_namespace));
        (process.virtual_bytes, process.resident_bytes) = (self.virtual_pages * page, self.resident_pages * page);
        process.set_fds(Some(self.open_fds.into()), limit(self.fd_limit), |fd| is_fd_open(self.pid, fd));
        (process.open_fds_hard_limit, process.mappings) = (limit(self.fd_hard_limit), Some(self.mappings.into()));
        process.address_space_limit = limit(self.address_space_limit);
    }
}

fn limit(value: u64) -> Option<u64> {
    (value != u64::MAX).then_some(value)
}

/// Reads details during one refresh. A cgroup or /dev/shm that processes share is read only for the first.
pub struct DetailsReader {
    iterators: Arc<Iterators>,
    cgroups: Mutex<HashMap<u64, CgroupPaths>>,
    shm: Mutex<HashMap<[u64; 3], ShmMount>>,
}

impl DetailsReader {
    pub fn new(iterators: Arc<Iterators>) -> Self {
        Self { iterators, cgroups: Mutex::default(), shm: Mutex::default() }
    }

    pub fn read(&self, task: &Task, folder: &ProcessFolder, process: &mut Process) -> io::Result<()> {
        task.update(process);
        process.command = text::from_bytes(task.command()).into();
        process.command_line = folder.command_line()?.into();
        (process.cgroup, process.freezer_cgroup) =
            self.cached(&self.cgroups, task, |task| task.cgroups, || folder.cgroups())?;
        let shm = self.cached(&self.shm, task, |task| task.root, || OpenTmpfs::shm_of(folder));
        process.shm = shm.unwrap_or(ShmMount::Unknown);
        Ok(())
    }

    fn cached<K: Eq + Hash, V: Clone>(
        &self,
        known: &Mutex<HashMap<K, V>>,
        task: &Task,
        key: impl Fn(&Task) -> K,
        read: impl FnOnce() -> io::Result<V>,
    ) -> io::Result<V> {
        if let Some(value) = known.lock().ok().and_then(|known| known.get(&key(task)).cloned()) {
            return Ok(value);
        }
        let value = read()?;
        // A starting container may have changed its root or cgroup meanwhile. Its value must not be cached
        // under the host's key.
        let unmoved = |now: Task| now.id() == task.id() && now.is_complete() && key(&now) == key(task);
        if self.iterators.task(task.pid).ok().flatten().is_some_and(unmoved)
            && let Ok(mut known) = known.lock()
        {
            known.insert(key(task), value.clone());
        }
        Ok(value)
    }
}
