//! Caches the segments that each process holds, and chooses which processes to read next.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use super::holdings::Holdings;
use super::segment_set::SegmentSet;
use crate::model::{
    Connections, Device, HashMap, Holder, Inventory, Moment, Process, ProcessId, Segment, SegmentId, Snapshot,
    Termination,
};
use crate::probe::connections::Request;
use crate::probe::mapping_counts::MappingCount;
use crate::probe::pacing::{CpuBudget, Demand, Pace, RESERVE_AGE};
use crate::probe::processes::ProcessTable;
use crate::probe::tracked_process::TrackedProcess;
use crate::probe::{Depth, Options, sys};

/// A process that is growing or near a limit is read this many times as often as the rest.
const URGENCY: u32 = 8;
/// If a process gains this many descriptors and mappings, the next round starts before the inventory interval is
/// over. Reading such a process without slowing it takes seconds.
const LARGE_GROWTH: u64 = 10_000;
/// A process may open a file on a new mount, and be read, up to this long before the mount is found.
const DISCOVERY_LAG: Duration = Duration::from_secs(10);
/// Sizes are read at least this often. A size can change while the holders sleep, and not show in any total.
const MAX_SIZE_AGE: Duration = Duration::from_secs(55);

#[derive(Default)]
pub struct Holders {
    pub by_process: BTreeMap<ProcessId, LastRead>,
    /// The segments without a name that were read since the last inventory of the whole node.
    pub described: HashMap<SegmentId, Segment>,
    /// Each with the process's CPU time before the connections were read.
    connections: HashMap<ProcessId, (Connections, Option<Duration>)>,
    last_mount_added: Duration,
}

#[derive(Default)]
pub struct LastRead {
    /// `None` if permission was denied.
    pub holder: Option<Holder>,
    pub segments: SegmentSet,
    /// The process's CPU time before it was read. `None` makes the process due again.
    pub cpu: Option<Duration>,
    read_at: Duration,
    /// When the process must be read for its segments' sizes, even if it has not run.
    sizes_due_at: Option<Duration>,
    cost: Duration,
    /// The process's descriptors plus mappings at that read.
    fds_and_mappings: u64,
    /// How many segments exceeded a quota.
    pub over_quota: u64,
}

/// Limits which processes a round reads.
pub struct ReadPlan {
    pub budget: CpuBudget,
    pub only_new: bool,
    pub max_map_count: Option<u64>,
}

pub struct HoldingsRequest {
    pub id: ProcessId,
    pub ipc_namespace: Option<u32>,
    /// How many segments the last read of the process found.
    pub held_before: usize,
    /// The process's data is about to go stale, so the read may use the budget's reserve.
    pub may_use_reserve: bool,
}

/// `None` for a read that hung, and `Some(None)` for a read that the budget did not cover.
type ReadResult = Option<Option<((io::Result<(SegmentSet, Holdings)>, Moment), Duration)>>;

impl LastRead {
    fn has_run(&self, tracked: &TrackedProcess) -> bool {
        // Compare with `>`: another scanner may have read the process with a newer table of processes.
        self.cpu.zip(tracked.cpu).is_none_or(|(then, now)| now > then)
    }

    fn is_due(&self, tracked: &TrackedProcess, now: Duration) -> bool {
        self.has_run(tracked) || self.sizes_due_at.is_some_and(|due_at| now >= due_at)
    }

    /// Only growth above 5% plus 16 counts, to ignore noise in a small process.
    fn has_grown(&self, tracked: &TrackedProcess) -> bool {
        fds_and_mappings(tracked) > self.fds_and_mappings + self.fds_and_mappings / 20 + 16
    }

    fn urgency(&self, tracked: &TrackedProcess, max_map_count: Option<u64>) -> u32 {
        if self.has_grown(tracked) || tracked.process.nearest_limit_ratio(max_map_count) >= 0.5 { URGENCY } else { 1 }
    }
}

impl Holders {
    /// Makes a process due again if it may have been read before the newest mount was found.
    pub fn invalidate_for_new_mount(&mut self, last_added: Duration) {
        if std::mem::replace(&mut self.last_mount_added, last_added) < last_added {
            let recent = self.by_process.values_mut().filter(|known| known.read_at + DISCOVERY_LAG >= last_added);
            recent.for_each(|known| known.cpu = None);
        }
    }

    pub fn count_holdings(&self) -> usize {
        self.by_process.values().map(|known| known.segments.len()).sum()
    }

