//! Which limit comes next, when, and because of whom. `docs/forecasts.md` describes the method.
//!
//! Everything here is a function of the snapshots passed in, and reads neither kernel nor clock.

mod culprit;
mod floor;
mod habit;
mod outlook;
mod party;
mod processes;
mod recent;
mod scale;
mod shares;
mod tally;
mod trend;

use std::sync::Arc;
use std::time::Duration;

pub use culprit::is_within;
pub use outlook::{Forecast, History, LimitHistory, Outlook, amount_text};
pub use party::Party;
pub use tally::Measure;

use crate::model::{Cause, HashMap, Limit, LimitHit, ProcessId, Resource, Scope, Snapshot, Usage, WorkloadId};
use culprit::Search;
use processes::{Growing, ProcessTrends};
use recent::Recent;
use shares::Shares;
use trend::{Growth, Trend};

/// A limit that is not growing has a culprit while its peak is above this.
const NOTABLE_RATIO: f64 = 0.5;
const CULPRIT_INTERVAL: Duration = Duration::from_secs(4);
/// An incident is put together within this time of its cgroup's or mount's end.
const KEPT_AFTER_END: Duration = Duration::from_secs(30);

/// Follows a node's limits through time. Give it a snapshot about once a second.
#[derive(Default)]
pub struct Forecaster {
    tracks: HashMap<(Resource, Scope), Track>,
    processes: ProcessTrends,
    shares: Shares,
}

impl Forecaster {
    /// One outlook for each of `limits`, in their order.
    pub fn observe(&mut self, snapshot: &Snapshot, limits: &[Limit]) -> Vec<Outlook> {
        let now = snapshot.time.uptime;
        let mount_is_full = |limit: &Limit| matches!(limit.scope, Scope::Mount(_)) && limit.usage.ratio() > 0.9;
        self.shares.observe(snapshot, !snapshot.limit_hits.is_empty() || limits.iter().any(mount_is_full));
        let growing = self.processes.observe(snapshot);
        let soonest = soonest_by_workload(&growing);
        let outlooks = limits.iter().map(|limit| {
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
            Outlook { resource, scope, usage, peak_ratio: track.peak_ratio, forecast, culprit: track.culprit.clone() }
        });
        let outlooks = outlooks.collect();
        self.tracks.retain(|_, track| now < track.seen + KEPT_AFTER_END);
        outlooks
    }

    /// Also for a limit that ended in the last half minute.
    pub fn history(&self, resource: Resource, scope: &Scope) -> Option<History> {
        Some(self.tracks.get(&(resource, scope.clone()))?.recent.history())
    }

    /// The latest forecast for a limit, if one was made after the uptime `since`.
    pub fn forecast_since(&self, resource: Resource, scope: &Scope, since: Duration) -> Option<Forecast> {
        let (at, forecast) = self.tracks.get(&(resource, scope.clone()))?.latest_forecast?;
        (at >= since).then_some(forecast)
    }

