//! What every process was last seen to hold, and which of them to read next.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use super::holdings::Holdings;
use crate::model::{
    Connections, Device, HashMap, Holder, Inventory, Moment, Pid, Process, ProcessId, Segment, SegmentId, Snapshot,
    Termination,
};
use crate::probe::connections::Request;
use crate::probe::mapping_counts::MappingCount;
use crate::probe::pacing::{Allowance, Demand, LAST_CHANCE_AGE};
use crate::probe::processes::{ProcessTable, Tracked};
use crate::probe::{Options, sys};

/// A process that is growing or near a limit is read this many times as often as the rest.
const URGENCY: u32 = 8;
/// A process may open a file on a new mount, and be read, before that mount is discovered.
const DISCOVERY_LAG: Duration = Duration::from_secs(10);
/// A segment's size can change while its holders sleep, and not every change shows in a total.
const MAX_SIZE_AGE: Duration = Duration::from_secs(55);

#[derive(Default)]
pub struct Holders {
    pub by_process: BTreeMap<ProcessId, Known>,
    /// The segments that only their holders show.
    pub unnamed: HashMap<SegmentId, Unnamed>,
    /// With each process's CPU time before they were read.
    connections: HashMap<ProcessId, (Connections, Option<Duration>)>,
    last_mount_added: Duration,
}

pub struct Unnamed {
    pub segment: Segment,
    /// `None` if its size cannot be read.
    pub sized_at: Option<Duration>,
}

#[derive(Default)]
pub struct Known {
    /// `None` where the process may not be read.
    pub holder: Option<Holder>,
    pub segments: Vec<SegmentId>,
    /// The process's CPU time before it was read. `None` makes it due again.
    pub cpu: Option<Duration>,
    read_at: Duration,
    /// When it has to be read for its segments' sizes, even if it has not run.
    sizes_due_at: Option<Duration>,
    cost: Duration,
    /// Its descriptors and mappings then.
    handles: u64,
    pub left_out: u64,
}

/// Which processes are read.
pub struct ReadPlan {
    pub allowance: Allowance,
    pub only_new: bool,
    pub max_map_count: Option<u64>,
}

pub struct ReadJob {
    pub id: ProcessId,
    pub ipc_namespace: Option<u32>,
    /// How many segments are on record for the process.
    pub held_before: usize,
    pub is_last_chance: bool,
}

/// `None` for a read that hung, and within it for one that the allowance did not cover.
type ReadResult = Option<Option<((io::Result<Holdings>, Moment), Duration)>>;

impl Known {
    fn has_run(&self, tracked: &Tracked) -> bool {
        // Another scanner may have read it with a newer table of processes.
        self.cpu.zip(tracked.cpu).is_none_or(|(then, now)| now > then)
    }

    fn is_due(&self, tracked: &Tracked, now: Duration) -> bool {
        self.has_run(tracked) || self.sizes_due_at.is_some_and(|due_at| now >= due_at)
    }

    fn urgency(&self, tracked: &Tracked, max_map_count: Option<u64>) -> u32 {
        let grown = handles(tracked) > self.handles + self.handles / 20 + 16;
        if grown || tracked.process.nearest_limit_ratio(max_map_count) >= 0.5 { URGENCY } else { 1 }
    }
}

impl Holders {
    /// Makes the processes due again that may have been read before the latest mount was known.
    pub fn distrust_for_mounts_added(&mut self, last_added: Duration) {
        if std::mem::replace(&mut self.last_mount_added, last_added) < last_added {
            let recent = self.by_process.values_mut().filter(|known| known.read_at + DISCOVERY_LAG >= last_added);
            recent.for_each(|known| known.cpu = None);
        }
    }

    pub fn count_holdings(&self) -> usize {
        self.by_process.values().map(|known| known.segments.len()).sum()
    }

    /// The work that is waiting, going by what each process cost the last time.
    pub fn demand(&self, processes: &BTreeMap<Pid, Tracked>, max_map_count: Option<u64>) -> Demand {
        let (mut demand, now) = (Demand::default(), sys::now().uptime);
        for tracked in processes.values() {
            let (cost, urgency) = match self.by_process.get(&tracked.process.id) {
                Some(known) if !known.is_due(tracked, now) => continue,
                Some(known) => (known.cost, known.urgency(tracked, max_map_count)),
                None => (Duration::from_micros(100 + handles(tracked)), URGENCY),
            };
            demand.backlog += cost;
            demand.by_urgency += cost * urgency;
        }
        demand
    }

