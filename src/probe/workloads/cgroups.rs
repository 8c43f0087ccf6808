//! Reads the memory of cgroups, on v1, v2 and hybrid hosts.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use procfs::process::MountInfo;
use rustix::fs::CWD;

use crate::model::{CgroupMemory, HashMap, Pid};
use crate::probe::mount_table;
use crate::probe::sys::{self, FileStatus, leading_number, number_after};
use crate::probe::tmpfs::root_path;

/// Only a cgroup with a limit can be about to run out, so the others are read less often.
const UNLIMITED_READ_INTERVAL: Duration = Duration::from_secs(5);
/// Cgroup v1 writes "no limit" as the largest multiple of a page.
const V1_UNLIMITED: u64 = 1 << 62;

/// The hierarchy that has the memory controller.
#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    folder: PathBuf,
    v1: bool,
    local_events: bool,
    /// Huge pages count toward `memory.max`. `memory.stat` may list them even if they do not.
    charges_hugetlb: bool,
    /// The cgroup that is mounted at `folder`, as this process's /proc names it.
    mount_root: String,
    /// The path of this cgroup namespace's root beneath `folder`. Empty if `folder` is that root.
    namespace_root: String,
}

impl Hierarchy {
    pub fn find(host: Option<Pid>) -> Option<Self> {
        let read =
            |process| Self::in_table(&mount_table::read(process, &["cgroup", "cgroup2"]), root_path(process).as_ref());
        let own = read(None);
        let Some(mut hierarchy) = read(host) else { return own };
        let depth = hierarchy.mount_root.matches("/..").count();
        if depth > 0 {
            // The host's mount is above this cgroup namespace. Only the inode shows where the namespace's root is.
            let own_root = FileStatus::of_entry(CWD, &own.as_ref()?.folder).ok()?.id();
            let is_own_root =
                |folder: &Path| FileStatus::of_entry(CWD, folder).is_ok_and(|status| status.id() == own_root);
            let Some(place) = search(&hierarchy.folder, depth, &is_own_root) else { return own };
            (hierarchy.namespace_root, hierarchy.mount_root) = (place, "/".into());
        }
        Some(hierarchy)
    }

