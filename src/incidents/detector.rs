//! Finds incidents in successive snapshots. Reads neither the kernel nor the clock.

use std::time::Duration;

use super::limits::LimitDetector;
use super::oom_kills::OomDetector;
use super::record::Incident;
use crate::forecast::{Forecaster, LimitStatus};
use crate::model::{Cause, Device, HashMap, ProcessId, ResourceUser, Snapshot};

/// A process that hits the same limit again within this time is retrying, which is not a new incident.
const RETRY_WINDOW: Duration = Duration::from_secs(60);
/// Above this many recent refusals, those of processes that have exited are dropped to bound the memory.
const MAX_RECENT_REFUSALS: usize = 8192;

#[derive(Default)]
pub struct Detector {
    /// The uptime of the last limit hit, by cause, process and mount. OOM kills are included.
    recent_refusals: HashMap<(Cause, ProcessId, Option<Device>), Duration>,
    limits: LimitDetector,
    oom: OomDetector,
}

impl Detector {
    /// `limit_statuses` must be `forecaster`'s result for this snapshot. An incident is returned once
    /// its processes are known, at most about ten seconds after its event.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        limit_statuses: &[LimitStatus],
        forecaster: &Forecaster,
    ) -> Vec<Incident> {
        let now = snapshot.time.uptime;
        self.recent_refusals.retain(|_, at| now < *at + RETRY_WINDOW);
        if self.recent_refusals.len() > MAX_RECENT_REFUSALS {
            self.recent_refusals.retain(|(_, process, _), _| snapshot.process(*process).is_some());
        }
        for hit in &snapshot.limit_hits {
            if self.recent_refusals.insert((hit.cause, hit.process, hit.device), now).is_some() {
                continue;
            }
            // Prefer the snapshot: the BPF hook that reported the hit has only the thread's name, not the process's.
            // But the process may have moved to another cgroup since the scan.
            let known = snapshot.process(hit.process).filter(|process| process.workload == hit.workload);
            let resource_user = known.map(|process| ResourceUser::of_process(process, snapshot));
            let resource_user = resource_user.unwrap_or_else(|| ResourceUser {
                process: Some(hit.process),
                own_pid: Some(hit.own_pid),
                pid_namespace: Some(hit.pid_namespace),
                command: Some(hit.command.clone()),
                ..ResourceUser::of_workload(&hit.workload, hit.uid, snapshot)
            });
            match hit.cause {
                Cause::MemoryLimit | Cause::NodeMemory => self.oom.add_hook_kill(hit, resource_user),
                _ => self.limits.add_refusal(hit, resource_user, snapshot),
            }
        }
        self.limits.observe(snapshot, limit_statuses);
        self.oom.observe(snapshot);
        self.take_ready(snapshot, forecaster, false)
    }

    /// Whether an incident waits for later snapshots.
    pub fn has_pending(&self) -> bool {
        self.limits.has_pending() || self.oom.has_pending()
    }

    /// Returns the incidents that still wait for more data. Call this after the last snapshot.
    pub fn finish(&mut self, snapshot: &Snapshot, forecaster: &Forecaster) -> Vec<Incident> {
        self.take_ready(snapshot, forecaster, true)
    }

    fn take_ready(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, flush: bool) -> Vec<Incident> {
        let mut incidents = self.limits.take_ready(snapshot, forecaster, flush);
        incidents.extend(self.oom.take_ready(snapshot, forecaster, flush));
        incidents.sort_by_key(|incident| incident.time);
        incidents
    }
}
