//! Forecasts when each limit will be reached, and finds the culprit. `docs/forecasts.md` describes
//! the method. Nothing here reads the kernel or the clock.
//!
//! `tracker` follows one limit. It asks `trend` whether the usage grows, `staging` whether that is a leak, and
//! `culprit` who causes it.

mod consumers;
mod culprit;
mod limit_status;
mod minima;
mod processes;
mod recent;
mod rise;
mod staging;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod totals;
mod tracker;
mod trend;

use std::sync::Arc;
use std::time::Duration;

pub use culprit::is_within;
pub use limit_status::{Forecast, History, LimitHistory, LimitStatus, amount_text, resource_of};
pub use recent::Recent;
pub use totals::Measure;

use crate::model::{
    ContentsByOwner, HashMap, Limit, Mount, ProcessId, Resource, ResourceUser, Scope, Snapshot, WorkloadId,
};
use consumers::Consumers;
use culprit::{Criterion, CulpritSearch};
use processes::{GrowingProcess, ProcessTrends};
use staging::Staging;
use tracker::LimitTracker;

/// A limit is kept this long after its cgroup or mount is gone, so that an incident can use its history.
const KEEP_AFTER_END: Duration = Duration::from_secs(30);

/// Follows a node's limits over time. Needs a snapshot each second, but of equal ones only the last, every few seconds.
#[derive(Default)]
pub struct Forecaster {
    trackers: HashMap<(Resource, Scope), LimitTracker>,
    processes: ProcessTrends,
    growing: Vec<GrowingProcess>,
    consumers: Consumers,
    staging: Staging,
}

impl Forecaster {
    /// Returns the status of each of `limits`, in the same order.
    pub fn observe(&mut self, snapshot: &Snapshot, limits: &[Limit], contents: &ContentsByOwner) -> Vec<LimitStatus> {
        let now = snapshot.time.uptime;
        let mount_is_full = |limit: &Limit| matches!(limit.scope, Scope::Mount(_)) && limit.usage.ratio() > 0.9;
        self.consumers.observe(snapshot, !snapshot.limit_hits.is_empty() || limits.iter().any(mount_is_full));
        self.staging.observe(snapshot, contents);
        self.growing = self.processes.observe(snapshot);
        let soonest = soonest_by_workload(&self.growing);
        let limit_statuses = limits.iter().map(|limit| {
            let (resource, scope, usage) = (limit.resource, limit.scope.clone(), limit.usage);
            let tracker =
                self.trackers.entry((resource, scope.clone())).or_insert_with(|| LimitTracker::new(now, limit));
            tracker.add_reading(snapshot, limit);
            let forecast = match (&limit.scope, resource) {
                (Scope::Workload(workload), Resource::OpenFds | Resource::Mappings) => tracker.follow_process(
                    snapshot,
                    limit,
                    soonest.get(&(resource, workload)).copied(),
                    &self.consumers,
                ),
                _ => tracker.follow_total(snapshot, limit, &self.consumers, &self.staging),
            };
            tracker.latest_forecast = forecast.map(|forecast| (now, forecast)).or(tracker.latest_forecast);
            let (peak_ratio, culprit) = (tracker.peak_ratio, tracker.culprit.clone());
            LimitStatus { resource, scope, usage, peak_ratio, forecast, culprit }
        });
        let limit_statuses = limit_statuses.collect();
        self.trackers.retain(|_, tracker| now < tracker.last_seen + KEEP_AFTER_END);
        limit_statuses
    }

    /// Every process that is gaining descriptors or mappings. A [`LimitStatus`] has only a workload's first to run out.
    pub fn process_forecasts(&self) -> impl Iterator<Item = (ProcessId, Resource, Forecast)> {
        self.growing
            .iter()
            .map(|count| (count.process.id, count.resource, tracker::forecast(count.growth, count.usage)))
    }

    /// The last five minutes of a limit, even if its cgroup or mount has just gone.
    pub fn history(&self, resource: Resource, scope: &Scope) -> Option<History> {
        Some(self.trackers.get(&(resource, scope.clone()))?.recent.history())
    }

    /// The history of one process's descriptors or mappings, since that count first grew.
    pub fn process_history(&self, process: ProcessId, resource: Resource) -> Option<History> {
        self.processes.history(process, resource)
    }

    /// The latest forecast for a limit, if one was made after the uptime `since`.
    pub fn forecast_since(&self, resource: Resource, scope: &Scope, since: Duration) -> Option<Forecast> {
        let (at, forecast) = self.trackers.get(&(resource, scope.clone()))?.latest_forecast?;
        (at >= since).then_some(forecast)
    }

    /// Finds who filled a mount too fast for a forecast. The mount and the process may be gone by now.
    pub fn who_filled(&self, mount: &Mount, limit: &Limit, snapshot: &Snapshot) -> Option<ResourceUser> {
        let find = |criterion| {
            CulpritSearch { consumers: &self.consumers, snapshot, limit, criterion, previous: None }.in_mount(mount)
        };
        let consumers = self.consumers.of(Measure::of_mount(mount.device, limit.resource));
        let attributed: u64 =
            consumers.filter(|usage| usage.consumer.as_process().is_none()).map(|usage| usage.amount).sum();
        // If much of the usage came and went between two inventories, the largest holder may not have filled it.
        let is_explained = attributed >= limit.usage.used / 10 * 9;
        find(Criterion::LargestRecentGain).or_else(|| find(Criterion::LargestUsage).filter(|_| is_explained))
    }

    /// The peak of the last 10 to 20 seconds for each process and each owner of unheld files, largest
    /// first. Includes processes that have just exited.
    pub fn holders(&self, measure: Measure, snapshot: &Snapshot) -> Vec<(ResourceUser, u64)> {
        let consumers = self
            .consumers
            .of(measure)
            .filter(|usage| usage.consumer.as_workload().is_none() && usage.recent_peak() > 0);
        let mut holders: Vec<_> = consumers.map(|usage| (usage.resource_user(snapshot), usage.recent_peak())).collect();
        holders.sort_by_key(|(resource_user, amount)| {
            (std::cmp::Reverse(*amount), resource_user.process.map(|id| (id.start_ticks, id.pid)))
        });
        holders
    }
}

fn soonest_by_workload(growing: &[GrowingProcess]) -> HashMap<(Resource, &Arc<WorkloadId>), &GrowingProcess> {
    let mut soonest = HashMap::default();
    for count in growing {
        let known: &mut &GrowingProcess = soonest.entry((count.resource, &count.process.workload)).or_insert(count);
        if count.growth.seconds_left < known.growth.seconds_left {
            *known = count;
        }
    }
    soonest
}
