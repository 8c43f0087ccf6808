//! Makes a process of what the BPF iterator reports, with /proc for the few things that it lacks.

use std::hash::Hash;
use std::io;
use std::sync::{Arc, Mutex};

use super::bpf::{Iterators, Task};
use super::proc::{ProcessFolder, is_fd_open};
use super::route::OpenTmpfs;
use crate::model::{HashMap, Process, ShmMount};
use crate::text;

/// While these stay the same, a process has neither started another program nor been moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Marks {
    execs: u64,
    cgroups: u64,
    root: [u64; 2],
}

impl Task {
    pub fn marks(&self) -> Marks {
        Marks { execs: self.execs, cgroups: self.cgroups, root: [self.root[0], self.root[1]] }
    }

    /// Sets all that the iterator knows, but for the command.
    pub fn update(&self, process: &mut Process) {
        let page = rustix::param::page_size() as u64;
        let limit = |value| (value != u64::MAX).then_some(value);
        (process.parent, process.uid, process.own_pid) = (self.parent, self.uid, self.own_pid);
        (process.pid_namespace, process.ipc_namespace) = (Some(self.pid_namespace), Some(self.ipc_namespace));
        (process.virtual_bytes, process.resident_bytes) = (self.virtual_pages * page, self.resident_pages * page);
        process.set_fds(Some(self.open_fds.into()), limit(self.fd_limit), |fd| is_fd_open(self.pid, fd));
        (process.open_fds_hard_limit, process.mappings) = (limit(self.fd_hard_limit), Some(self.mappings.into()));
        process.address_space_limit = limit(self.address_space_limit);
    }
}

/// One pass of reads. What processes have in common is read for the first of them only.
pub struct Details {
    iterators: Arc<Iterators>,
    cgroups: Mutex<HashMap<u64, Arc<str>>>,
    shm: Mutex<HashMap<[u64; 3], ShmMount>>,
}

impl Details {
    pub fn new(iterators: Arc<Iterators>) -> Self {
        Self { iterators, cgroups: Mutex::default(), shm: Mutex::default() }
    }

    pub fn read(&self, task: &Task, folder: &ProcessFolder, process: &mut Process) -> io::Result<()> {
        task.update(process);
        process.command = text::from_bytes(task.command()).into();
        process.command_line = folder.command_line()?.into();
        process.cgroup = self.shared(&self.cgroups, task, |task| task.cgroups, || Ok(folder.cgroup()?.into()))?;
        let shm = self.shared(&self.shm, task, |task| task.root, || OpenTmpfs::shm_of(folder));
        process.shm = shm.unwrap_or(ShmMount::Unknown);
        Ok(())
    }

    fn shared<K: Eq + Hash, V: Clone>(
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
        // A container that is starting may have moved meanwhile, and must not speak for the host.
        let unmoved = |now: Task| now.id() == task.id() && now.is_complete() && key(&now) == key(task);
        if self.iterators.task(task.pid).ok().flatten().is_some_and(unmoved)
            && let Ok(mut known) = known.lock()
        {
            known.insert(key(task), value.clone());
        }
        Ok(value)
    }
}