    /// The processes to read, most overdue first. A new one is due whether or not it `is_covered`.
    pub fn due(
        &mut self,
        processes: &ProcessTable,
        plan: &ReadPlan,
        is_covered: impl Fn(&Process) -> bool,
    ) -> Vec<(ProcessId, ReadJob)> {
        let now = processes.read_at;
        self.by_process.retain(|&id, _| !processes.has_ended(id));
        let mut due = Vec::new();
        for tracked @ Tracked { process, .. } in processes.iter() {
            let mut job =
                ReadJob { id: process.id, ipc_namespace: process.ipc_namespace, held_before: 0, is_last_chance: false };
            let mut overdue = Duration::MAX;
            if let Some(known) = self.by_process.get_mut(&process.id) {
                if !known.has_run(tracked) {
                    known.holder.iter_mut().for_each(|holder| holder.true_at = holder.true_at.max(now));
                }
                if plan.only_new || !known.is_due(tracked, now) || !is_covered(process) {
                    continue;
                }
                let age = now.saturating_sub(known.read_at);
                (job.held_before, job.is_last_chance) = (known.segments.len(), age >= LAST_CHANCE_AGE);
                overdue = age * known.urgency(tracked, plan.max_map_count);
            }
            due.push((overdue, process.parent, job));
        }
        // Siblings in a row, since they have the most descriptors in common.
        due.sort_by_key(|&(overdue, parent, _)| (std::cmp::Reverse(overdue), parent));
        due.into_iter().map(|(_, _, job)| (job.id, job)).collect()
    }

    /// Returns the counts of mappings, and how many processes did not answer.
    pub fn store(
        &mut self,
        results: Vec<(ProcessId, ReadResult)>,
        processes: &ProcessTable,
    ) -> (Vec<MappingCount>, u64) {
        let (now, mut counts, mut stuck) = (processes.read_at, Vec::new(), 0);
        for (id, result) in results {
            let Some(tracked) = processes.get(id) else { continue };
            let mut known = Known { cpu: tracked.cpu, read_at: now, handles: handles(tracked), ..Known::default() };
            match result {
                Some(None) => continue,
                Some(Some(((Ok(holdings), ended), cost))) => {
                    counts.push(MappingCount::new(tracked, Some(holdings.mappings), cost, now));
                    known.holder = Some(Holder {
                        id,
                        workload: tracked.process.workload.clone(),
                        shm_fds: holdings.shm_fds,
                        shm_mappings: holdings.shm_mappings,
                        libraries: holdings.libraries,
                        read_at: ended.uptime,
                        true_at: now,
                    });
                    known.handles = tracked.process.open_fds.unwrap_or(0) + holdings.mappings;
                    (known.segments, known.left_out, known.cost) = (holdings.segments, holdings.left_out, cost);
                    let unnamed =
                        |segment: Segment| (segment.id, Unnamed { sized_at: segment.facts.map(|_| now), segment });
                    self.unnamed.extend(holdings.described.into_iter().map(unnamed));
                }
                Some(Some(((Err(error), _), _))) if sys::is_gone(&error) => {
                    self.by_process.remove(&id);
                    continue;
                }
                Some(Some(((Err(error), _), cost))) if error.kind() == ErrorKind::PermissionDenied => {
                    counts.push(MappingCount::new(tracked, None, cost, now));
                }
                _ => {
                    stuck += 1;
                    continue;
                }
            }
            if self.by_process.get(&id).is_none_or(|other| other.read_at <= now) {
                self.by_process.insert(id, known);
            }
        }
        (counts, stuck)
    }

