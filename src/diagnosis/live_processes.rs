//! Evidence from processes that still run. A job often hangs after its error, and then still holds
//! the descriptors or mappings that caused the error.

use super::evidence::{Leftovers, ProcessUsage, TensorCounts, UserSettings, WorstProcesses};
use super::log::Log;
use super::scoring::{self, FULL, NEARLY_FULL};
use crate::model::{Device, HashMap, Kind, Pid, Process, ProcessId, Resource, Segment, ShmFile, Snapshot, WallTime};
use crate::producers::torch_name::TorchName;
use crate::producers::{Catalogue, Collected, Producer, TORCH_LIBRARY};

/// Processes that hold no tensors are left out.
pub fn tensors_by_process(snapshot: &Snapshot) -> HashMap<ProcessId, TensorCounts> {
    let holders = &snapshot.inventory.holders;
    let own_pids = Vec::from_iter(holders.iter().map(|holder| snapshot.process(holder.id).map(|found| found.own_pid)));
    let mut counts = vec![TensorCounts::default(); holders.len()];
    for segment in &snapshot.inventory.segments {
        let Some(name) = TorchName::parse(segment.name.bytes()) else { continue };
        for index in segment.holders.iter().map(|&index| index as usize) {
            counts[index].add(own_pids[index] != Some(name.maker));
        }
    }
    holders.iter().map(|holder| holder.id).zip(counts).filter(|(_, tensors)| tensors.all > 0).collect()
}

/// `resource` is descriptors or mappings.
pub fn usage_of(
    process: &Process,
    resource: Resource,
    tensors: TensorCounts,
    snapshot: &Snapshot,
) -> Option<ProcessUsage> {
    let (usage, hard_limit, all) = match resource {
        Resource::OpenFds => {
            // Under the `file_system` strategy, a tensor has no descriptor.
            let shm_fds = snapshot.inventory.holder(process.id).map_or(0, |holder| holder.shm_fds);
            (process.fd_usage()?, process.open_fds_hard_limit, tensors.all.min(shm_fds.into()))
        }
        _ => (process.mapping_usage(snapshot.node.max_map_count)?, None, tensors.all),
    };
    let tensors = Some(TensorCounts { all, received: tensors.received.min(all) });
    Some(ProcessUsage { pid: process.id.pid, command: process.command.to_string(), usage, hard_limit, tensors })
}

/// The processes whose pids are in `log`. Containers reuse the same small pids, so a process must
/// also have loaded PyTorch.
fn named_in<'a>(log: &Log, snapshot: &'a Snapshot) -> Vec<&'a Process> {
    let pids = log.pids();
    let torch = Catalogue::new([]).library_bits(&[TORCH_LIBRARY]).unwrap_or(0);
    let has_torch = |id| snapshot.inventory.holder(id).is_some_and(|holder| holder.libraries & torch != 0);
    let processes = snapshot.processes.iter().map(|process| &**process);
    processes.filter(|process| pids.contains(&process.own_pid) && has_torch(process.id)).collect()
}

/// Chooses among the processes that `log` names, their parents, and any process that has filled a
/// limit with PyTorch tensors.
pub fn worst_processes(log: &Log, snapshot: &Snapshot) -> WorstProcesses {
    let (named, tensors) = (named_in(log, snapshot), tensors_by_process(snapshot));
    let is_in_job =
        |process: &Process| named.iter().any(|named| named.id == process.id || named.parent == process.id.pid);
    let worst = |resource| {
        let usages = snapshot.processes.iter().filter_map(|process| {
            let usage = usage_of(process, resource, tensors.get(&process.id).copied().unwrap_or_default(), snapshot)?;
            let ratio = usage.usage.ratio();
            let full_of_tensors = ratio >= FULL && log.is_from_pytorch() && scoring::describe_tensors(&usage).is_some();
            (full_of_tensors || is_in_job(process) && ratio >= NEARLY_FULL).then_some(usage)
        });
        usages.max_by(|a, b| a.usage.ratio().total_cmp(&b.usage.ratio()))
    };
    WorstProcesses { fds: worst(Resource::OpenFds), mappings: worst(Resource::Mappings), address_space: None }
}

/// The names of the `files` that an earlier job cannot have left: they are newer than the log's last
/// write, or than the live process whose pid is in the name.
pub fn too_new_files(
    files: &[ShmFile],
    log: &Log,
    log_written: WallTime,
    shm: Option<Device>,
    snapshot: &Snapshot,
) -> Vec<String> {
    let mut creators = named_in(log, snapshot);
    creators.retain(|process| shm.is_some_and(|device| process.shm.may_be(device)));
    let has_live_creator = |file: &ShmFile| {
        let pid = TorchName::parse(file.name.as_bytes()).map(|name| name.maker);
        let born = snapshot.time.uptime_at(file.born);
        creators.iter().any(|creator| pid == Some(creator.own_pid) && born > creator.id.started())
    };
    let too_new = files.iter().filter(|file| file.born > log_written || has_live_creator(file));
    too_new.map(|file| file.name.clone()).collect()
}

pub fn producer_of<'a>(catalogue: &'a Catalogue, file: &Segment) -> &'a Producer {
    catalogue.get(catalogue.recognise(file.name.root_entry()))
}

/// An estimate that takes no lease and reads no content, since it only decides whether `gc` is worth advising.
/// `files` are those of /dev/shm.
pub fn leftovers<'a>(
    files: impl IntoIterator<Item = &'a Segment>,
    settings: &UserSettings,
    now: WallTime,
    mut is_running: impl FnMut(Pid) -> bool,
) -> Leftovers {
    let mut leftovers = Leftovers::default();
    for file in files.into_iter().filter(|file| file.kind == Kind::Named && file.holders.is_empty()) {
        let Some(facts) = file.facts.filter(|facts| facts.allocated_bytes > 0) else { continue };
        let (name, is_old) = (file.name.root_entry(), now.since(facts.touched) >= settings.gc_min_age);
        let producer = producer_of(&settings.catalogue, file);
        let creator = producer.parts(name).and_then(|parts| parts.creator);
        if producer.collected == Collected::ByDefault && !creator.is_some_and(&mut is_running) {
            leftovers.old_enough |= is_old;
            leftovers.young_tensors |= !is_old && TorchName::parse(name).is_some();
        }
    }
    leftovers
}