    /// The CPU time of the reads that are due, estimated from each process's last read.
    pub fn demand(&self, processes: &[TrackedProcess], max_map_count: Option<u64>) -> Demand {
        let (mut demand, now) = (Demand::default(), sys::now().uptime);
        let mut by_process = self.by_process.iter().peekable();
        let mut has_exited_holder = false;
        for tracked in processes {
            while let Some((_, exited)) = by_process.next_if(|(id, _)| **id < tracked.id) {
                has_exited_holder |= exited.segments.len() > 0;
            }
            let known = by_process.next_if(|(id, _)| **id == tracked.id).map(|(_, known)| known);
            let (cost, urgency) = match known {
                Some(known) if !known.is_due(tracked, now) => continue,
                Some(known) => (known.cost, known.urgency(tracked, max_map_count)),
                // A guess for a process that was never read.
                None => (Duration::from_micros(100 + fds_and_mappings(tracked)), URGENCY),
            };
            let before = known.map_or(0, |known| known.fds_and_mappings);
            demand.skip_interval |= fds_and_mappings(tracked) >= before + LARGE_GROWTH;
            demand.has_changes |= urgency > 1;
            if known.is_some_and(|known| known.has_grown(tracked)) {
                demand.pace = Pace::Changing;
            }
            demand.backlog += cost;
            demand.weighted_backlog += cost * urgency;
        }
        if has_exited_holder || by_process.any(|(_, exited)| exited.segments.len() > 0) {
            demand.pace = Pace::Changing;
        }
        demand
    }

    /// The processes to read, most overdue first. A new process is due even if `is_covered` rejects it.
    pub fn due(
        &mut self,
        processes: &ProcessTable,
        plan: &ReadPlan,
        is_covered: impl Fn(&Process) -> bool,
    ) -> Vec<(ProcessId, HoldingsRequest)> {
        let now = processes.read_at;
        self.by_process.retain(|&id, _| !processes.has_ended(id));
        let mut due = Vec::new();
        for tracked @ TrackedProcess { process, .. } in processes.iter() {
            let mut request = HoldingsRequest {
                id: process.id,
                ipc_namespace: process.ipc_namespace,
                held_before: 0,
                may_use_reserve: false,
            };
            let mut overdue = Duration::MAX;
            if let Some(known) = self.by_process.get_mut(&process.id) {
                if !known.has_run(tracked) {
                    known.holder.iter_mut().for_each(|holder| holder.valid_at = holder.valid_at.max(now));
                }
                if plan.only_new || !known.is_due(tracked, now) || !is_covered(process) {
                    continue;
                }
                let age = now.saturating_sub(known.read_at);
                (request.held_before, request.may_use_reserve) = (known.segments.len(), age >= RESERVE_AGE);
                overdue = age * known.urgency(tracked, plan.max_map_count);
            }
            due.push((overdue, process.parent, request));
        }
        // Keep siblings together, since they share the most descriptors.
        due.sort_by_key(|&(overdue, parent, _)| (std::cmp::Reverse(overdue), parent));
        due.into_iter().map(|(_, _, request)| (request.id, request)).collect()
    }

