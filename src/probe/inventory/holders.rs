//! What every process was last seen to hold, and which of them to read next.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use super::holdings::Round;
use crate::model::{BlindSpot, BlindSpots, HashMap, Holder, ProcessId, Segment, SegmentId};
use crate::probe::guard::Guard;
use crate::probe::pacing::{Allowance, Demand, LAST_CHANCE_AGE};
use crate::probe::processes::{Processes, Tracked};
use crate::probe::sys;

/// A process that is growing or near a limit is read this many times as often as the rest.
const URGENCY: u32 = 8;

#[derive(Default)]
pub struct Holders {
    pub known: BTreeMap<ProcessId, Known>,
    /// The segments that only their holders show.
    pub unnamed: HashMap<SegmentId, Segment>,
    pub guard: Guard<ProcessId>,
}

#[derive(Default)]
pub struct Known {
    /// `None` where the process may not be read.
    pub holder: Option<Holder>,
    pub segments: Vec<SegmentId>,
    /// The process's CPU time before it was read. `None` makes it due again.
    pub cpu: Option<Duration>,
    read_at: Duration,
    cost: Duration,
    /// Its descriptors and mappings then.
    handles: u64,
    pub left_out: u64,
}

impl Known {
    fn is_current(&self, tracked: &Tracked) -> bool {
        self.cpu.is_some() && self.cpu == tracked.cpu
    }

    fn urgency(&self, tracked: &Tracked, max_map_count: Option<u64>) -> u32 {
        let grown = handles(tracked) > self.handles + self.handles / 20 + 16;
        if grown || tracked.process.nearest_limit_ratio(max_map_count) >= 0.5 { URGENCY } else { 1 }
    }
}

impl Holders {
    /// Makes the processes read since `uptime` due again.
    pub fn distrust_since(&mut self, uptime: Duration) {
        self.known.values_mut().filter(|known| known.read_at >= uptime).for_each(|known| known.cpu = None);
    }

    /// The work that is waiting, going by what each process cost the last time.
    pub fn demand(&self, processes: &Processes, max_map_count: Option<u64>) -> Demand {
        let mut demand = Demand::default();
        for tracked in processes.tracked.values() {
            let (cost, urgency) = match self.known.get(&tracked.process.id) {
                Some(known) if known.is_current(tracked) => continue,
                Some(known) => (known.cost, known.urgency(tracked, max_map_count)),
                None => (Duration::from_micros(100 + handles(tracked)), URGENCY),
            };
            demand.backlog += cost;
            demand.by_urgency += cost * urgency;
        }
        demand
    }

    /// Reads the processes that have run since they were last read, most overdue first, until the
    /// allowance is spent. Returns how many did not answer.
    pub fn refresh(&mut self, processes: &mut Processes, round: &Arc<Round>, choice: Choice) -> u64 {
        let now = sys::now().uptime;
        self.known.retain(|&id, _| processes.get(id).is_some());
        let mut due = Vec::new();
        for tracked in processes.tracked.values() {
            let overdue = match self.known.get_mut(&tracked.process.id) {
                None => Duration::MAX,
                Some(known) if known.is_current(tracked) => {
                    known.holder.iter_mut().for_each(|holder| holder.true_at = now);
                    continue;
                }
                Some(_) if choice.only_new => continue,
                Some(known) => (now - known.read_at) * known.urgency(tracked, choice.max_map_count),
            };
            due.push((overdue, tracked.process.parent, tracked.process.id, tracked.process.ipc_namespace));
        }
        // Siblings in a row, since they have the most descriptors in common.
        due.sort_by_key(|&(overdue, parent, ..)| (std::cmp::Reverse(overdue), parent));

        let (round, allowance) = (round.clone(), choice.allowance);
        let jobs = due.into_iter().map(|(_, _, id, ipc_namespace)| {
            let known = self.known.get(&id);
            let is_last_chance = known.is_some_and(|known| now >= known.read_at + LAST_CHANCE_AGE);
            (id, (id, ipc_namespace, known.map_or(0, |known| known.segments.len()), is_last_chance))
        });
        let read = move |(id, ipc_namespace, held_before, is_last_chance)| {
            allowance.spend(is_last_chance, || round.read(id, ipc_namespace, held_before))
        };
        let mut stuck = 0;
        for (id, result) in self.guard.run(jobs, read) {
            let Some(tracked) = processes.get_mut(id) else { continue };
            let mut known = Known { cpu: tracked.cpu, read_at: now, ..Known::default() };
            match result {
                Some(None) => continue,
                Some(Some((Ok(holdings), cost))) => {
                    tracked.record_mappings(Some(holdings.mappings), cost, now);
                    known.holder = Some(Holder {
                        id,
                        workload: tracked.process.workload.clone(),
                        shm_fds: holdings.shm_fds,
                        shm_mappings: holdings.shm_mappings,
                        libraries: holdings.libraries,
                        true_at: now,
                    });
                    (known.segments, known.left_out, known.cost) = (holdings.segments, holdings.left_out, cost);
                    self.unnamed.extend(holdings.described.into_iter().map(|segment| (segment.id, segment)));
                }
                Some(Some((Err(error), _))) if sys::is_gone(&error) => {
                    self.known.remove(&id);
                    continue;
                }
                Some(Some((Err(error), cost))) if error.kind() == ErrorKind::PermissionDenied => {
                    tracked.record_mappings(None, cost, now);
                }
                _ => {
                    stuck += 1;
                    continue;
                }
            }
            self.known.insert(id, Known { handles: handles(tracked), ..known });
        }
        stuck
    }

    pub fn blind_spots(&self) -> BlindSpots {
        let mut spots = BlindSpots::default();
        for known in self.known.values() {
            spots.add(BlindSpot::DeniedProcesses, known.holder.is_none().into());
            spots.add(BlindSpot::UnlistedFiles, known.left_out);
        }
        spots
    }
}

/// Which processes a refresh reads.
pub struct Choice {
    pub allowance: Allowance,
    pub only_new: bool,
    pub max_map_count: Option<u64>,
}

fn handles(tracked: &Tracked) -> u64 {
    tracked.process.open_fds.unwrap_or(0) + tracked.process.mappings.unwrap_or(0)
}
