//! Reads the facts that a diagnosis needs and a snapshot lacks. Nothing here fails: a fact that
//! cannot be read is unknown.

mod kernel;
mod logind;
mod place;
mod quota;
mod shm;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

pub use kernel::missing_features;
pub use quota::ShmQuota;
pub use shm::look_up_files;

use super::proc::ProcessFolder;
use super::{Cgroups, Hierarchy};
use crate::model::{CgroupMemory, HostFacts, Node, ProcessLimits, SharedUsage};

/// The file system that config files are read from: `/`, or a test's folder.
struct RootFs {
    root: PathBuf,
}

/// The node or container as this process sees it now.
pub fn read() -> HostFacts {
    let (root, node, uid) = (RootFs::at("/"), super::node::read(), rustix::process::geteuid());
    let (fds, cgroup, mount) = (getrlimit(Resource::Nofile), tightest_cgroup(&node), shm::open());
    HostFacts {
        place: root.place(|name| std::env::var_os(name).is_some()),
        is_root: uid.is_root(),
        limits: ProcessLimits {
            fds: fds.current,
            fds_hard: fds.maximum,
            mappings: node.max_map_count,
            address_space: getrlimit(Resource::As).current,
        },
        has_one_omp_thread: std::env::var_os("OMP_NUM_THREADS").is_some_and(|threads| threads == "1"),
        usage: SharedUsage {
            shm_quota: ShmQuota::find().and_then(|quota| quota.read()),
            shm_bytes: mount.as_ref().and_then(|mount| mount.bytes),
            shm_inodes: mount.as_ref().and_then(|mount| mount.inodes),
            cgroup_memory: cgroup.as_ref().and_then(|memory| memory.usage(&node)),
            cgroup_shared_bytes: cgroup.map(|memory| memory.shared_bytes),
            node_memory: node.memory_usage(),
            system_fds: node.fds,
        },
        shm_device: mount.map(|mount| mount.device),
        shm_is_missing: shm::is_missing(),
        shm_denied_by: shm::creation_denied_by(),
        remove_ipc: root.remove_ipc().filter(|_| root.remove_ipc_applies_to(uid.as_raw())),
    }
}

/// The file or default that turns on logind's `RemoveIPC`, even if this user is exempt.
pub fn remove_ipc() -> Option<String> {
    RootFs::at("/").remove_ipc()
}

/// Of this process's cgroup and its ancestors, the one with the least memory left under its limit.
fn tightest_cgroup(node: &Node) -> Option<Arc<CgroupMemory>> {
    let mut cgroups = Cgroups::default();
    cgroups.hierarchy = Hierarchy::find(None);
    let path = ProcessFolder::open(std::process::id()).and_then(|own| own.cgroup()).ok()?;
    let path = cgroups.hierarchy.as_ref()?.absolute(&path);
    cgroups.limiting_cgroups(&path).into_iter().min_by_key(|memory| memory.usage(node).map(|usage| usage.free()))
}

impl RootFs {
    fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let path = self.path(path);
        // Reading a FIFO would block.
        path.is_file()
            .then(|| std::fs::read(path).ok())
            .flatten()
            .map(|bytes| String::from_utf8_lossy(&bytes).replace('\u{feff}', ""))
    }
}

#[cfg(test)]
fn fixture(files: &[(&str, &str)]) -> (tempfile::TempDir, RootFs) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let root_fs = RootFs::at(root.path());
    (root, root_fs)
}