    /// Returns the counts of mappings, and how many reads timed out or failed.
    pub fn store(
        &mut self,
        results: Vec<(ProcessId, ReadResult)>,
        processes: &ProcessTable,
    ) -> (Vec<MappingCount>, u64) {
        let (now, mut counts, mut stuck) = (processes.read_at, Vec::new(), 0);
        for (id, result) in results {
            let Some(tracked) = processes.get(id) else { continue };
            let mut known = LastRead {
                cpu: tracked.cpu,
                read_at: now,
                fds_and_mappings: fds_and_mappings(tracked),
                ..LastRead::default()
            };
            match result {
                Some(None) => continue,
                Some(Some(((Ok((segments, holdings)), ended), cost))) => {
                    counts.push(tracked.mapping_count(Some(holdings.mappings), cost, now));
                    known.holder = Some(Holder {
                        id,
                        workload: tracked.process.workload.clone(),
                        shm_fds: holdings.shm_fds,
                        shm_mappings: holdings.shm_mappings,
                        libraries: holdings.libraries,
                        read_at: ended.uptime,
                        valid_at: now,
                    });
                    known.fds_and_mappings = tracked.process.open_fds.unwrap_or(0) + holdings.mappings;
                    (known.segments, known.over_quota, known.cost) = (segments, holdings.over_quota, cost);
                    self.described.extend(holdings.described.into_iter().map(|segment| (segment.id, segment)));
                }
                Some(Some(((Err(error), _), _))) if sys::is_gone(&error) => {
                    self.by_process.remove(&id);
                    continue;
                }
                Some(Some(((Err(error), _), cost))) if error.kind() == ErrorKind::PermissionDenied => {
                    counts.push(tracked.mapping_count(None, cost, now));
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

    /// Schedules a read of the first holder of each unnamed segment, to keep the segment's size fresh. The
    /// read is due at once if the segment is on a `changed` device and was not read in this round.
    pub fn schedule_sizing(&mut self, inventory: &Inventory, changed: &[Device]) {
        let mut due_at = vec![None::<Duration>; inventory.holders.len()];
        for (segment, sized_at) in sizes_read_at(&inventory.segments, &inventory.holders) {
            let may_have_changed = sized_at < inventory.listed.uptime && changed.contains(&segment.id.device);
            let at = if may_have_changed { sized_at } else { sized_at + MAX_SIZE_AGE };
            let due_at = &mut due_at[segment.holders[0] as usize];
            *due_at = Some(due_at.map_or(at, |other| other.min(at)));
        }
        for (holder, due_at) in inventory.holders.iter().zip(due_at) {
            let Some(known) = self.by_process.get_mut(&holder.id) else { continue };
            // An overdue process stays overdue until it is read.
            let overdue = known.sizes_due_at.filter(|&earlier| earlier <= inventory.listed.uptime);
            known.sizes_due_at = due_at.and(overdue).or(due_at);
        }
    }

    /// The processes that may be a custodian or its client, and whose connections must be read.
    pub fn connections_due(
        &self,
        processes: &ProcessTable,
        options: &Options,
        has_folders: bool,
        depth: Depth,
        is_covered: impl Fn(&Process) -> bool,
    ) -> Vec<Request> {
        let runs = |process: &Process, programs: &[String]| programs.iter().any(|program| process.runs(program));
        let servers =
            processes.iter().map(|tracked| &tracked.process).filter(|process| runs(process, &options.servers));
        // The process that started a server stays connected to it, even after `exec`.
        let (servers, first_clients): (Vec<_>, Vec<_>) = servers.map(|server| (server.id, server.parent)).unzip();
        let request = |TrackedProcess { process, cpu, .. }: &TrackedProcess| {
            let (is_server, is_file_server) = (servers.contains(&process.id), runs(process, &options.file_servers));
            let with_mounts = has_folders || is_file_server;
            let request =
                Request { id: process.id, is_server, with_mounts, only_if_threads_differ: false, unchanged: None };
            let holder = self.by_process.get(&process.id).map(|known| known.holder.as_ref());
            let may_map_library = holder.is_some_and(|holder| holder.is_none_or(|holder| holder.libraries != 0));
            let Some((known, cpu_then)) = self.connections.get(&process.id) else {
                let may_be_client = may_map_library || first_clients.contains(&process.id.pid);
                return (is_server || is_file_server || may_be_client).then_some(request);
            };
            let has_new_holdings = holder.flatten().is_some_and(|holder| holder.read_at > known.read_at);
            let lacks_mounts = request.with_mounts && known.mounts.is_none();
            // Whether a custodian has woken is evidence for a verdict, so a custodian is always read.
            let may_be_custodian = is_server || is_file_server || known.termination != Termination::Accepted;
            let unchanged = known.descriptors.clone().filter(|_| cpu.is_some() && cpu == cpu_then);
            let is_thorough = depth == Depth::Thorough;
            // A folder is opened by its path, which may be on any of a process's mounts.
            let must_reread = is_thorough && (has_folders || is_covered(process));
            let is_due = has_new_holdings || lacks_mounts || may_be_custodian || must_reread;
            // `is_covered` goes by the main thread. Another thread may have entered the mount since the last read.
            (is_due || is_thorough && unchanged.is_none()).then_some(Request {
                unchanged,
                only_if_threads_differ: !is_due,
                ..request
            })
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

    /// The connections of the live processes, and of the exited processes that `node` still lists.
    pub fn connections(&mut self, processes: &ProcessTable, node: &Snapshot) -> HashMap<ProcessId, Connections> {
        let exited: Vec<_> = node.exited.iter().map(|exit| exit.process.id).collect();
        self.connections.retain(|id, _| !processes.has_ended(*id) || exited.contains(id));
        let up_to_date = |(&id, (known, cpu)): (_, &(Connections, Option<Duration>))| {
            let unchanged = processes.get(id).filter(|tracked| cpu.is_some() && tracked.cpu == *cpu);
            let valid_at = unchanged.map_or(known.valid_at, |_| known.valid_at.max(processes.read_at));
            let idle_since = unchanged.filter(|_| known.idle_since.is_some()).map(|tracked| tracked.ran_at);
            (id, Connections { valid_at, idle_since, ..known.clone() })
        };
        self.connections.iter().map(up_to_date).collect()
    }
}

/// The segments that no listing shows, each with the uptime at which its size was read. A read of any holder does that.
pub fn sizes_read_at<'a>(
    segments: &'a [Segment],
    holders: &'a [Holder],
) -> impl Iterator<Item = (&'a Segment, Duration)> {
    segments.iter().filter(|segment| !segment.is_listed() && segment.facts.is_some()).filter_map(|segment| {
        Some((segment, segment.holders.iter().map(|&holder| holders[holder as usize].read_at).max()?))
    })
}

fn fds_and_mappings(tracked: &TrackedProcess) -> u64 {
    tracked.process.open_fds.unwrap_or(0) + tracked.process.mappings.unwrap_or(0)
}
