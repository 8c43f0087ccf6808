//! Chooses the processes that get their own metric series.
//!
//! Each new pid is a new series in Prometheus, and a DataLoader replaces its workers every epoch. Three rules limit
//! that churn:
//!
//! - A chosen process stays until it exits or a clearly higher score displaces it.
//! - If earlier members of its `Family` exited soon, a process must live twice as long, unless it is near a limit.
//! - New processes are admitted at a limited rate.

use std::sync::Arc;
use std::time::Duration;

use super::Analysis;
use crate::model::{HashMap, Process, ProcessId, WorkloadId};

/// A process that uses this fraction of a limit is ranked by that fraction, not by its bytes.
const NEAR_LIMIT_RATIO: f64 = 0.5;
/// To displace a chosen process, a new one needs this many times the bytes, or a usage ratio higher by this margin.
/// This keeps two similar processes from swapping places repeatedly.
const DISPLACING_BYTES_FACTOR: f64 = 2.0;
const DISPLACING_RATIO_MARGIN: f64 = 0.1;
/// One admission is added per interval, so after an initial burst at most 60 new processes an hour get series.
const ADMISSION_INTERVAL: Duration = Duration::from_secs(60);
/// A process that lives longer than this causes no churn. An inactive family is also forgotten after this long.
const MAX_SHORT_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct TopProcesses {
    chosen: HashMap<ProcessId, Arc<Process>>,
    /// For each family whose chosen members exited soon: their longest lifetime, and when the family was last seen.
    short_lived: HashMap<Family, (Duration, Duration)>,
    /// How many processes may be admitted now.
    admissions: f64,
    updated_at: Option<Duration>,
}

/// Workers of successive epochs have the same workload, parent and command.
#[derive(PartialEq, Eq, Hash)]
struct Family(Arc<WorkloadId>, u32, Arc<str>);

impl Family {
    fn of(process: &Process) -> Self {
        Self(process.workload.clone(), process.parent, process.command.clone())
    }
}

/// Being near a limit outranks any size.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Score {
    Bytes(f64),
    Ratio(f64),
}

impl Score {
    fn displaces(self, other: Self) -> bool {
        match (self, other) {
            (Self::Bytes(new), Self::Bytes(old)) => new > old * DISPLACING_BYTES_FACTOR,
            (Self::Ratio(new), Self::Ratio(old)) => new > old + DISPLACING_RATIO_MARGIN,
            _ => self > other,
        }
    }
}

