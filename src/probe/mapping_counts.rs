//! Keeps mapping counts current between inventories.
//!
//! /proc has no count, and reading a process's mappings takes over a microsecond each. But a new
//! mapping adds at least a page of virtual size, which is free to watch. So a process is counted
//! again when that size reaches a new high, which a DataLoader's sawtooth soon stops doing.

use std::sync::Arc;
use std::time::Duration;

use super::guard::Guard;
use super::pacing::Allowance;
use super::proc::ProcessFolder;
use super::processes::{Processes, Tracked};
use super::sys;
use crate::model::ProcessId;

/// A storm of new or growing processes takes no more than this from each second.
const CPU_EACH_TICK: Duration = Duration::from_millis(30);
/// One huge process takes no more than a tenth of a core.
const REST_PER_COST: u32 = 10;
/// An old high must not hide new growth beneath it for longer than this.
const HIGH_KEPT_FOR: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct CountHistory {
    counted_at: Option<Duration>,
    cost: Duration,
    virtual_bytes: u64,
    high_bytes: u64,
    high_at: Duration,
    growing: bool,
}

impl Tracked {
    /// Notes a count, or that it was denied.
    pub fn record_mappings(&mut self, count: Option<u64>, cost: Duration, now: Duration) {
        let (history, process) = (&mut self.counts, Arc::make_mut(&mut self.process));
        history.growing = process.mappings.is_some_and(|earlier| count > Some(earlier + 16));
        (history.counted_at, history.cost, history.virtual_bytes) = (Some(now), cost, process.virtual_bytes);
        if process.virtual_bytes > history.high_bytes || now > history.high_at + HIGH_KEPT_FOR {
            (history.high_bytes, history.high_at) = (process.virtual_bytes, now);
        }
        process.mappings = count;
    }

    /// Lower is sooner; `None` needs no count.
    fn recount_rank(&self, max_map_count: u64, now: Duration) -> Option<(u8, Duration)> {
        if self.marks.is_some() {
            return None;
        }
        let (history, size) = (&self.counts, self.process.virtual_bytes);
        let Some(counted_at) = history.counted_at else { return Some((2, self.process.id.started())) };
        let count = self.process.mappings?;
        if size == history.virtual_bytes || now < counted_at + history.cost * REST_PER_COST {
            return None;
        }
        let high = if now > history.high_at + HIGH_KEPT_FOR { history.virtual_bytes } else { history.high_bytes };
        let room_for_more = size.saturating_sub(high) / rustix::param::page_size() as u64 >= 32;
        let rank = if history.growing || count >= max_map_count / 2 { 0 } else { room_for_more.then_some(1)? };
        Some((rank, counted_at))
    }
}

pub fn recount(processes: &mut Processes, max_map_count: Option<u64>, guard: &mut Guard<ProcessId>) {
    let now = sys::now().uptime;
    let rank =
        |tracked: &Tracked| Some((tracked.recount_rank(max_map_count.unwrap_or(u64::MAX), now)?, tracked.process.id));
    let mut due: Vec<_> = processes.tracked.values().filter_map(rank).collect();
    due.sort_unstable();

    let allowance = Allowance::new(CPU_EACH_TICK);
    let count = move |id| allowance.spend(false, || ProcessFolder::open_exactly(id)?.count_mappings());
    for (id, result) in guard.run(due.into_iter().map(|(_, id)| (id, id)), count) {
        if let (Some(Some((count, cost))), Some(tracked)) = (result, processes.get_mut(id)) {
            tracked.record_mappings(count.ok(), cost, now);
        }
    }
}
