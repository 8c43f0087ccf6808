//! Attaches the programs of `bpf/hooks.c` to the kernel's functions, and collects their reports.
//!
//! Unlike an iterator, a hook runs for every process of the machine. So only the agent attaches hooks, and
//! only in the initial PID namespace, where every process is visible.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{Array, Map, MapData, RingBuf};

use super::Unavailable;
use super::hits::Hit;
use super::object::Object;
use super::sys::{self, Attachment};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/hooks.o");

/// Each program with the kernel functions that it can attach to, best first. A kernel may have inlined the first.
const HOOKS: [(&str, Attachment, &[&str]); 9] = [
    ("descriptor", Attachment::Exit, &["alloc_fd", "get_unused_fd_flags"]),
    ("open_file", Attachment::Exit, &["alloc_empty_file"]),
    ("mapping", Attachment::Exit, &["do_mmap", "vm_mmap_pgoff"]),
    ("mapping_split", Attachment::Exit, &["mprotect_fixup"]),
    ("tmpfs_write", Attachment::Exit, &["shmem_write_begin"]),
    ("tmpfs_fault", Attachment::Exit, &["shmem_fault"]),
    ("tmpfs_fallocate", Attachment::Exit, &["shmem_fallocate"]),
    ("tmpfs_inode", Attachment::Exit, &["shmem_mknod"]),
    ("oom_kill", Attachment::Entry, &["oom_kill_process"]),
];

/// Dropping this detaches the hooks.
#[derive(Default)]
pub struct Hooks {
    links: [Option<OwnedFd>; HOOKS.len()],
    reports: Option<Reports>,
}

struct Reports {
    ring: RingBuf<MapData>,
    /// For each kind of hit: the current second, the hits in it, and the hits ever dropped.
    quotas: Array<MapData, [u64; 3]>,
}

impl Hooks {
    /// If the kernel refuses a hook, the others still attach.
    pub fn attach() -> Self {
        let attached = if crate::probe::namespaces::is_whole_node() {
            Self::load().map_err(|why| why.to_string())
        } else {
            Err("hooks need the host's PID namespace".into())
        };
        attached
            .inspect_err(|why| tracing::info!("no hooks, so limit hits are only sampled: {why}"))
            .unwrap_or_default()
    }

    fn load() -> Result<Self, Unavailable> {
        let mut object = Object::new(OBJECT)?;
        let links = HOOKS.map(|(name, attachment, functions)| {
            let attach = |function| sys::attach(object.load(name, attachment, function)?.as_fd());
            let link =
                functions[1..].iter().fold(attach(functions[0]), |link, function| link.or_else(|_| attach(function)));
            link.inspect_err(|error| {
                tracing::warn!("the {name} hook is missing, so its hits are only sampled: {error}")
            })
            .ok()
        });
        let refused = |error| Unavailable::refused(&error);
        let ring = Map::RingBuf(object.take_map("hits")).try_into().map_err(refused)?;
        let quotas = Map::Array(object.take_map("quotas")).try_into().map_err(refused)?;
        Ok(Self { links, reports: Some(Reports { ring, quotas }) })
    }

    /// Each hook's name, and whether it is attached.
    pub fn states(&self) -> Vec<(&'static str, bool)> {
        HOOKS.iter().zip(&self.links).map(|(&(name, ..), link)| (name, link.is_some())).collect()
    }

    /// The hits since the last call, oldest first, each with its cgroup.
    pub fn take(&mut self) -> Vec<(Hit, String)> {
        std::iter::from_fn(|| self.reports.as_mut()?.ring.next().map(|report| Hit::read(&report))).flatten().collect()
    }

    /// How many hits were dropped because they exceeded the rate limit or the buffer.
    pub fn dropped(&self) -> u64 {
        self.reports.iter().flat_map(|reports| reports.quotas.iter().flatten()).map(|[_, _, dropped]| dropped).sum()
    }
}