    /// Has the first holder of each unnamed segment read in time to keep its size fresh, and at
    /// once if the segment is on a `changed` device and was not read just now.
    pub fn schedule_sizing(&mut self, inventory: &Inventory, changed: &[Device]) {
        let mut due_at = vec![None::<Duration>; inventory.holders.len()];
        for segment in &inventory.segments {
            let sized_at = self.unnamed.get(&segment.id).and_then(|unnamed| unnamed.sized_at);
            if let (Some(sized_at), Some(&holder)) = (sized_at, segment.holders.first()) {
                let is_suspect = sized_at < inventory.listed.uptime && changed.contains(&segment.id.device);
                let at = if is_suspect { sized_at } else { sized_at + MAX_SIZE_AGE };
                due_at[holder as usize] = Some(due_at[holder as usize].map_or(at, |other| other.min(at)));
            }
        }
        for (holder, due_at) in inventory.holders.iter().zip(due_at) {
            let Some(known) = self.by_process.get_mut(&holder.id) else { continue };
            // One that is overdue stays so until it is read.
            let overdue = known.sizes_due_at.filter(|&earlier| earlier <= inventory.listed.uptime);
            known.sizes_due_at = due_at.and(overdue).or(due_at);
        }
    }

    /// The processes that may be a custodian or a client of one, and whose connections are due.
    pub fn connections_due(
        &self,
        processes: &ProcessTable,
        options: &Options,
        has_folders: bool,
        is_wanted_afresh: impl Fn(&Process) -> bool,
    ) -> Vec<Request> {
        let runs = |process: &Process, programs: &[String]| programs.iter().any(|program| process.runs(program));
        let servers = processes.iter().map(|tracked| &tracked.process).filter(|one| runs(one, &options.servers));
        // The process that started a server stays connected, whatever program it runs next.
        let (servers, first_clients): (Vec<_>, Vec<_>) = servers.map(|server| (server.id, server.parent)).unzip();
        let request = |Tracked { process, cpu, .. }: &Tracked| {
            let (is_server, is_file_server) = (servers.contains(&process.id), runs(process, &options.file_servers));
            let (with_mounts, with_threads) = (has_folders || is_file_server, is_wanted_afresh(process));
            let request = Request { id: process.id, is_server, with_mounts, with_threads, unchanged: None };
            let holder = self.by_process.get(&process.id).map(|known| known.holder.as_ref());
            let may_map_library = holder.is_some_and(|holder| holder.is_none_or(|holder| holder.libraries != 0));
            let Some((known, cpu_then)) = self.connections.get(&process.id) else {
                let may_be_client = may_map_library || first_clients.contains(&process.id.pid);
                return (is_server || is_file_server || may_be_client).then_some(request);
            };
            let has_new_holdings = holder.flatten().is_some_and(|holder| holder.read_at > known.read_at);
            let lacks_mounts = request.with_mounts && known.mounts.is_none();
            // Whether a custodian has been woken is evidence, so it is never taken from memory.
            let may_be_custodian = is_server || is_file_server || known.termination != Termination::Accepted;
            let unchanged = known.descriptors.clone().filter(|_| cpu.is_some() && cpu == cpu_then);
            (has_new_holdings || lacks_mounts || may_be_custodian || is_wanted_afresh(process))
                .then_some(Request { unchanged, ..request })
        };
        processes.iter().filter_map(request).collect()
    }

    pub fn store_connections(&mut self, read: Vec<(ProcessId, Connections)>, processes: &ProcessTable) {
        for (id, connections) in read {
            if self.connections.get(&id).is_none_or(|(other, _)| other.read_at <= connections.read_at) {
                self.connections.insert(id, (connections, processes.get(id).and_then(|tracked| tracked.cpu)));
            }
        }
    }

    /// Of the live processes, and of those that `node` remembers to have ended.
    pub fn connections(&mut self, processes: &ProcessTable, node: &Snapshot) -> HashMap<ProcessId, Connections> {
        let exited: Vec<_> = node.exited.iter().map(|exit| exit.process.id).collect();
        self.connections.retain(|id, _| !processes.has_ended(*id) || exited.contains(id));
        let up_to_date = |(&id, (known, cpu)): (_, &(Connections, Option<Duration>))| {
            let unchanged = processes.get(id).filter(|tracked| cpu.is_some() && tracked.cpu == *cpu);
            let true_at = unchanged.map_or(known.true_at, |_| known.true_at.max(processes.read_at));
            let idle_since = unchanged.filter(|_| known.idle_since.is_some()).map(|tracked| tracked.ran_at);
            (id, Connections { true_at, idle_since, ..known.clone() })
        };
        self.connections.iter().map(up_to_date).collect()
    }
}

fn handles(tracked: &Tracked) -> u64 {
    tracked.process.open_fds.unwrap_or(0) + tracked.process.mappings.unwrap_or(0)
}
