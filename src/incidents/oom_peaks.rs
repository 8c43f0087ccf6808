//! Remembers the recent memory peaks of the node and of each workload. By the time an OOM kill is
//! known, its victim has exited and its cgroup is often gone.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{HashMap, Snapshot, Uid, Usage, WorkloadId};

/// A peak is kept for one or two periods. That covers the delay until a kill is counted.
pub const PERIOD: Duration = Duration::from_secs(8);
/// Readings are slow on a node that is out of memory, so a period also lasts at least this many readings.
const MIN_READINGS_PER_PERIOD: u32 = 3;
/// A period is longer while a kill is pending. It still ends, in case the kills never stop.
const PERIOD_WHILE_PENDING: Duration = Duration::from_secs(80);

#[derive(Clone, Copy)]
pub struct Reading {
    pub usage: Usage,
    pub shared_bytes: Option<u64>,
}

/// The fullest reading of this period, and of the previous period.
#[derive(Default)]
pub struct Peak([Option<Reading>; 2]);

impl Peak {
    pub fn get(&self) -> Option<Reading> {
        let [current, previous] = self.0;
        if ratio(previous) > ratio(current) { previous } else { current.or(previous) }
    }

    pub fn usage(&self) -> Option<Usage> {
        self.get().map(|reading| reading.usage)
    }

    pub fn ratio(&self) -> f64 {
        ratio(self.get())
    }

    fn add(&mut self, usage: Option<Usage>, shared_bytes: Option<u64>) {
        if let Some(usage) = usage.filter(|usage| usage.ratio() >= ratio(self.0[0])) {
            self.0[0] = Some(Reading { usage, shared_bytes });
        }
    }

    fn begin_period(&mut self) {
        self.0 = [None, self.0[0]];
    }
}

fn ratio(reading: Option<Reading>) -> f64 {
    reading.map_or(0.0, |reading| reading.usage.ratio())
}

#[derive(Default)]
pub struct WorkloadMemory {
    pub last_seen: Duration,
    pub uid: Uid,
    pub cgroup: Option<Arc<str>>,
    /// The peak usage of the workload's tightest memory limit. Empty if the workload has no limit.
    pub peak: Peak,
}

#[derive(Default)]
pub struct MemoryPeaks {
    pub node: Peak,
    pub workloads: HashMap<Arc<WorkloadId>, WorkloadMemory>,
    period_began: Duration,
    period_readings: u32,
}

impl MemoryPeaks {
    pub fn observe(&mut self, snapshot: &Snapshot, kill_is_pending: bool) {
        let now = snapshot.time.uptime;
        let period = if kill_is_pending { PERIOD_WHILE_PENDING } else { PERIOD };
        if now >= self.period_began + period && self.period_readings >= MIN_READINGS_PER_PERIOD {
            self.workloads.retain(|_, memory| memory.last_seen >= self.period_began);
            self.workloads.values_mut().for_each(|memory| memory.peak.begin_period());
            self.node.begin_period();
            (self.period_began, self.period_readings) = (now, 0);
        }
        self.period_readings += 1;
        self.node.add(snapshot.node.memory_usage(), snapshot.node.shared_bytes);
        for workload in &snapshot.workloads {
            let memory = self.workloads.entry(workload.id.clone()).or_default();
            (memory.last_seen, memory.uid) = (now, workload.uid);
            if let Some(cgroup) = workload.memory.as_ref().or(workload.tightest.as_ref()) {
                memory.cgroup = Some(cgroup.path.clone());
            }
            if let Some(tightest) = &workload.tightest {
                memory.peak.add(tightest.usage(&snapshot.node), Some(tightest.shared_bytes));
            }
        }
    }

    pub fn of(&self, workload: Option<&Arc<WorkloadId>>) -> Option<&Peak> {
        Some(&self.workloads.get(workload?)?.peak)
    }
}
