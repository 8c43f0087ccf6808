use std::sync::Arc;
use std::time::Duration;

use super::culprit::{Search, Who};
use super::processes::Growing;
use super::recent::Recent;
use super::shares::Shares;
use super::trend::{Growth, Trend};
use super::{Forecast, resource_of};
use crate::model::ResourceUser;
use crate::model::{Limit, LimitHit, ProcessId, Resource, Scope, Snapshot, Usage};

/// A limit that is not growing has a culprit while its peak is above this.
const NOTABLE_RATIO: f64 = 0.5;
const CULPRIT_INTERVAL: Duration = Duration::from_secs(4);

/// What is remembered of one limit.
pub struct Track {
    pub seen: Duration,
    pub recent: Recent,
    pub peak_ratio: f64,
    trend: Trend,
    pub latest_forecast: Option<(Duration, Forecast)>,
    pub culprit: Option<ResourceUser>,
    /// When the culprit was last looked for, and whether as a grower.
    searched: Option<(Duration, bool)>,
    shared_memory: bool,
    /// The process behind the latest forecast.
    grower: Option<ProcessId>,
    /// For a workload's memory: the cgroup whose limit it was, and that limit.
    limited_by: Option<(Arc<str>, u64)>,
}

impl Track {
    pub fn new(now: Duration, limit: &Limit) -> Self {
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
            limited_by: None,
        }
    }

    pub fn note(&mut self, snapshot: &Snapshot, limit: &Limit) {
        self.seen = snapshot.time.uptime;
        self.recent.add(self.seen, limit.usage);
        // The kernel's hooks see the spikes that fall between two readings.
        if let Some(hit) = snapshot.limit_hits.iter().find(|hit| is_against(hit, limit, snapshot)) {
            let full = hit.usage.map_or(limit.usage.limit, |usage| usage.limit);
            self.recent.add(self.seen, Usage { used: full, limit: full });
        }
        self.peak_ratio = self.recent.peak_ratio(self.seen).max(limit.usage.ratio());
    }

    pub fn follow_process(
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
        (self.culprit, self.searched) =
            (Some(ResourceUser::of_process(&growing.process, snapshot)), Some((self.seen, true)));
        Some(forecast(growing.growth, growing.usage, false))
    }

    pub fn follow_total(&mut self, snapshot: &Snapshot, limit: &Limit, shares: &Shares) -> Option<Forecast> {
        if self.grower.take_if(|grower| snapshot.process(*grower).is_none()).is_some() {
            self.trend.grower_ended();
        }
        self.follow_tightest(snapshot, limit);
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

    /// Which of a workload's limits has the least headroom can change in the middle of a leak.
    fn follow_tightest(&mut self, snapshot: &Snapshot, limit: &Limit) {
        let Scope::Workload(workload) = &limit.scope else { return };
        let Some(tightest) = snapshot.workload(workload).and_then(|workload| workload.tightest.as_ref()) else {
            return;
        };
        if let Some((path, before)) = self.limited_by.replace((tightest.path.clone(), limit.usage.limit))
            && path != tightest.path
        {
            self.trend.change_limit(limit.usage.limit as f64 - before as f64);
        }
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
        let question = growth.map_or(Who::HasMost, Who::Grows);
        let search = Search { shares, snapshot, limit, question, previous: previous.as_ref() };
        let found = search.culprit();
        if matches!(limit.resource, Resource::CgroupMemory | Resource::NodeMemory) {
            self.shared_memory = found.as_ref().is_some_and(|resource_user| search.gains_shared_memory(resource_user));
        }
        // An inventory can lag behind the limits, and then shows nobody growing for a while.
        self.culprit = found
            .or(previous.filter(|resource_user| resource_user.process.is_none_or(|id| snapshot.process(id).is_some())));
        self.searched = Some((self.seen, growing));
    }
}

pub fn forecast(growth: Growth, usage: Usage, shared_memory: bool) -> Forecast {
    Forecast { exhaustion_seconds: growth.seconds_left, growth_per_second: growth.per_second, usage, shared_memory }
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
