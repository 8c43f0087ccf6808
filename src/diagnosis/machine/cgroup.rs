//! The CPU quota and the memory limit of this process's own cgroup.

use std::path::{Path, PathBuf};

use super::{Machine, field};
use crate::model::Usage;

/// cgroup v1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;

pub struct MemoryLimit {
    /// What counts as used is what cannot be reclaimed.
    pub usage: Usage,
    pub shared_bytes: u64,
}

impl Machine {
    /// The tightest quota on the way up, in CPUs.
    pub fn cpu_quota(&self) -> Option<f64> {
        let quota_in = |folder: PathBuf| {
            let both = || {
                Some(self.read(folder.join("cpu.cfs_quota_us"))? + " " + &self.read(folder.join("cpu.cfs_period_us"))?)
            };
            let text = self.read(folder.join("cpu.max")).or_else(both)?;
            let mut numbers = text.split_whitespace().map(str::parse::<u32>);
            Some(f64::from(numbers.next()?.ok()?) / f64::from(numbers.next()?.ok()?.max(1)))
        };
        self.cgroup_folders("cpu").into_iter().filter_map(quota_in).min_by(f64::total_cmp)
    }

    /// The limit with the least headroom on the way up.
    pub(super) fn memory_limit(&self) -> Option<MemoryLimit> {
        let limit_in = |folder: PathBuf| {
            let text =
                self.read(folder.join("memory.max")).or_else(|| self.read(folder.join("memory.limit_in_bytes")))?;
            let limit = text.trim().parse().ok().filter(|&limit| limit < UNLIMITED)?;
            let table = self.read(folder.join("memory.stat"))?;
            let either = |v1, v2| field(&table, v1).or(field(&table, v2)).unwrap_or(0);
            let shared_bytes = either("total_shmem", "shmem");
            Some(MemoryLimit { usage: Usage { used: either("total_rss", "anon") + shared_bytes, limit }, shared_bytes })
        };
        self.cgroup_folders("memory").into_iter().filter_map(limit_in).min_by_key(|memory| memory.usage.free())
    }

    /// This process's folder for `controller`, and those above it. A container often has its own
    /// folder mounted as the root, so the deeper ones need not exist.
    fn cgroup_folders(&self, controller: &str) -> Vec<PathBuf> {
        let table = self.read("proc/self/cgroup").unwrap_or_default();
        let lines = || table.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = lines().find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
        let Some((controllers, path)) = v1.or_else(|| lines().find(|(controllers, _)| controllers.is_empty())) else {
            return Vec::new();
        };
        let tree = Path::new("sys/fs/cgroup").join(if controllers.is_empty() { "" } else { controller });
        let path = if path.contains("/..") { "" } else { path.trim_start_matches('/') };
        Path::new(path).ancestors().map(|folder| tree.join(folder)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture;
    use crate::model::Usage;

    #[test]
    fn limits_on_an_ancestor_count() {
        let (_root, machine) = fixture(&[
            ("proc/self/cgroup", "0::/pod/main\n"),
            ("sys/fs/cgroup/pod/cpu.max", "250000 100000\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 100\nfile 700\nshmem 200\n"),
            ("sys/fs/cgroup/pod/main/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pod/main/memory.max", "max\n"),
        ]);
        assert_eq!(machine.cpu_quota(), Some(2.5));
        assert_eq!(machine.memory_limit().unwrap().usage, Usage { used: 300, limit: 1000 });
    }

    #[test]
    fn a_v1_container_has_its_own_folder_as_the_root() {
        let (_root, machine) = fixture(&[
            (
                "proc/self/cgroup",
                "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n0::/system.slice/containerd.service\n",
            ),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_rss 5\n"),
        ]);
        assert_eq!(machine.cpu_quota(), Some(4.0));
        assert!(machine.memory_limit().is_none());
    }
}