impl TopProcesses {
    /// Returns at most `max_processes` processes, in order of pid.
    pub fn update(&mut self, analysis: &Analysis, max_processes: usize) -> Vec<ProcessId> {
        let (snapshot, now) = (&analysis.snapshot, analysis.snapshot.time.uptime);
        let elapsed = self.updated_at.replace(now).map_or(Duration::MAX, |earlier| now.saturating_sub(earlier));
        self.admissions =
            (self.admissions + elapsed.div_duration_f64(ADMISSION_INTERVAL)).min(2.0 * max_processes as f64);
        self.record_exits(analysis);

        let (mut chosen, mut newcomers) = (Vec::new(), Vec::new());
        for (process, share) in analysis.processes_with_shares() {
            let ratio = process.nearest_limit_ratio(snapshot.node.max_map_count);
            let score = if ratio >= NEAR_LIMIT_RATIO { Score::Ratio(ratio) } else { Score::Bytes(share.bytes as f64) };
            if self.chosen.contains_key(&process.id) {
                chosen.push((score, process));
            } else if ratio >= NEAR_LIMIT_RATIO || (share.segments > 0 && self.has_outlived_family(process, now)) {
                newcomers.push((score, process));
            }
        }
        // On a tie the older process comes first, so a job ranks above its workers.
        let best_first = |list: &mut Vec<(Score, &Arc<Process>)>| {
            list.sort_by(|a, b| {
                b.0.partial_cmp(&a.0)
                    .unwrap_or(std::cmp::Ordering::Equal)
                    .then(a.1.id.start_ticks.cmp(&b.1.id.start_ticks))
            });
        };
        best_first(&mut newcomers);
        best_first(&mut chosen);
        chosen.truncate(max_processes);
        for (score, process) in newcomers {
            // Some admissions are reserved for processes near a limit.
            let reserved = if matches!(score, Score::Ratio(_)) { 0.0 } else { max_processes as f64 / 2.0 };
            let has_slot =
                chosen.len() < max_processes || chosen.last().is_some_and(|&(weakest, _)| score.displaces(weakest));
            if !has_slot || self.admissions < reserved + 1.0 {
                break;
            }
            self.admissions -= 1.0;
            chosen.push((score, process));
            best_first(&mut chosen);
            chosen.truncate(max_processes);
        }
        self.chosen = chosen.into_iter().map(|(_, process)| (process.id, process.clone())).collect();
        let mut ids: Vec<_> = self.chosen.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    fn record_exits(&mut self, analysis: &Analysis) {
        let now = analysis.snapshot.time.uptime;
        self.short_lived.retain(|_, &mut (_, last_seen)| now < last_seen + MAX_SHORT_LIFETIME);
        for process in self.chosen.values().filter(|process| analysis.snapshot.process(process.id).is_none()) {
            let life = now.saturating_sub(process.id.started());
            if life < MAX_SHORT_LIFETIME {
                let longest = self.short_lived.entry(Family::of(process)).or_default();
                *longest = (longest.0.max(life), now);
            }
        }
    }

    fn has_outlived_family(&mut self, process: &Process, now: Duration) -> bool {
        let Some((life, last_seen)) = self.short_lived.get_mut(&Family::of(process)) else { return true };
        *last_seen = now;
        now.saturating_sub(process.id.started()) > *life * 2 + Duration::from_secs(5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::verdicts::simulated_node::SimulatedNode;
    use crate::model::HashSet;

    /// Simulates a job whose workers hold more than its main process and are replaced every 30 seconds. With
    /// `unique_commands`, no two workers are of the same family.
    fn pids_shown_in_an_hour(workers: usize, unique_commands: bool) -> usize {
        let (mut node, mut top_processes, mut shown) =
            (SimulatedNode::new(), TopProcesses::default(), HashSet::default());
        let job = node.start("python");
        node.create(job, "model");
        for epoch in 0..120 {
            let start = |worker| {
                let pid = node.start(&if unique_commands { format!("w{epoch}-{worker}") } else { "worker".into() });
                node.create(pid, &format!("batch-{worker}-a"));
                node.create(pid, &format!("batch-{worker}-b"));
                pid
            };
            let pids: Vec<_> = (0..workers).map(start).collect();
            for _ in 0..3 {
                node.advance(10);
                shown.extend(top_processes.update(&node.analyse(), 20));
            }
            pids.into_iter().for_each(|pid| node.exit(pid));
            node.files.truncate(1);
        }
        assert!(top_processes.chosen.keys().any(|id| id.pid == job), "the job itself lost its place");
        shown.len()
    }

    #[test]
    fn respawned_workers_are_shown_once() {
        assert_eq!(pids_shown_in_an_hour(8, false), 9);
    }

    #[test]
    fn admissions_are_rate_limited() {
        assert!(pids_shown_in_an_hour(8, true) <= 30 + 60);
    }

    #[test]
    fn a_process_near_its_limit_displaces_the_largest() {
        let (mut node, mut top_processes) = (SimulatedNode::new(), TopProcesses::default());
        let (large, leaking) = (node.start("large"), node.start("leaking"));
        node.create(large, "model");
        assert_eq!(top_processes.update(&node.analyse(), 1)[0].pid, large);
        (node.process(leaking).open_fds, node.process(leaking).open_fds_limit) = (Some(900), Some(1024));
        assert_eq!(top_processes.update(&node.analyse(), 1)[0].pid, leaking);
    }
}
