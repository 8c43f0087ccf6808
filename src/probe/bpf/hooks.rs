//! Attaches the programs of `bpf/hooks.c` to the kernel's functions, and collects their reports.
//!
//! Unlike an iterator, a hook runs for every process of the machine. So only the agent attaches hooks, and
//! only in the initial PID namespace, where every process is visible.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{Array, Map, MapData, RingBuf};
use aya::util::KernelVersion;

use super::Unavailable;
use super::hits::Hit;
use super::object::Object;
use super::sys;
use super::sys::Attachment::{self, Entry, Exit};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/hooks.o");

/// A program, and the kernel function that it is attached to.
type Site = (&'static str, Attachment, &'static str);

/// Runs only when a tmpfs has refused a page. A kernel without transparent huge pages does not have it.
const TMPFS_REFUSAL: Site = ("tmpfs_refusal", Exit, "shmem_unused_huge_shrink");
const OPEN_FILE: Site = ("open_file", Exit, "alloc_empty_file");

/// Each hook with its possible sites, best first. A kernel may have inlined a function, or be unable to trace one with
/// more than six arguments.
const HOOKS: [(&str, &[Site]); 9] = [
    (
        "descriptor",
        &[
            ("descriptor", Exit, "alloc_fd"),
            ("descriptor", Exit, "__alloc_fd"),
            ("descriptor", Exit, "get_unused_fd_flags"),
        ],
    ),
    ("open_file", &[OPEN_FILE]),
    ("mapping", &[("mapping", Exit, "do_mmap"), ("mapping", Exit, "vm_mmap_pgoff")]),
    ("mapping_split", &[("mapping_split", Exit, "mprotect_fixup"), ("mapping_split", Exit, "split_vma")]),
    ("tmpfs_write", &[TMPFS_REFUSAL, ("tmpfs_write", Exit, "shmem_write_begin")]),
    ("tmpfs_fault", &[TMPFS_REFUSAL, ("tmpfs_fault", Exit, "shmem_fault")]),
    ("tmpfs_fallocate", &[("tmpfs_fallocate", Exit, "shmem_fallocate")]),
    ("tmpfs_inode", &[("tmpfs_inode", Exit, "shmem_mknod")]),
    ("oom_kill", &[("oom_kill", Entry, "oom_kill_process")]),
];

/// Dropping this detaches the hooks.
#[derive(Default)]
pub struct Hooks {
    /// The programs that the kernel accepted. Two hooks may share one.
    programs: Vec<Program>,
    /// Before Linux 5.13, a program that was detached cannot be attached again.
    can_attach_again: bool,
    reports: Option<Reports>,
}

struct Program {
    site: Site,
    loaded: OwnedFd,
    /// `None` while the program's limit cannot be reached.
    link: Option<OwnedFd>,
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
        let mut programs = Vec::<Program>::new();
        for (name, sites) in HOOKS {
            let mut attach = |site @ (program, attachment, function): Site| {
                if !programs.iter().any(|program| program.site == site) {
                    let loaded = object.load(program, attachment, function)?;
                    programs.push(Program { site, link: Some(sys::attach(loaded.as_fd())?), loaded });
                }
                Ok(())
            };
            let first = attach(sites[0]);
            if let Err(error) = sites[1..].iter().fold(first, |attached, &site| attached.or_else(|_| attach(site))) {
                warn_missing(name, &error);
            }
        }
        let refused = |error| Unavailable::refused(&error);
        let ring = Map::RingBuf(object.take_map("hits")).try_into().map_err(refused)?;
        let quotas = Map::Array(object.take_map("quotas")).try_into().map_err(refused)?;
        let can_attach_again = KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(5, 13, 0));
        Ok(Self { programs, can_attach_again, reports: Some(Reports { ring, quotas }) })
    }

    /// Keeps the `open_file` hook attached only while `fs.file-max` can be reached, since it runs for each `open`.
    pub fn set_file_max_reachable(&mut self, is_reachable: bool) {
        let Some(at) = self.programs.iter().position(|program| program.site == OPEN_FILE) else { return };
        let program = &mut self.programs[at];
        if program.link.is_some() != is_reachable && self.can_attach_again {
            match is_reachable.then(|| sys::attach(program.loaded.as_fd())).transpose() {
                Ok(link) => program.link = link,
                Err(error) => warn_missing(self.programs.remove(at).site.0, &error),
            }
        }
    }

    /// Each hook's name, and whether it is attached whenever its limit can be reached.
    pub fn states(&self) -> Vec<(&'static str, bool)> {
        let is_accepted = |sites: &[Site]| self.programs.iter().any(|program| sites.contains(&program.site));
        HOOKS.iter().map(|&(name, sites)| (name, is_accepted(sites))).collect()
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

fn warn_missing(hook: &str, error: &std::io::Error) {
    tracing::warn!("the {hook} hook is missing, so its hits are only sampled: {error}");
}
