//! Which limit comes next, when, and because of whom. `docs/forecasts.md` describes the method.
//!
//! Everything here is a function of the snapshots passed in, and reads neither kernel nor clock.

mod culprit;
mod floor;
mod habit;
mod limit_status;
mod processes;
mod recent;
mod scale;
mod shares;
mod tally;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod track;
mod trend;

use std::sync::Arc;
use std::time::Duration;

pub use culprit::is_within;
pub use limit_status::{Forecast, History, LimitHistory, LimitStatus, amount_text, resource_of};
pub use recent::Recent;
pub use tally::Measure;

use crate::model::{HashMap, Limit, Mount, ProcessId, Resource, ResourceUser, Scope, Snapshot, WorkloadId};
use culprit::{Search, Who};
use processes::{Growing, ProcessTrends};
use shares::Shares;
use track::Track;

/// An incident is put together within this time of its cgroup's or mount's end.
const KEPT_AFTER_END: Duration = Duration::from_secs(30);

/// Follows a node's limits through time. Give it a snapshot about once a second.
#[derive(Default)]
pub struct Forecaster {
    tracks: HashMap<(Resource, Scope), Track>,
    processes: ProcessTrends,
    growing: Vec<Growing>,
    shares: Shares,
}

impl Forecaster {
    /// One outlook for each of `limits`, in their order.
    pub fn observe(&mut self, snapshot: &Snapshot, limits: &[Limit]) -> Vec<LimitStatus> {
        let now = snapshot.time.uptime;
        let mount_is_full = |limit: &Limit| matches!(limit.scope, Scope::Mount(_)) && limit.usage.ratio() > 0.9;
        self.shares.observe(snapshot, !snapshot.limit_hits.is_empty() || limits.iter().any(mount_is_full));
        self.growing = self.processes.observe(snapshot);
        let soonest = soonest_by_workload(&self.growing);
        let limit_statuses = limits.iter().map(|limit| {
            let track =
                self.tracks.entry((limit.resource, limit.scope.clone())).or_insert_with(|| Track::new(now, limit));
            track.note(snapshot, limit);
            let forecast = match (&limit.scope, limit.resource) {
                (Scope::Workload(workload), Resource::OpenFds | Resource::Mappings) => track.follow_process(
                    snapshot,
                    limit,
                    soonest.get(&(limit.resource, workload)).copied(),
                    &self.shares,
                ),
                _ => track.follow_total(snapshot, limit, &self.shares),
            };
            track.latest_forecast = forecast.map(|forecast| (now, forecast)).or(track.latest_forecast);
            let (resource, scope, usage) = (limit.resource, limit.scope.clone(), limit.usage);
            LimitStatus {
                resource,
                scope,
                usage,
                peak_ratio: track.peak_ratio,
                forecast,
                culprit: track.culprit.clone(),
            }
        });
        let limit_statuses = limit_statuses.collect();
        self.tracks.retain(|_, track| now < track.seen + KEPT_AFTER_END);
        limit_statuses
    }

    /// Every process that is gaining descriptors or mappings, where an outlook has only the soonest.
    pub fn process_forecasts(&self) -> impl Iterator<Item = (ProcessId, Resource, Forecast)> {
        self.growing.iter().map(|one| (one.process.id, one.resource, track::forecast(one.growth, one.usage, false)))
    }

    /// Also for a limit that ended in the last half minute.
    pub fn history(&self, resource: Resource, scope: &Scope) -> Option<History> {
        Some(self.tracks.get(&(resource, scope.clone()))?.recent.history())
    }

    /// The history of one process's descriptors or mappings, since that count first grew.
    pub fn process_history(&self, process: ProcessId, resource: Resource) -> Option<History> {
        self.processes.history(process, resource)
    }

    /// The latest forecast for a limit, if one was made after the uptime `since`.
    pub fn forecast_since(&self, resource: Resource, scope: &Scope, since: Duration) -> Option<Forecast> {
        let (at, forecast) = self.tracks.get(&(resource, scope.clone()))?.latest_forecast?;
        (at >= since).then_some(forecast)
    }

    /// Who filled a mount too fast for a forecast. The mount and the process may have ended since.
    pub fn filler(&self, mount: &Mount, limit: &Limit, snapshot: &Snapshot) -> Option<ResourceUser> {
        let ask = |question| Search { shares: &self.shares, snapshot, limit, question, previous: None }.in_mount(mount);
        let shares = self.shares.of(Measure::of_mount(mount.device, limit.resource));
        let in_sight: u64 = shares.filter(|share| share.subject.as_process().is_none()).map(|share| share.amount).sum();
        // Where much came and went between two inventories, whoever has most is only a bystander.
        let is_explained = in_sight >= limit.usage.used / 10 * 9;
        ask(Who::Surged).or_else(|| ask(Who::HasMost).filter(|_| is_explained))
    }

    /// The most that each process, and each owner of unheld files, had in the last 10 to 20
    /// seconds, largest first. It includes processes that have just ended.
    pub fn holders(&self, measure: Measure, snapshot: &Snapshot) -> Vec<(ResourceUser, u64)> {
        let shares =
            self.shares.of(measure).filter(|share| share.subject.as_workload().is_none() && share.lately() > 0);
        let mut holders: Vec<_> = shares.map(|share| (share.resource_user(snapshot), share.lately())).collect();
        holders.sort_by_key(|(resource_user, amount)| {
            (std::cmp::Reverse(*amount), resource_user.process.map(|id| (id.start_ticks, id.pid)))
        });
        holders
    }
}

fn soonest_by_workload(growing: &[Growing]) -> HashMap<(Resource, &Arc<WorkloadId>), &Growing> {
    let mut soonest = HashMap::default();
    for one in growing {
        let known: &mut &Growing = soonest.entry((one.resource, &one.process.workload)).or_insert(one);
        if one.growth.seconds_left < known.growth.seconds_left {
            *known = one;
        }
    }
    soonest
}