    /// The most that each process, and each owner of unheld files, had in the last 10 to 20
    /// seconds, largest first. It includes processes that have just ended.
    pub fn holders(&self, measure: Measure, snapshot: &Snapshot) -> Vec<(Party, u64)> {
        let shares =
            self.shares.of(measure).filter(|share| share.subject.as_workload().is_none() && share.lately() > 0);
        let mut holders: Vec<_> = shares.map(|share| (share.party(snapshot), share.lately())).collect();
        holders.sort_by_key(|(party, amount)| {
            (std::cmp::Reverse(*amount), party.process.map(|id| (id.start_ticks, id.pid)))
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

/// What is remembered of one limit.
struct Track {
    seen: Duration,
    recent: Recent,
    peak_ratio: f64,
    trend: Trend,
    latest_forecast: Option<(Duration, Forecast)>,
    culprit: Option<Party>,
    /// When the culprit was last looked for, and whether as a grower.
    searched: Option<(Duration, bool)>,
    shared_memory: bool,
    /// The process whose habit the trend may have learned.
    grower: Option<ProcessId>,
}

impl Track {
    fn new(now: Duration, limit: &Limit) -> Self {
        Self {
            seen: now,
            recent: Recent::default(),
            peak_ratio: 0.0,
            trend: Trend::new(now, limit.usage.used),
            latest_forecast: None,
            culprit: None,
            searched: None,
            shared_memory: false,
            grower: None,
        }
    }

    fn note(&mut self, snapshot: &Snapshot, limit: &Limit) {
        self.seen = snapshot.time.uptime;
        self.recent.add(self.seen, limit.usage);
        // The kernel's hooks see the spikes that fall between two readings.
        if let Some(hit) = snapshot.limit_hits.iter().find(|hit| is_against(hit, limit, snapshot)) {
            let full = hit.usage.map_or(limit.usage.limit, |usage| usage.limit);
            self.recent.add(self.seen, Usage { used: full, limit: full });
        }
        self.peak_ratio = self.recent.peak_ratio(self.seen).max(limit.usage.ratio());
    }

    fn follow_process(
        &mut self,
        snapshot: &Snapshot,
        limit: &Limit,
        growing: Option<&Growing>,
        shares: &Shares,
    ) -> Option<Forecast> {
        let Some(growing) = growing else {
            self.search(snapshot, limit, None, shares);
            return None;
        };
        (self.culprit, self.searched) = (Some(Party::of_process(&growing.process, snapshot)), Some((self.seen, true)));
        Some(forecast(growing.growth, growing.usage, false))
    }

    fn follow_total(&mut self, snapshot: &Snapshot, limit: &Limit, shares: &Shares) -> Option<Forecast> {
        if self.grower.take_if(|grower| snapshot.process(*grower).is_none()).is_some() {
            self.trend.forget_habit();
        }
        let growth = self.trend.observe(self.seen, limit.usage);
        self.search(snapshot, limit, growth, shares);
        let growth = growth?;
        if let Some(process) = self.culprit.as_ref().and_then(|culprit| snapshot.process(culprit.process?)) {
            // A DataLoader's workers end with each epoch, and their habit lives on in the next ones.
            let parent =
                snapshot.process_with_pid(process.parent).filter(|parent| parent.command_line == process.command_line);
            self.grower = Some(parent.unwrap_or(process).id);
        }
        Some(forecast(growth, limit.usage, self.shared_memory))
    }

    fn search(&mut self, snapshot: &Snapshot, limit: &Limit, growth: Option<Growth>, shares: &Shares) {
        let growing = growth.is_some();
        if !growing && limit.usage.ratio() <= NOTABLE_RATIO {
            // After a spike, whoever made it stays named for as long as the peak shows.
            if self.peak_ratio <= NOTABLE_RATIO {
                self.culprit = None;
            }
            self.searched = None;
            return;
        }
        let same_question = self.searched.is_some_and(|(_, was_growing)| was_growing == growing);
        let is_fresh = self.searched.is_some_and(|(at, _)| self.seen < at + CULPRIT_INTERVAL);
        if same_question && is_fresh && self.culprit.is_some() {
            return;
        }
        // Having most is no evidence of growing.
        let previous = self.culprit.take().filter(|_| same_question || !growing);
        let search = Search { shares, snapshot, limit, growth, previous: previous.as_ref() };
        let found = search.culprit();
        if matches!(limit.resource, Resource::CgroupMemory | Resource::NodeMemory) {
            self.shared_memory = found.as_ref().is_some_and(|party| search.gains_shared_memory(party));
        }
        // An inventory can lag behind the limits, and then shows nobody growing for a while.
        self.culprit = found.or(previous.filter(|party| party.process.is_none_or(|id| snapshot.process(id).is_some())));
        self.searched = Some((self.seen, growing));
    }
}

fn forecast(growth: Growth, usage: Usage, shared_memory: bool) -> Forecast {
    Forecast { exhaustion_seconds: growth.seconds_left, growth_per_second: growth.per_second, usage, shared_memory }
}

/// The resource whose running out has this cause.
pub fn resource_of(cause: Cause) -> Option<Resource> {
    Some(match cause {
        Cause::ShmFull => Resource::ShmBytes,
        Cause::ShmInodes => Resource::ShmInodes,
        Cause::FdLimit => Resource::OpenFds,
        Cause::SystemFdLimit => Resource::SystemFds,
        Cause::MapCount => Resource::Mappings,
        Cause::MemoryLimit => Resource::CgroupMemory,
        Cause::NodeMemory => Resource::NodeMemory,
        _ => return None,
    })
}

fn is_against(hit: &LimitHit, limit: &Limit, snapshot: &Snapshot) -> bool {
    resource_of(hit.cause) == Some(limit.resource)
        && match &limit.scope {
            Scope::Node => true,
            Scope::Mount(id) => {
                hit.device.and_then(|device| snapshot.mount(device)).is_some_and(|mount| mount.id == *id)
            }
            Scope::Workload(workload) => *workload == hit.workload,
        }
}
