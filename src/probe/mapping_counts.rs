//! Keeps mapping counts current between inventories.
//!
//! /proc has no count, and reading a process's mappings takes over a microsecond each. But a new
//! mapping adds at least a page of virtual size, which is free to watch. So a process is counted
//! again when that size reaches a new high, which a DataLoader's sawtooth soon stops doing.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::node_reader::NodeReader;
use super::pacing::Allowance;
use super::proc::ProcessFolder;
use super::processes::{Processes, Tracked};
use super::{lock, sys};
use crate::model::{HashSet, ProcessId};

/// A storm of new or growing processes takes no more than this from each second.
const CPU_EACH_TICK: Duration = Duration::from_millis(30);
/// A count that takes longer goes on by itself, and shows in a later tick.
const WAIT_EACH_TICK: Duration = Duration::from_millis(300);
/// Each of those keeps a thread, for ever if its process hangs.
const MAX_UNFINISHED: usize = 512;
/// One huge process takes no more than a tenth of a core.
const REST_PER_COST: u32 = 10;
/// An old high must not hide new growth beneath it for longer than this.
const HIGH_KEPT_FOR: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct CountHistory {
    last: Option<MappingCount>,
    high_bytes: u64,
    high_at: Duration,
    growing: bool,
}

/// A count, and the process as it was just before.
#[derive(Clone, Copy)]
pub struct MappingCount {
    id: ProcessId,
    /// `None` if it was denied.
    count: Option<u64>,
    cost: Duration,
    at: Duration,
    cpu: Option<Duration>,
    virtual_bytes: u64,
}

impl MappingCount {
    pub fn new(tracked: &Tracked, count: Option<u64>, cost: Duration, at: Duration) -> Self {
        Self { id: tracked.process.id, count, cost, at, cpu: tracked.cpu, virtual_bytes: tracked.process.virtual_bytes }
    }

    /// Does nothing where BPF or another count has a newer figure.
    pub fn record(self, processes: &mut Processes) {
        let is_older = |tracked: &&mut Tracked| tracked.counts.last.is_none_or(|last| last.at <= self.at);
        let Some(tracked) = processes.get_mut(self.id).filter(|tracked| tracked.marks.is_none()).filter(is_older)
        else {
            return;
        };
        let (history, process) = (&mut tracked.counts, Arc::make_mut(&mut tracked.process));
        history.growing = process.mappings.is_some_and(|earlier| self.count > Some(earlier + 16));
        if self.virtual_bytes > history.high_bytes || self.at > history.high_at + HIGH_KEPT_FOR {
            (history.high_bytes, history.high_at) = (self.virtual_bytes, self.at);
        }
        (history.last, process.mappings) = (Some(self), self.count);
    }
}

impl Tracked {
    /// When its mappings were counted, if it has run since and so may have changed them.
    pub fn mappings_stale_since(&self) -> Option<Duration> {
        let last = self.counts.last.filter(|last| self.marks.is_none() && last.count.is_some())?;
        (last.cpu.is_none() || last.cpu != self.cpu).then_some(last.at)
    }

    /// Lower is sooner; `None` needs no count.
    fn recount_rank(&self, max_map_count: u64, now: Duration) -> Option<(u8, Duration)> {
        if self.marks.is_some() {
            return None;
        }
        let (history, size) = (&self.counts, self.process.virtual_bytes);
        let Some(last) = history.last else { return Some((2, self.process.id.started())) };
        let count = self.process.mappings?;
        if size == last.virtual_bytes || now < last.at + last.cost * REST_PER_COST {
            return None;
        }
        let high = if now > history.high_at + HIGH_KEPT_FOR { last.virtual_bytes } else { history.high_bytes };
        let room_for_more = size.saturating_sub(high) / rustix::param::page_size() as u64 >= 32;
        let rank = if history.growing || count >= max_map_count / 2 { 0 } else { room_for_more.then_some(1)? };
        Some((rank, last.at))
    }
}

pub struct MappingCounter {
    unfinished: Arc<Mutex<HashSet<ProcessId>>>,
    results: (Sender<MappingCount>, Receiver<MappingCount>),
}

impl MappingCounter {
    pub fn new() -> Self {
        Self { unfinished: Arc::default(), results: mpsc::channel() }
    }

    /// Returns the CPU time of the counts that have finished.
    pub fn recount(&self, node: &Mutex<NodeReader>) -> Duration {
        let due = self.due(&lock(node));
        if !due.is_empty() && lock(&self.unfinished).len() < MAX_UNFINISHED {
            let (unfinished, results) = (self.unfinished.clone(), self.results.0.clone());
            let (finished, wait) = mpsc::channel::<()>();
            let _ = std::thread::Builder::new().name("count".into()).spawn(move || {
                count_in_turn(due, &unfinished, &results);
                drop(finished);
            });
            let _ = wait.recv_timeout(WAIT_EACH_TICK);
        }
        let processes = &mut lock(node).processes;
        self.results.1.try_iter().inspect(|count| count.record(processes)).map(|count| count.cost).sum()
    }

    fn due(&self, node: &NodeReader) -> Vec<MappingCount> {
        let (now, unfinished) = (sys::now().uptime, lock(&self.unfinished));
        let ranked = node.processes.tracked.values().filter_map(|tracked| {
            let rank = tracked.recount_rank(node.node.max_map_count.unwrap_or(u64::MAX), now)?;
            Some((rank, MappingCount::new(tracked, None, Duration::ZERO, now)))
        });
        let mut due: Vec<_> = ranked.filter(|(_, count)| !unfinished.contains(&count.id)).collect();
        due.sort_by_key(|&(rank, _)| rank);
        due.into_iter().map(|(_, count)| count).collect()
    }
}

fn count_in_turn(due: Vec<MappingCount>, unfinished: &Mutex<HashSet<ProcessId>>, results: &Sender<MappingCount>) {
    let (allowance, began) = (Allowance::new(CPU_EACH_TICK), Instant::now());
    for before in due.into_iter().take_while(|_| began.elapsed() < WAIT_EACH_TICK) {
        lock(unfinished).insert(before.id);
        let counted = allowance.spend(false, || ProcessFolder::open_exactly(before.id)?.count_mappings());
        counted.map(|(count, cost)| results.send(MappingCount { count: count.ok(), cost, ..before }));
        lock(unfinished).remove(&before.id);
    }
}
