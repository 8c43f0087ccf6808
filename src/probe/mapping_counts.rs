//! Decides when to count a process's mappings again. Only the /proc probe needs this.
//!
//! /proc has no count, and reading a process's mappings costs over a microsecond for each. But a new
//! mapping adds at least a page to the virtual size, which is cheap to watch. So a process is counted
//! again when its virtual size reaches a new peak. A DataLoader's size rises and falls,
//! so it soon stops making new peaks.

use std::time::Duration;

use crate::model::{Process, ProcessId};

/// The next count waits this many times the last count's cost, so one process uses at most a tenth of a core.
const WAIT_PER_COST: u32 = 10;
/// Forget a peak after this long, so that it does not hide new growth beneath it.
const PEAK_KEPT_FOR: Duration = Duration::from_secs(20);
/// A process that gained more mappings than this between two counts is growing. Smaller changes are noise.
const MIN_GROWTH: u64 = 16;
/// The virtual size must pass its peak by this much. Each page can be at most one new mapping.
const MIN_NEW_PAGES: u64 = 32;

/// A count of mappings, with the process's state just before the count.
#[derive(Clone, Copy)]
pub struct MappingCount {
    pub id: ProcessId,
    /// `None` if permission was denied.
    pub count: Option<u64>,
    pub cost: Duration,
    pub at: Duration,
    pub cpu: Option<Duration>,
    pub virtual_bytes: u64,
}

#[derive(Clone, Default)]
pub struct CountHistory {
    last: Option<MappingCount>,
    peak_bytes: u64,
    peak_at: Duration,
    growing: bool,
}

impl CountHistory {
    /// Stores a count and returns true, unless a newer count is stored. `earlier` is the process's current figure.
    pub fn record(&mut self, new: MappingCount, earlier: Option<u64>) -> bool {
        if self.last.is_some_and(|last| last.at > new.at) {
            return false;
        }
        self.growing = earlier.is_some_and(|earlier| new.count > Some(earlier + MIN_GROWTH));
        if new.virtual_bytes > self.peak_bytes || new.at > self.peak_at + PEAK_KEPT_FOR {
            (self.peak_bytes, self.peak_at) = (new.virtual_bytes, new.at);
        }
        self.last = Some(new);
        true
    }

    /// The uptime of the last count, if the process has run since. `cpu` is its CPU time now.
    pub fn stale_since(&self, cpu: Option<Duration>) -> Option<Duration> {
        let last = self.last.filter(|last| last.count.is_some())?;
        (last.cpu.is_none() || last.cpu != cpu).then_some(last.at)
    }

    /// The process's place in the queue for a count, lowest first. `None` if no count is due. `cpu` is its CPU time now.
    pub fn recount_rank(
        &self,
        process: &Process,
        cpu: Option<Duration>,
        max_map_count: u64,
        now: Duration,
    ) -> Option<(u8, Duration)> {
        let Some(last) = self.last else { return Some((2, process.id.started())) };
        self.stale_since(cpu)?;
        let (count, size) = (process.mappings?, process.virtual_bytes);
        if size == last.virtual_bytes || now < last.at + last.cost * WAIT_PER_COST {
            return None;
        }
        let peak = if now > self.peak_at + PEAK_KEPT_FOR { last.virtual_bytes } else { self.peak_bytes };
        let has_new_peak = size.saturating_sub(peak) / rustix::param::page_size() as u64 >= MIN_NEW_PAGES;
        let rank = if self.growing || count >= max_map_count / 2 { 0 } else { has_new_peak.then_some(1)? };
        Some((rank, last.at))
    }
}
