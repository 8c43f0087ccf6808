use std::time::Duration;

use super::Incident;
use super::limits::LimitDetector;
use super::oom::OomKills;
use crate::forecast::{Forecaster, LimitStatus};
use crate::model::ResourceUser;
use crate::model::{Cause, Device, HashMap, ProcessId, Snapshot};

/// A process that is refused again within this time is only retrying.
const RETRY: Duration = Duration::from_secs(60);
const MAX_REFUSED: usize = 8192;

/// Finds incidents in successive snapshots. It reads neither kernel nor clock.
#[derive(Default)]
pub struct Detector {
    refused: HashMap<(Cause, ProcessId, Option<Device>), Duration>,
    limits: LimitDetector,
    oom: OomKills,
}

impl Detector {
    /// `outlooks` are what `forecaster` made of this same snapshot. An incident comes out at most
    /// some ten seconds after its event, once it is known who was involved.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        limit_statuses: &[LimitStatus],
        forecaster: &Forecaster,
    ) -> Vec<Incident> {
        let now = snapshot.time.uptime;
        self.refused.retain(|_, at| now < *at + RETRY);
        if self.refused.len() > MAX_REFUSED {
            self.refused.retain(|(_, process, _), _| snapshot.process(*process).is_some());
        }
        for hit in &snapshot.limit_hits {
            if self.refused.insert((hit.cause, hit.process, hit.device), now).is_some() {
                continue;
            }
            // The hook knows a thread's name, and the probe the process's.
            let resource_user =
                snapshot.process(hit.process).map(|process| ResourceUser::of_process(process, snapshot));
            let resource_user = resource_user.unwrap_or_else(|| ResourceUser {
                process: Some(hit.process),
                own_pid: Some(hit.own_pid),
                pid_namespace: Some(hit.pid_namespace),
                command: Some(hit.command.clone()),
                ..ResourceUser::of_workload(&hit.workload, hit.uid, snapshot)
            });
            match hit.cause {
                Cause::MemoryLimit | Cause::NodeMemory => self.oom.killed(hit, resource_user),
                _ => self.limits.refused(hit, resource_user, snapshot),
            }
        }
        self.limits.read(snapshot, limit_statuses);
        self.oom.read(snapshot);
        self.take(snapshot, forecaster, false)
    }

    /// What was still waiting for more to be known, for when there will be no further snapshot.
    pub fn finish(&mut self, snapshot: &Snapshot, forecaster: &Forecaster) -> Vec<Incident> {
        self.take(snapshot, forecaster, true)
    }

    fn take(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, all: bool) -> Vec<Incident> {
        let mut incidents = self.limits.take(snapshot, forecaster, all);
        incidents.extend(self.oom.take(snapshot, forecaster, all));
        incidents.sort_by_key(|incident| incident.time);
        incidents
    }
}
