//! Adds up what each process, workload and user has in one snapshot.

use std::sync::Arc;

use crate::model::{Device, HashMap, Process, ProcessId, RESCUE_SERVER, Resource, Snapshot, Uid, WorkloadId};

/// Most of a node's processes are too small to matter, and following them would cost memory.
const MIN_RESIDENT_BYTES: u64 = 4 << 20;
const MIN_FDS: u64 = 32;

/// A quantity that is added up for each consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    MountBytes(Device),
    MountFiles(Device),
    /// Resident for a process, unreclaimable for a workload.
    Memory,
    /// Held by a process, charged to a workload.
    SharedMemory,
    Fds,
}

impl Measure {
    pub fn of_mount(device: Device, resource: Resource) -> Self {
        if resource.is_bytes() { Self::MountBytes(device) } else { Self::MountFiles(device) }
    }
}

/// A process, workload or user that can be named as a culprit.
#[derive(Clone, Debug)]
pub enum Consumer {
    Process(Arc<Process>),
    Workload(Arc<WorkloadId>, Uid),
    /// The owner of files that nobody holds.
    Owner(Uid),
}

#[derive(PartialEq, Eq, Hash)]
pub enum ConsumerKey {
    Process(ProcessId),
    Workload(Arc<WorkloadId>),
    Owner(Uid),
}

impl Consumer {
    pub fn key(&self) -> ConsumerKey {
        match self {
            Self::Process(process) => ConsumerKey::Process(process.id),
            Self::Workload(workload, _) => ConsumerKey::Workload(workload.clone()),
            Self::Owner(uid) => ConsumerKey::Owner(*uid),
        }
    }

    pub fn as_process(&self) -> Option<&Process> {
        match self {
            Self::Process(process) => Some(process),
            _ => None,
        }
    }

    pub fn as_workload(&self) -> Option<&Arc<WorkloadId>> {
        match self {
            Self::Workload(workload, _) => Some(workload),
            _ => None,
        }
    }
}

/// These figures are read with the limits, every second.
pub fn memory_and_fd_totals(snapshot: &Snapshot) -> impl Iterator<Item = (Measure, Consumer, u64)> {
    let processes = snapshot.processes.iter().flat_map(|process| {
        [
            (Measure::Memory, process.resident_bytes, MIN_RESIDENT_BYTES),
            (Measure::Fds, process.open_fds.unwrap_or(0), MIN_FDS),
        ]
        .into_iter()
        .filter(|(_, amount, min_amount)| amount >= min_amount)
        .map(|(measure, amount, _)| (measure, Consumer::Process(process.clone()), amount))
    });
    let workloads = snapshot.workloads.iter().filter_map(|workload| Some((workload, workload.memory.as_ref()?)));
    processes.chain(workloads.flat_map(|(workload, memory)| {
        [(Measure::Memory, memory.unreclaimable_bytes), (Measure::SharedMemory, memory.shared_bytes)]
            .into_iter()
            .filter(|&(_, amount)| amount > 0)
            .map(|(measure, amount)| (measure, Consumer::Workload(workload.id.clone(), workload.uid), amount))
    }))
}

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    files: u64,
    /// One more than the index of the last segment added, so that a workload counts each segment once.
    last: usize,
}

impl Sum {
    fn add(&mut self, segment: usize, bytes: u64) {
        if self.last != segment + 1 {
            *self = Self { bytes: self.bytes + bytes, files: self.files + 1, last: segment + 1 };
        }
    }
}

/// These figures come from the inventory.
pub fn segment_totals(snapshot: &Snapshot) -> Vec<(Measure, Consumer, u64)> {
    let inventory = &snapshot.inventory;
    let mut order: Vec<usize> = (0..inventory.segments.len()).collect();
    order.sort_by_key(|&index| inventory.segments[index].id.device);
    let workload_of: Vec<Option<usize>> = (inventory.holders.iter())
        .map(|holder| snapshot.workloads.binary_search_by(|workload| workload.id.cmp(&holder.workload)).ok())
        .collect();
    let process = |holder: usize| {
        let id = inventory.holders[holder].id;
        let index = snapshot.processes.binary_search_by_key(&id, |process| process.id).ok()?;
        // A rescue server holds every tensor that the real culprit keeps.
        Some(&snapshot.processes[index])
            .filter(|process| *process.command != *RESCUE_SERVER)
            .cloned()
            .map(Consumer::Process)
    };
    let workload =
        |index: usize| Consumer::Workload(snapshot.workloads[index].id.clone(), snapshot.workloads[index].uid);

    let mut all = Vec::new();
    let mut shared_bytes = vec![0; inventory.holders.len()];
    for on_device in order.chunk_by(|&a, &b| inventory.segments[a].id.device == inventory.segments[b].id.device) {
        let mut holders = vec![Sum::default(); inventory.holders.len()];
        let mut workloads = vec![Sum::default(); snapshot.workloads.len()];
        let mut owners: HashMap<Uid, Sum> = HashMap::default();
        for &index in on_device {
            let segment = &inventory.segments[index];
            let bytes = segment.known_bytes();
            for &holder in segment.holders.iter() {
                holders[holder as usize].add(index, bytes);
                if let Some(workload) = workload_of[holder as usize] {
                    workloads[workload].add(index, bytes);
                }
            }
            if let Some(uid) = segment.uid().filter(|_| segment.holders.is_empty()) {
                owners.entry(uid).or_default().add(index, bytes);
            }
        }
        shared_bytes.iter_mut().zip(&holders).for_each(|(total, sum)| *total += sum.bytes);
        let device = inventory.segments[on_device[0]].id.device;
        if snapshot.mount(device).is_none() {
            continue;
        }
        let non_empty = |sums: Vec<Sum>| sums.into_iter().enumerate().filter(|(_, sum)| sum.files > 0);
        let sums = (non_empty(holders).filter_map(|(holder, sum)| Some((process(holder)?, sum))))
            .chain(non_empty(workloads).map(|(index, sum)| (workload(index), sum)))
            .chain(owners.into_iter().map(|(uid, sum)| (Consumer::Owner(uid), sum)));
        for (consumer, sum) in sums {
            all.push((Measure::MountBytes(device), consumer.clone(), sum.bytes));
            all.push((Measure::MountFiles(device), consumer, sum.files));
        }
    }
    let holding = shared_bytes.into_iter().enumerate().filter(|&(_, bytes)| bytes > 0);
    all.extend(holding.filter_map(|(holder, bytes)| Some((Measure::SharedMemory, process(holder)?, bytes))));
    all
}
