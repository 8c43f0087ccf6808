//! Descriptors and mappings are limited for each process, so each process has its own trend: the
//! one that leaks is often not its workload's fullest until shortly before it fails.

use std::sync::Arc;
use std::time::Duration;

use super::trend::{Growth, Trend};
use crate::model::{Process, ProcessId, Resource, Snapshot, Usage};

/// A trend takes 2.5 KiB. Beyond this many, those that have gone longest without a new high make room.
const MAX_TRENDS: usize = 512;
/// A count that wavers by less gets no trend.
const MIN_GAIN: u64 = 2;

pub struct Growing {
    pub resource: Resource,
    pub process: Arc<Process>,
    pub usage: Usage,
    pub growth: Growth,
}

#[derive(Default)]
struct Count {
    /// What it must gain on to get a trend.
    resting: Option<u64>,
    highest: u64,
    highest_at: Duration,
    trend: Option<Box<Trend>>,
}

impl Count {
    fn observe(&mut self, now: Duration, usage: Usage) -> Option<Growth> {
        if usage.used > self.highest {
            (self.highest, self.highest_at) = (usage.used, now);
        }
        if self.trend.is_none() {
            let resting = self.resting.map_or(usage.used, |resting| resting.min(usage.used));
            self.resting = Some(resting);
            if usage.used < resting + MIN_GAIN {
                return None;
            }
            (self.highest, self.highest_at) = (usage.used, now);
        }
        let growth = self.trend.get_or_insert_with(|| Box::new(Trend::new(now, usage.used))).observe(now, usage);
        if growth.is_some() {
            self.highest_at = now;
        }
        growth
    }
}

/// In order of pid, as a snapshot's processes are.
#[derive(Default)]
pub struct ProcessTrends(Vec<(ProcessId, [Count; 2])>);

impl ProcessTrends {
    pub fn observe(&mut self, snapshot: &Snapshot) -> Vec<Growing> {
        let mut known =
            std::mem::replace(&mut self.0, Vec::with_capacity(snapshot.processes.len())).into_iter().peekable();
        let mut growing = Vec::new();
        for process in &snapshot.processes {
            while known.next_if(|(id, _)| *id < process.id).is_some() {}
            let mut counts = known.next_if(|(id, _)| *id == process.id).map(|(_, counts)| counts).unwrap_or_default();
            let usages = [
                (Resource::OpenFds, process.fd_usage()),
                (Resource::Mappings, process.mapping_usage(snapshot.node.max_map_count)),
            ];
            for (count, (resource, usage)) in counts.iter_mut().zip(usages) {
                if let Some(usage) = usage
                    && let Some(growth) = count.observe(snapshot.time.uptime, usage)
                {
                    growing.push(Growing { resource, process: process.clone(), usage, growth });
                }
            }
            self.0.push((process.id, counts));
        }
        self.make_room();
        growing
    }

    fn make_room(&mut self) {
        let counts = self.0.iter_mut().flat_map(|(_, counts)| counts);
        let mut followed: Vec<&mut Count> = counts.filter(|count| count.trend.is_some()).collect();
        if followed.len() > MAX_TRENDS {
            followed.sort_by_key(|count| std::cmp::Reverse(count.highest_at));
            for count in &mut followed[MAX_TRENDS..] {
                **count = Count::default();
            }
        }
    }
}
