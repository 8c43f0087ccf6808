//! A simulated node that tests change and read, one second at a time.

use std::sync::Arc;
use std::time::Duration;

use super::{Forecaster, LimitStatus};
use crate::analysis::limits;
use crate::model::{
    CgroupMemory, ContentsByOwner, Device, Exit, FileFacts, Holder, Inventory, Moment, Mount, MountPath, Node, Pid,
    Process, ProcessId, Resource, Scope, Segment, SegmentId, ShmMount, Snapshot, Usage, View, WallTime, Workload,
    WorkloadId, WorkloadKind,
};

pub const MIB: u64 = 1 << 20;
pub const SHM: Device = Device(26);
pub const SHM_SIZE: u64 = 1000 * MIB;

pub fn workload(name: &str) -> Arc<WorkloadId> {
    Arc::new(WorkloadId::new(WorkloadKind::Container, name))
}

pub struct FakeNode {
    pub snapshot: Snapshot,
    pub forecaster: Forecaster,
    pub limit_statuses: Vec<LimitStatus>,
    /// The bytes of each segment in /dev/shm, by its holder's pid. Pid 0 means an unheld file of user 1000.
    pub segments: Vec<(Pid, u64)>,
    pub contents: ContentsByOwner,
    /// Seconds from one inventory to the next.
    pub inventory_every: u64,
}

impl FakeNode {
    pub fn new() -> Self {
        let mount = Mount {
            id: "/dev/shm".into(),
            device: SHM,
            location: MountPath { pid: None, path: "/dev/shm".into() },
            ..Mount::default()
        };
        let memory = Some(Usage { used: 1000 * MIB, limit: 64_000 * MIB });
        let snapshot = Snapshot {
            time: Moment { wall: WallTime::new(1_700_000_000, 0), uptime: Duration::from_secs(1000) },
            node: Node {
                memory,
                shared_bytes: Some(0),
                max_map_count: Some(65_530),
                oom_kills: Some(0),
                ..Node::default()
            },
            mounts: vec![mount],
            view: View { whole_node: true, ..View::default() },
            ..Snapshot::default()
        };
        Self {
            snapshot,
            forecaster: Forecaster::default(),
            limit_statuses: Vec::new(),
            segments: Vec::new(),
            contents: ContentsByOwner::default(),
            inventory_every: 1,
        }
    }

    /// Starts a process of user 1000 in a container, which is made if it is new.
    pub fn start(&mut self, pid: Pid, container: &str) -> ProcessId {
        let id = ProcessId { pid, start_ticks: self.snapshot.time.uptime.as_secs() * 100 };
        let process = Process {
            id,
            command: "python".into(),
            uid: 1000,
            shm: ShmMount::On(SHM),
            workload: workload(container),
            resident_bytes: 10 * MIB,
            open_fds: Some(10),
            open_fds_limit: Some(1024),
            ..Process::default()
        };
        self.snapshot.processes.push(process.into());
        self.snapshot.processes.sort_by_key(|process| process.id);
        if self.snapshot.workload(&workload(container)).is_none() {
            self.snapshot.workloads.push(Workload { id: workload(container), uid: 1000, ..Workload::default() });
            self.snapshot.workloads.sort_by_key(|workload| workload.id.clone());
        }
        id
    }

    /// Ends a process. Its segments go too, and so does its container if that is then empty.
    pub fn end(&mut self, pid: Pid) {
        let Snapshot { processes, exited, workloads, time, .. } = &mut self.snapshot;
        let ended = processes.extract_if(.., |process| process.id.pid == pid);
        exited.extend(ended.map(|process| Exit { process, noticed: time.uptime + Duration::from_secs(1) }));
        workloads.retain(|workload| processes.iter().any(|process| process.workload == workload.id));
        self.segments.retain(|&(holder, _)| holder != pid);
    }

    pub fn process(&mut self, pid: Pid) -> &mut Process {
        Arc::make_mut(self.snapshot.processes.iter_mut().find(|process| process.id.pid == pid).unwrap())
    }

    pub fn container(&mut self, name: &str) -> &mut Workload {
        self.snapshot.workloads.iter_mut().find(|workload| workload.id.name == name).unwrap()
    }

    /// Sets the memory usage and OOM kill count of a container's cgroup, `/pod/NAME`. Its limit is 1000 MiB.
    pub fn charge(&mut self, name: &str, private_mib: u64, shared_mib: u64, oom_kills: u64) {
        let memory = Some(cgroup(&format!("/pod/{name}"), private_mib, shared_mib, oom_kills));
        let container = self.container(name);
        (container.memory, container.tightest) = (memory.clone(), memory);
    }

    /// Whether the next tick takes an inventory.
    pub fn is_inventory_due(&self) -> bool {
        self.snapshot.time.since(self.snapshot.inventory.listed).as_secs() + 1 >= self.inventory_every
    }

    /// Advances the time by a second, and reads the node.
    pub fn tick(&mut self) {
        let takes_inventory = self.is_inventory_due();
        let snapshot = &mut self.snapshot;
        snapshot.time.uptime += Duration::from_secs(1);
        snapshot.time.wall.0 += 1_000_000_000;
        let holder =
            |process: &Arc<Process>| Holder { id: process.id, workload: process.workload.clone(), ..Holder::default() };
        let holders: Vec<Holder> = snapshot.processes.iter().map(holder).collect();
        let segments = self.segments.iter().zip(1..).map(|(&(pid, allocated_bytes), inode)| Segment {
            id: SegmentId::file(SHM, inode),
            facts: Some(FileFacts { allocated_bytes, uid: 1000, ..FileFacts::default() }),
            holders: holders
                .iter()
                .position(|holder| holder.id.pid == pid)
                .map(|index| index as u32)
                .into_iter()
                .collect(),
            ..Segment::default()
        });
        let segments = segments.collect();
        if takes_inventory {
            snapshot.inventory =
                Arc::new(Inventory { listed: snapshot.time, segments, holders, ..Inventory::default() });
        }
        for mount in &mut snapshot.mounts {
            mount.bytes = Some(Usage { used: self.segments.iter().map(|(_, bytes)| bytes).sum(), limit: SHM_SIZE });
        }
        self.limit_statuses = self.forecaster.observe(snapshot, &limits::of(snapshot), &self.contents);
    }

    /// The status of a container's limit. `container` is ignored for the mount and the node.
    pub fn limit_status(&self, resource: Resource, container: &str) -> &LimitStatus {
        let in_scope =
            |limit_status: &&LimitStatus| !matches!(&limit_status.scope, Scope::Workload(id) if id.name != container);
        self.limit_statuses.iter().filter(|limit_status| limit_status.resource == resource).find(in_scope).unwrap()
    }
}

pub fn cgroup(path: &str, private_mib: u64, shared_mib: u64, oom_kills: u64) -> Arc<CgroupMemory> {
    Arc::new(CgroupMemory {
        path: path.into(),
        limit_bytes: Some(1000 * MIB),
        unreclaimable_bytes: (private_mib + shared_mib) * MIB,
        shared_bytes: shared_mib * MIB,
        oom_kills: Some(oom_kills),
        ..CgroupMemory::default()
    })
}