    fn in_table(table: &[MountInfo], root: &Path) -> Option<Self> {
        let v1 = table.iter().rfind(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"));
        let unified = || table.iter().filter(|mount| mount.fs_type == "cgroup2");
        let mount = v1
            .or_else(|| unified().rfind(|mount| mount.mount_point.starts_with("/sys")))
            .or_else(|| unified().next())?;
        let folder = root.join(mount.mount_point.strip_prefix("/").ok()?);
        let local_events = v1.is_some() || mount.super_options.contains_key("memory_localevents");
        Some(Self {
            folder,
            v1: v1.is_some(),
            local_events,
            charges_hugetlb: mount.super_options.contains_key("memory_hugetlb_accounting"),
            mount_root: mount.root.clone(),
            namespace_root: String::new(),
        })
    }

    /// Converts a cgroup path from /proc to the host's path, as far as that is known.
    pub fn absolute(&self, path: &str) -> String {
        let (mut base, mut rest) = (self.namespace_root.as_str(), path);
        while let (Some((parent, _)), Some(below)) = (base.rsplit_once('/'), rest.strip_prefix("/..")) {
            if !below.is_empty() && !below.starts_with('/') {
                break;
            }
            (base, rest) = (parent, below);
        }
        format!("/{}", format!("{base}{rest}").trim_matches('/'))
    }

    fn read(&self, path: &Arc<str>) -> Option<CgroupMemory> {
        let beneath =
            Path::new(&**path).strip_prefix(&self.mount_root).ok().filter(|beneath| !beneath.starts_with(".."))?;
        let folder = sys::open_folder(CWD, self.folder.join(beneath).join(".")).ok()?;
        let limit = |file: &str| {
            sys::read_once(&folder, file, &mut [0; 32]).ok().and_then(leading_number).filter(|&n| n < V1_UNLIMITED)
        };
        let oom_kills = |file: &str| number_after(sys::read_once(&folder, file, &mut [0; 256]).ok()?, "oom_kill ");
        let mut buffer = [0; 8192];
        let stat = sys::read_once(&folder, "memory.stat", &mut buffer).ok()?;
        let sum = |keys: &[&str]| keys.iter().filter_map(|key| number_after(stat, key)).sum::<u64>();
        // tmpfs pages count as `file`, but are on the anonymous LRU lists, since only swap can free them.
        let mut memory = if self.v1 {
            let limit_bytes = limit("memory.limit_in_bytes");
            let swap_limit_bytes =
                limit("memory.memsw.limit_in_bytes").zip(limit_bytes).map(|(both, memory)| both.saturating_sub(memory));
            // On v1 one limit covers memory plus swap, so swap above `swap_limit_bytes` counts as memory.
            let swap = sum(&["total_swap "]);
            let excess = swap_limit_bytes.map_or(0, |allowed| swap.saturating_sub(allowed));
            CgroupMemory {
                path: path.clone(),
                limit_bytes,
                unreclaimable_bytes: sum(&["total_active_anon ", "total_inactive_anon ", "total_unevictable "])
                    + excess,
                shared_bytes: sum(&["total_shmem "]),
                locked_bytes: sum(&["total_unevictable "]),
                swap_used_bytes: swap - excess,
                swap_limit_bytes,
                oom_kills: oom_kills("memory.oom_control"),
                oom_kills_are_local: self.local_events,
            }
        } else {
            // Only `kernel` (Linux 5.18) has the pages that drivers charge, such as NVIDIA's managed memory.
            let kernel = match number_after(stat, "kernel ") {
                Some(all) => all.saturating_sub(sum(&["slab_reclaimable "])),
                None => sum(&["slab_unreclaimable ", "kernel_stack ", "pagetables ", "percpu "]),
            };
            let hugetlb = if self.charges_hugetlb { sum(&["hugetlb "]) } else { 0 };
            let locked_bytes = sum(&["unevictable ", "sock "]) + kernel + hugetlb;
            CgroupMemory {
                path: path.clone(),
                limit_bytes: limit("memory.max"),
                unreclaimable_bytes: sum(&["active_anon ", "inactive_anon "]) + locked_bytes,
                shared_bytes: sum(&["shmem "]),
                locked_bytes,
                swap_used_bytes: limit("memory.swap.current").unwrap_or(0),
                swap_limit_bytes: limit("memory.swap.max"),
                oom_kills: oom_kills("memory.events"),
                oom_kills_are_local: self.local_events,
            }
        };
        // With a swappiness of 0, a cgroup at its limit has an OOM kill however much swap is free.
        let swappiness = if self.v1 { "memory.swappiness" } else { "/proc/sys/vm/swappiness" };
        if memory.limit_bytes.is_some() && limit(swappiness) == Some(0) {
            memory.swap_limit_bytes = Some(memory.swap_used_bytes);
        }
        Some(memory)
    }
}

/// The path of the folder, exactly `depth` levels down, that `wanted` accepts.
fn search(folder: &Path, depth: usize, wanted: &impl Fn(&Path) -> bool) -> Option<String> {
    if depth == 0 {
        return wanted(folder).then(String::new);
    }
    let mut children =
        std::fs::read_dir(folder).ok()?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.find_map(|child| {
        Some(format!("/{}{}", child.file_name().to_str()?, search(&child.path(), depth - 1, wanted)?))
    })
}

/// A cache that reads each cgroup at most once in a pass.
#[derive(Default)]
pub struct Cgroups {
    pub hierarchy: Option<Hierarchy>,
    cached: HashMap<Arc<str>, Cached>,
    /// The uptime at which the current pass began, which identifies the pass.
    pass: Duration,
    read_all: bool,
}

struct Cached {
    memory: Option<Arc<CgroupMemory>>,
    read_in: Duration,
    used_in: Duration,
}

impl Cgroups {
    pub fn begin_pass(&mut self, now: Duration, read_all: bool) {
        self.cached.retain(|_, cached| cached.used_in == self.pass);
        (self.pass, self.read_all) = (now, read_all);
    }

    pub fn memory(&mut self, path: &str) -> Option<Arc<CgroupMemory>> {
        if let Some(cached) = self.cached.get_mut(path) {
            cached.used_in = self.pass;
            let urgent = self.read_all || cached.memory.as_ref().is_some_and(|memory| memory.limit_bytes.is_some());
            if cached.read_in == self.pass || (!urgent && self.pass < cached.read_in + UNLIMITED_READ_INTERVAL) {
                return cached.memory.clone();
            }
        }
        let path: Arc<str> = path.into();
        let memory = self.hierarchy.as_ref()?.read(&path).map(Arc::new);
        self.cached.insert(path, Cached { memory: memory.clone(), read_in: self.pass, used_in: self.pass });
        memory
    }

    /// The cgroups from `path` up to the root that have a limit. An ancestor's swap limit also applies, so
    /// each result has the tightest swap limit above it.
    pub fn limiting_cgroups(&mut self, path: &str) -> Vec<Arc<CgroupMemory>> {
        let chain: Vec<_> =
            Path::new(path).ancestors().filter_map(|ancestor| self.memory(ancestor.to_str()?)).collect();
        let mut swap_left = None;
        let mut limited = Vec::new();
        for mut memory in chain.into_iter().rev() {
            let own = memory.swap_limit_bytes.map(|limit| limit.saturating_sub(memory.swap_used_bytes));
            swap_left = own.into_iter().chain(swap_left).min();
            if memory.limit_bytes.is_some() {
                if swap_left != own {
                    Arc::make_mut(&mut memory).swap_limit_bytes = swap_left.map(|left| left + memory.swap_used_bytes);
                }
                limited.push(memory);
            }
        }
        limited
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Node, Usage};

