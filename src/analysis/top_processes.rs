//! Chooses the processes that get series of their own.
//!
//! Each new pid is a new series in Prometheus, and a DataLoader replaces its workers every epoch.
//! So a chosen process keeps its place, a process whose forerunners were short-lived has to outlive
//! them first, and admissions are rationed. A process near a limit needs only the ration.

use std::sync::Arc;
use std::time::Duration;

use super::Analysis;
use crate::model::{HashMap, Process, ProcessId, WorkloadId};

const NEAR_A_LIMIT: f64 = 0.5;
/// A newcomer must be this many times as large as the process that it displaces.
const CLEARLY_LARGER: f64 = 2.0;
const ONE_ADMISSION_EVERY: Duration = Duration::from_secs(60);
/// A process that lived longer is no source of churn, and a family is forgotten after as long.
const SHORT_LIFE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct TopProcesses {
    chosen: HashMap<ProcessId, Arc<Process>>,
    /// For each family with a chosen member that died young: its longest such life, and when.
    short_lived: HashMap<Family, (Duration, Duration)>,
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
enum Claim {
    Bytes(f64),
    Ratio(f64),
}

impl Claim {
    fn displaces(self, other: Self) -> bool {
        match (self, other) {
            (Self::Bytes(new), Self::Bytes(old)) => new > old * CLEARLY_LARGER,
            (Self::Ratio(new), Self::Ratio(old)) => new > old + 0.1,
            _ => self > other,
        }
    }
}

impl TopProcesses {
    /// At most `places` processes, in order of pid.
    pub fn update(&mut self, analysis: &Analysis, places: usize) -> Vec<ProcessId> {
        let (snapshot, now) = (&analysis.snapshot, analysis.snapshot.time.uptime);
        let elapsed = self.updated_at.replace(now).map_or(Duration::MAX, |earlier| now.saturating_sub(earlier));
        self.admissions = (self.admissions + elapsed.div_duration_f64(ONE_ADMISSION_EVERY)).min(2.0 * places as f64);
        self.note_deaths(analysis);

        let (mut chosen, mut newcomers) = (Vec::new(), Vec::new());
        for process in &snapshot.processes {
            let ratio = process.nearest_limit_ratio(snapshot.node.max_map_count);
            let share = analysis.share_of_process(process.id).unwrap_or_default();
            let claim = if ratio >= NEAR_A_LIMIT { Claim::Ratio(ratio) } else { Claim::Bytes(share.bytes as f64) };
            if self.chosen.contains_key(&process.id) {
                chosen.push((claim, process));
            } else if ratio >= NEAR_A_LIMIT || (share.segments > 0 && self.outlived_forerunners(process, now)) {
                newcomers.push((claim, process));
            }
        }
        // Among equals the older process comes first, which is the job rather than its workers.
        let best_first = |list: &mut Vec<(Claim, &Arc<Process>)>| {
            list.sort_by(|a, b| {
                b.0.partial_cmp(&a.0)
                    .unwrap_or(std::cmp::Ordering::Equal)
                    .then(a.1.id.start_ticks.cmp(&b.1.id.start_ticks))
            });
        };
        best_first(&mut newcomers);
        best_first(&mut chosen);
        chosen.truncate(places);
        for (claim, process) in newcomers {
            // Half of the ration is saved for processes near a limit.
            let saved = if matches!(claim, Claim::Ratio(_)) { 0.0 } else { places as f64 / 2.0 };
            let has_place =
                chosen.len() < places || chosen.last().is_some_and(|&(weakest, _)| claim.displaces(weakest));
            if !has_place || self.admissions < saved + 1.0 {
                break;
            }
            self.admissions -= 1.0;
            chosen.push((claim, process));
            best_first(&mut chosen);
            chosen.truncate(places);
        }
        self.chosen = chosen.into_iter().map(|(_, process)| (process.id, process.clone())).collect();
        let mut ids: Vec<_> = self.chosen.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    fn note_deaths(&mut self, analysis: &Analysis) {
        let now = analysis.snapshot.time.uptime;
        self.short_lived.retain(|_, &mut (_, noted)| now < noted + SHORT_LIFE);
        for process in self.chosen.values().filter(|process| analysis.snapshot.process(process.id).is_none()) {
            let life = now.saturating_sub(process.id.started());
            if life < SHORT_LIFE {
                let longest = self.short_lived.entry(Family::of(process)).or_default();
                *longest = (longest.0.max(life), now);
            }
        }
    }

    fn outlived_forerunners(&mut self, process: &Process, now: Duration) -> bool {
        let Some((life, noted)) = self.short_lived.get_mut(&Family::of(process)) else { return true };
        *noted = now;
        now.saturating_sub(process.id.started()) > *life * 2 + Duration::from_secs(5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::verdicts::simulated_node::SimulatedNode;
    use crate::model::HashSet;

    /// A job whose `workers` hold more than it does and are replaced every 30 seconds. With
    /// `disguised`, no two workers look related.
    fn pids_shown_in_an_hour(workers: usize, disguised: bool) -> usize {
        let (mut node, mut top_processes, mut shown) =
            (SimulatedNode::new(), TopProcesses::default(), HashSet::default());
        let job = node.start("python");
        node.create(job, "model");
        for epoch in 0..120 {
            let start = |worker| {
                let pid = node.start(&if disguised { format!("w{epoch}-{worker}") } else { "worker".into() });
                node.create(pid, &format!("batch-{worker}-a"));
                node.create(pid, &format!("batch-{worker}-b"));
                pid
            };
            let pids: Vec<_> = (0..workers).map(start).collect();
            for _ in 0..3 {
                node.pass(10);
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
    fn any_churn_is_rationed() {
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
