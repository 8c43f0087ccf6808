//! Follows the descriptors and mappings of each process, since those limits apply per process. All are followed,
//! because another process of the workload is often nearer its limit until just before the leaking one fails.

use std::sync::Arc;
use std::time::Duration;

use super::limit_status::{History, resource_of};
use super::recent::Recent;
use super::trend::{Growth, Trend};
use crate::model::{HashMap, Process, ProcessId, Resource, Snapshot, Usage};

/// A trend needs up to 3 KiB. Above this many, those that have gone longest without growth or a new high are dropped.
const MAX_TRENDS: usize = 512;
/// A count gets a trend once it has risen this much, so that opening one file now and then costs nothing.
const MIN_GAIN: u64 = 2;
/// How long a history outlives its process. A process often exits as soon as it reaches a limit, and its incident,
/// which includes the history, is recorded up to about ten seconds later.
const KEEP_HISTORY_FOR: Duration = Duration::from_secs(20);

pub struct GrowingProcess {
    pub resource: Resource,
    pub process: Arc<Process>,
    pub usage: Usage,
    pub growth: Growth,
}

/// The state of one process's descriptor count or mapping count.
#[derive(Default)]
struct Count {
    /// The lowest reading before the count got a trend.
    baseline: Option<u64>,
    highest: u64,
    /// The uptime at which the count last reached a new high or was found to be growing.
    highest_at: Duration,
    trend: Option<Box<Trend>>,
}

impl Count {
    fn observe(&mut self, now: Duration, usage: Usage) -> Option<Growth> {
        if usage.used > self.highest {
            (self.highest, self.highest_at) = (usage.used, now);
        }
        if self.trend.is_none() {
            let baseline = self.baseline.map_or(usage.used, |baseline| baseline.min(usage.used));
            self.baseline = Some(baseline);
            if usage.used < baseline + MIN_GAIN {
                return None;
            }
            (self.highest, self.highest_at) = (usage.used, now);
        }
        let trend = self.trend.get_or_insert_with(|| Box::new(Trend::new(now.as_secs_f64(), usage.used)));
        let growth = trend.observe(now.as_secs_f64(), usage).filter(|growth| !growth.is_repeat);
        if growth.is_some() {
            self.highest_at = now;
        }
        growth
    }
}

#[derive(Default)]
pub struct ProcessTrends {
    /// In order of pid, as a snapshot's processes are.
    counts: Vec<(ProcessId, [Count; 2])>,
    /// The uptime of the last reading, and the recent readings. To bound memory, only counts with a trend are recorded.
    histories: HashMap<(ProcessId, Resource), (Duration, Recent)>,
}

impl ProcessTrends {
    pub fn observe(&mut self, snapshot: &Snapshot) -> Vec<GrowingProcess> {
        let now = snapshot.time.uptime;
        let mut known =
            std::mem::replace(&mut self.counts, Vec::with_capacity(snapshot.processes.len())).into_iter().peekable();
        let mut growing = Vec::new();
        for process in &snapshot.processes {
            while known.next_if(|(id, _)| *id < process.id).is_some() {}
            let mut counts = known.next_if(|(id, _)| *id == process.id).map(|(_, counts)| counts).unwrap_or_default();
            let usages = [
                (Resource::OpenFds, process.fd_usage()),
                (Resource::Mappings, process.mapping_usage(snapshot.node.max_map_count)),
            ];
            for (count, (resource, usage)) in counts.iter_mut().zip(usages) {
                let Some(usage) = usage else { continue };
                if let Some(growth) = count.observe(now, usage) {
                    growing.push(GrowingProcess { resource, process: process.clone(), usage, growth });
                }
                if count.trend.is_some() {
                    let (read_at, recent) = self.histories.entry((process.id, resource)).or_default();
                    *read_at = now;
                    recent.add(now, usage);
                }
            }
            self.counts.push((process.id, counts));
        }
        // A limit hit shows that usage reached the limit between two readings, so add that point to the history.
        for hit in &snapshot.limit_hits {
            if let (Some(resource), Some(Usage { limit, .. })) = (resource_of(hit.cause), hit.usage)
                && let Some((_, recent)) = self.histories.get_mut(&(hit.process, resource))
            {
                recent.add(now, Usage { used: limit, limit });
            }
        }
        self.histories.retain(|_, (read_at, _)| now < *read_at + KEEP_HISTORY_FOR);
        self.drop_excess_trends();
        growing
    }

    pub fn history(&self, process: ProcessId, resource: Resource) -> Option<History> {
        Some(self.histories.get(&(process, resource))?.1.history())
    }

    fn drop_excess_trends(&mut self) {
        let counts = self.counts.iter_mut().flat_map(|(_, counts)| counts);
        let mut with_trend: Vec<&mut Count> = counts.filter(|count| count.trend.is_some()).collect();
        if with_trend.len() > MAX_TRENDS {
            with_trend.sort_by_key(|count| std::cmp::Reverse(count.highest_at));
            for count in &mut with_trend[MAX_TRENDS..] {
                **count = Count::default();
            }
        }
    }
}
