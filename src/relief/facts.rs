//! Reads what the decision about a mount needs. A snapshot can be seconds old, so it only says where to look.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::decision::{Memory, MountFacts};
use super::grants::Grant;
use crate::model::{Device, Mount, MountOrigin, Process, ProcessId, Resource, ShmMount, Snapshot, Usage, WorkloadKind};
use crate::probe::proc::ProcessFolder;
use crate::probe::timeout_runner::TimeoutRunner;
use crate::probe::tmpfs::OpenTmpfs;
use crate::probe::{self, Cgroups, Hierarchy, mount_table, runtime_origin};

#[derive(Default)]
pub struct FactReader {
    cgroups: Cgroups,
    runner: TimeoutRunner<Device>,
}

/// The mount, opened. Its descriptor pins the mount's memory, so this lives only for one decision.
pub struct OpenMount {
    pub tmpfs: OpenTmpfs,
    pub noswap: bool,
    host_mount_points: Option<Vec<Option<MountOrigin>>>,
    has_other_path: bool,
    /// Of the processes that have the mount. `None` if one could not be read.
    cgroups: Option<BTreeSet<String>>,
    init_started: Option<Duration>,
}

impl FactReader {
    /// `None` if the mount is gone, or a read hangs. `grants` are those of other limits.
    pub fn read(
        &mut self,
        (mount, resource): (&Mount, Resource),
        snapshot: &Snapshot,
        grants: &[Grant],
        max_mount_size: u64,
    ) -> Option<(OpenMount, MountFacts)> {
        let users = || users_of(mount.device, snapshot);
        let (to_open, ids) = (mount.clone(), Vec::from_iter(users().map(|process| process.id)));
        let open = self.runner.run_one(mount.device, move || OpenMount::open(&to_open, &ids))??;
        let usage_before = open.tmpfs.read_usage(resource).ok()?;

        if self.cgroups.hierarchy.is_none() {
            self.cgroups.hierarchy = Hierarchy::find(mount_table::host_process());
        }
        self.cgroups.begin_pass(probe::now().uptime, true);
        let granted = |is_beneath: &dyn Fn(Device) -> bool| {
            let beneath = grants.iter().filter(|grant| is_beneath(grant.device));
            beneath.filter_map(|grant| grant.unused_bytes(snapshot)).fold(0, u64::saturating_add)
        };
        let limits = open.cgroups.as_ref().and_then(|paths| self.limits_over(paths));
        let with_grants = |(path, usage): (Arc<str>, Usage)| {
            let is_inside = |process: &Process| Path::new(&self.absolute(&process.cgroup)).starts_with(&*path);
            let granted = granted(&|device| users_of(device, snapshot).any(is_inside));
            Memory { cgroup: Some(path), usage, granted }
        };
        let cgroups = limits.map(|limits| limits.into_iter().map(with_grants).collect());
        let node = probe::node::read().memory.map(|usage| Memory { cgroup: None, usage, granted: granted(&|_| true) });

        // The memory was read between these two readings. Its free part is added to the lower one, to err low.
        let readings = usage_before.zip(open.tmpfs.read_usage(resource).ok()?);
        // A birth time lags the clock by up to a tick.
        let born = mount.born.map(|born| snapshot.time.uptime_at(born) + Duration::from_millis(10));
        let facts = MountFacts {
            resource,
            usage: readings.map(|(before, after)| Usage { used: before.used.min(after.used), ..after }),
            host_mount_points: open.host_mount_points.clone(),
            has_other_path: open.has_other_path,
            may_be_inherited: !snapshot.view.whole_node
                && born.zip(open.init_started).is_none_or(|(born, init)| born < init),
            has_process: open.cgroups.as_ref().is_none_or(|cgroups| !cgroups.is_empty()),
            in_pod: users().any(|user| user.workload.kind == WorkloadKind::Pod || user.cgroup.contains("kubepods")),
            cgroups,
            node,
            max_mount_size,
        };
        Some((open, facts))
    }

    /// The limits on these cgroups and their ancestors. `None` if a limit may exist that cannot be read.
    fn limits_over(&mut self, paths: &BTreeSet<String>) -> Option<Vec<(Arc<str>, Usage)>> {
        let mut limits = Vec::new();
        for path in paths {
            let path = self.absolute(path);
            // On v2, a cgroup without the memory controller is charged to its nearest ancestor that has it.
            let mut below_root = Path::new(&path).ancestors().filter_map(Path::to_str).filter(|&path| path != "/");
            if path != "/" && !below_root.any(|path| self.cgroups.memory(path).is_some()) {
                return None;
            }
            for memory in self.cgroups.limiting_cgroups(&path) {
                limits.push((
                    memory.path.clone(),
                    Usage { used: memory.unreclaimable_bytes, limit: memory.limit_bytes? },
                ));
            }
        }
        Some(limits)
    }

    fn absolute(&self, cgroup: &str) -> String {
        self.cgroups.hierarchy.as_ref().map_or_else(|| cgroup.into(), |hierarchy| hierarchy.absolute(cgroup))
    }
}

fn users_of(device: Device, snapshot: &Snapshot) -> impl Iterator<Item = &Process> {
    snapshot.processes.iter().map(Arc::as_ref).filter(move |process| process.shm == ShmMount::On(device))
}

impl OpenMount {
    fn open(mount: &Mount, users: &[ProcessId]) -> Option<Self> {
        let tmpfs = OpenTmpfs::reopen(mount).ok()?;
        let entries_of = |pid| {
            let mut table = Some(mount_table::read(Some(pid), &["tmpfs"])).filter(|table| !table.is_empty())?;
            table.retain(|entry| mount_table::device_of(entry) == Some(mount.device));
            Some(table)
        };
        let (mut cgroups, mut inside) = (Some(BTreeSet::new()), None);
        for &id in users {
            match ProcessFolder::open_exactly(id).and_then(|folder| Ok((folder.thread, folder.cgroup()?))) {
                Ok((thread, cgroup)) => {
                    // A process that is exiting has no mount table.
                    inside = inside.or_else(|| entries_of(thread));
                    cgroups.iter_mut().for_each(|cgroups| _ = cgroups.insert(cgroup.clone()));
                }
                Err(error) if probe::sys::is_gone(&error) => {}
                Err(_) => cgroups = None,
            }
        }
        if inside.is_none() {
            cgroups.iter_mut().for_each(BTreeSet::clear);
        }
        let is_shm = |path: &Path| path == "/dev/shm" || runtime_origin(path) == Some(MountOrigin::DevShm);
        let inside = || inside.iter().flatten();
        let on_host = mount_table::host_process().and_then(entries_of);
        Some(Self {
            noswap: inside().any(|entry| entry.super_options.contains_key("noswap")),
            host_mount_points: on_host.map(|all| all.iter().map(|entry| runtime_origin(&entry.mount_point)).collect()),
            has_other_path: tmpfs.behind_link || inside().any(|entry| entry.root != "/" || !is_shm(&entry.mount_point)),
            cgroups,
            init_started: ProcessFolder::open(1).ok().map(|init| init.id.started()),
            tmpfs,
        })
    }
}
