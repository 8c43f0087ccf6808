//! Reads the facts that a diagnosis needs and a snapshot lacks. Nothing here fails: what cannot be
//! read is unknown.

mod kernel;
mod logind;
mod place;
mod shm;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

pub use kernel::{MissingFeature, missing_features};

use super::{Limits, Log, Measured};
use crate::model::{CgroupMemory, Node};
use crate::probe::proc::ProcessFolder;
use crate::probe::{self, Cgroups, Hierarchy};

/// The config files of a machine: the real one at `/`, or a fixture.
struct Machine {
    root: PathBuf,
}

/// The machine as this process sees it now, and the files that `log` names.
pub fn measure(log: &Log) -> Measured {
    let (machine, node, uid) = (Machine::at("/"), probe::node::read(), rustix::process::geteuid());
    let (fds, memory) = (getrlimit(Resource::Nofile), own_memory(&node));
    let mut measured = Measured {
        place: machine.place(|name| std::env::var_os(name).is_some()),
        is_root: uid.is_root(),
        limits: Limits {
            fds: fds.current,
            fds_hard: fds.maximum,
            mappings: node.max_map_count,
            address_space: getrlimit(Resource::As).current,
        },
        memory: memory.as_ref().and_then(|memory| memory.usage(&node)),
        memory_shared_bytes: memory.map(|memory| memory.shared_bytes),
        node_memory: node.memory_usage(),
        system_fds: node.fds,
        remove_ipc: machine.remove_ipc().filter(|_| machine.logind_cleans_up_after(uid.as_raw())),
        ..Measured::default()
    };
    shm::measure(log, &mut measured);
    measured
}

/// Where logind's `RemoveIPC` is turned on, whichever users it spares.
pub fn remove_ipc() -> Option<String> {
    Machine::at("/").remove_ipc()
}

/// Of the limited cgroups above this process, the one with the least headroom.
fn own_memory(node: &Node) -> Option<Arc<CgroupMemory>> {
    let mut cgroups = Cgroups::default();
    cgroups.hierarchy = Hierarchy::find(None);
    let path = ProcessFolder::open(std::process::id()).and_then(|own| own.cgroup()).ok()?;
    let path = cgroups.hierarchy.as_ref()?.absolute(&path);
    cgroups.limited_above(&path).into_iter().min_by_key(|memory| memory.usage(node).map(|usage| usage.free()))
}

impl Machine {
    fn at(root: impl Into<PathBuf>) -> Self {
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
