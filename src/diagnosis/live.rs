//! What the processes that still run say about a failure. A job often hangs on after its error,
//! with all the evidence in hand.

use super::{Log, Measured, ProcessUsage, weigh};
use crate::model::{HashMap, Process, ProcessId, Resource, Snapshot};
use crate::producers::torch_name::TorchName;

/// The PyTorch segments that a process holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensors {
    pub all: u64,
    /// Those that another process made.
    pub received: u64,
    /// Under the `file_system` strategy none has a descriptor.
    pub with_descriptor: u64,
}

pub fn tensors_by_process(snapshot: &Snapshot) -> HashMap<ProcessId, Tensors> {
    let holders = &snapshot.inventory.holders;
    let own_pids = Vec::from_iter(holders.iter().map(|holder| snapshot.process(holder.id).map(|found| found.own_pid)));
    let mut counts = vec![Tensors::default(); holders.len()];
    for segment in &snapshot.inventory.segments {
        let Some(name) = TorchName::parse(segment.name.bytes()) else { continue };
        for index in segment.holders.iter().map(|&index| index as usize) {
            counts[index].all += 1;
            counts[index].received += u64::from(own_pids[index] != Some(name.maker));
        }
    }
    let holding = holders.iter().zip(counts).filter(|(_, tensors)| tensors.all > 0);
    holding
        .map(|(holder, tensors)| {
            (holder.id, Tensors { with_descriptor: tensors.all.min(holder.shm_fds.into()), ..tensors })
        })
        .collect()
}

/// `resource` is descriptors or mappings.
pub fn usage_of(process: &Process, resource: Resource, tensors: Tensors, snapshot: &Snapshot) -> Option<ProcessUsage> {
    let (usage, hard_limit, held) = match resource {
        Resource::OpenFds => (process.fd_usage()?, process.open_fds_hard_limit, tensors.with_descriptor),
        _ => (process.mapping_usage(snapshot.node.max_map_count)?, None, tensors.all),
    };
    Some(ProcessUsage {
        pid: process.id.pid,
        command: process.command.to_string(),
        usage,
        hard_limit,
        tensors: Some(held),
        received_tensors: Some(tensors.received.min(held)),
    })
}

impl Measured {
    /// Adds what is left of the job that wrote `log`: the processes that it names, their parents,
    /// and any that is at a limit with PyTorch's tensors.
    pub fn add_live_processes(&mut self, log: &Log, snapshot: &Snapshot) {
        let (pids, tensors) = (log.pids(), tensors_by_process(snapshot));
        // Every container has the same small pids, so only a process that has loaded PyTorch can be the one meant.
        let has_torch = |id| snapshot.inventory.holder(id).is_some_and(|holder| holder.libraries != 0);
        let all = || snapshot.processes.iter().map(|process| &**process);
        let named = Vec::from_iter(all().filter(|process| pids.contains(&process.own_pid) && has_torch(process.id)));
        let is_named = |process: &Process| named.iter().any(|one| one.id == process.id || one.parent == process.id.pid);
        let fullest = |resource| {
            let usages = all().filter_map(|process| {
                let usage =
                    usage_of(process, resource, tensors.get(&process.id).copied().unwrap_or_default(), snapshot)?;
                let ratio = usage.usage.ratio();
                let full_of_tensors =
                    ratio >= weigh::FULL && log.is_of_pytorch() && weigh::tensors_of(&usage).is_some();
                (full_of_tensors || is_named(process) && ratio >= weigh::NEARLY_FULL).then_some(usage)
            });
            usages.max_by(|a, b| a.usage.ratio().total_cmp(&b.usage.ratio()))
        };
        (self.fds, self.mappings) = (fullest(Resource::OpenFds), fullest(Resource::Mappings));

        let is_neighbour = |process: &&&Process| self.shm_device.is_some_and(|device| process.shm.may_be(device));
        for maker in named.iter().filter(is_neighbour) {
            for file in &mut self.files {
                let is_its_name =
                    TorchName::parse(file.name.as_bytes()).is_some_and(|name| name.maker == maker.own_pid);
                file.too_young |= is_its_name && snapshot.time.uptime_at(file.born) > maker.id.started();
            }
        }
    }
}