    /// A fixture: the files of real cgroups, cut down to the lines that matter.
    fn cgroups(table: &str, files: &[(&str, &str)]) -> (tempfile::TempDir, Cgroups) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join("sys/fs/cgroup").join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let hierarchy = Hierarchy::in_table(&mount_table::parse(table.as_bytes(), &["cgroup", "cgroup2"]), root.path());
        (root, Cgroups { hierarchy, ..Cgroups::default() })
    }

    #[test]
    fn on_v2_page_cache_is_reclaimable_and_limits_come_from_ancestors() {
        let stat = "anon 100\nfile 900\nshmem 200\npagetables 5\nsec_pagetables 7\ninactive_anon 250\nactive_anon 50\ninactive_file 700\n";
        let (_root, mut cgroups) = cgroups(
            "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
            &[
                ("a/memory.stat", stat),
                ("a/memory.swap.max", "0\n"),
                ("a/b/memory.stat", stat),
                ("a/b/memory.max", "1000\n"),
                ("a/b/memory.events", "oom 3\noom_kill 2\n"),
                ("a/b/c/memory.stat", stat),
                ("a/b/c/memory.max", "max\n"),
            ],
        );
        let expected = CgroupMemory {
            path: "/a/b".into(),
            limit_bytes: Some(1000),
            unreclaimable_bytes: 305,
            shared_bytes: 200,
            locked_bytes: 5,
            swap_used_bytes: 0,
            swap_limit_bytes: Some(0),
            oom_kills: Some(2),
            oom_kills_are_local: false,
        };
        assert_eq!(cgroups.limiting_cgroups("/a/b/c"), [Arc::new(expected)]);
        assert_eq!(cgroups.memory("/../cgroup/a"), None);
    }

    #[test]
    fn on_v2_a_drivers_pages_and_charged_huge_pages_are_unreclaimable() {
        let stat = "kernel 500\nkernel_stack 10\npagetables 5\nsock 3\nactive_anon 50\nslab_reclaimable 100\n\
                    slab_unreclaimable 20\nhugetlb 2000\n";
        for (options, locked) in [("rw", 403), ("rw,memory_hugetlb_accounting", 2403)] {
            let table = format!("30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 {options}");
            let (_root, mut cgroups) = cgroups(&table, &[("a/memory.stat", stat)]);
            let memory = cgroups.memory("/a").unwrap();
            assert_eq!((memory.locked_bytes, memory.unreclaimable_bytes), (locked, locked + 50), "{options}");
        }
    }

    #[test]
    fn on_a_hybrid_host_a_container_finds_its_own_v1_cgroup() {
        let (_root, mut cgroups) = cgroups(
            "30 20 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
             31 20 0:27 /docker/x /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
            &[
                (
                    "memory/memory.stat",
                    "shmem 1\ntotal_cache 900\ntotal_shmem 200\ntotal_swap 9\ntotal_active_anon 300\n",
                ),
                ("memory/memory.limit_in_bytes", "1000\n"),
                ("memory/memory.memsw.limit_in_bytes", "1500\n"),
                ("memory/free/memory.stat", ""),
                ("memory/free/memory.limit_in_bytes", "9223372036854771712\n"),
            ],
        );
        let limited = cgroups.limiting_cgroups("/docker/x/free");
        let [memory] = &limited[..] else { panic!("{limited:?}") };
        assert_eq!((memory.limit_bytes, memory.swap_limit_bytes), (Some(1000), Some(500)));
        assert_eq!((memory.unreclaimable_bytes, memory.shared_bytes, memory.swap_used_bytes), (300, 200, 9));
    }

    #[test]
    fn on_v1_swap_is_no_headroom_beyond_the_joint_limit_or_without_swappiness() {
        let node = Node { swap: Some(Usage { used: 300, limit: 9000 }), ..Node::default() };
        for (both, swappiness, limit) in [("1500", "60", 1500), ("1100", "60", 1100), ("1500", "0", 1300)] {
            let (_root, mut cgroups) = cgroups(
                "31 20 0:27 / /sys/fs/cgroup rw - cgroup cgroup rw,memory",
                &[
                    ("a/memory.stat", "total_swap 300\ntotal_active_anon 400\n"),
                    ("a/memory.limit_in_bytes", "1000"),
                    ("a/memory.memsw.limit_in_bytes", both),
                    ("a/memory.swappiness", swappiness),
                ],
            );
            assert_eq!(cgroups.limiting_cgroups("/a")[0].usage(&node), Some(Usage { used: 700, limit }));
        }
    }

    #[test]
    fn paths_from_inside_a_cgroup_namespace_become_the_hosts() {
        let inside = |root: &str| Hierarchy {
            folder: "/".into(),
            v1: false,
            local_events: false,
            charges_hugetlb: false,
            mount_root: "/".into(),
            namespace_root: root.into(),
        };
        let paths = ["/", "/x", "/../y", "/../..", "/..z"];
        assert_eq!(paths.map(|path| inside("/a/b").absolute(path)), ["/a/b", "/a/b/x", "/a/y", "/", "/a/b/..z"]);
        assert_eq!(paths.map(|path| inside("").absolute(path)), paths);
    }
}
