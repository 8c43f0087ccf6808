//! Follows one limit: its recent usage, its trend and its culprit.

use std::sync::Arc;
use std::time::Duration;

use super::consumers::Consumers;
use super::culprit::{Criterion, CulpritSearch};
use super::limit_status::{Forecast, resource_of};
use super::processes::GrowingProcess;
use super::recent::Recent;
use super::staging::{GrowthKind, Staging};
use super::trend::{Growth, Trend};
use crate::model::{Limit, LimitHit, ProcessId, Resource, ResourceUser, Scope, Snapshot, Usage};

/// A limit that is not growing has a culprit only while its peak is above this ratio. Below, the
/// limit is no risk.
const MIN_RATIO_FOR_CULPRIT: f64 = 0.5;
/// A search goes through every consumer, so its result is reused for this long.
const CULPRIT_INTERVAL: Duration = Duration::from_secs(4);

pub struct LimitTracker {
    pub last_seen: Duration,
    pub recent: Recent,
    pub peak_ratio: f64,
    trend: Trend,
    pub latest_forecast: Option<(Duration, Forecast)>,
    pub culprit: Option<ResourceUser>,
    /// The uptime of the last search for a culprit, and whether the usage was growing then.
    last_search: Option<(Duration, bool)>,
    shared_memory: bool,
    /// The process that caused the latest forecast. Only this process may repeat that growth without a forecast.
    growing_process: Option<ProcessId>,
    /// For a workload's memory: the cgroup that had the tightest limit at the last reading, and that limit.
    limited_by: Option<(Arc<str>, u64)>,
}

impl LimitTracker {
    pub fn new(now: Duration, limit: &Limit) -> Self {
        Self {
            last_seen: now,
            recent: Recent::default(),
            peak_ratio: 0.0,
            trend: Trend::new(now.as_secs_f64(), limit.usage.used),
            latest_forecast: None,
            culprit: None,
            last_search: None,
            shared_memory: false,
            growing_process: None,
            limited_by: None,
        }
    }

    pub fn add_reading(&mut self, snapshot: &Snapshot, limit: &Limit) {
        self.last_seen = snapshot.time.uptime;
        self.recent.add(self.last_seen, limit.usage);
        // The kernel's hooks see the spikes that fall between two readings.
        if let Some(hit) = snapshot.limit_hits.iter().find(|hit| is_hit_of(hit, limit, snapshot)) {
            let full = hit.usage.map_or(limit.usage.limit, |usage| usage.limit);
            self.recent.add(self.last_seen, Usage { used: full, limit: full });
        }
        self.peak_ratio = self.recent.peak_ratio(self.last_seen).max(limit.usage.ratio());
    }

    /// For descriptors and mappings. `growing` is the workload's process that will run out first.
    pub fn follow_process(
        &mut self,
        snapshot: &Snapshot,
        limit: &Limit,
        growing: Option<&GrowingProcess>,
        consumers: &Consumers,
    ) -> Option<Forecast> {
        let Some(growing) = growing else {
            self.update_culprit(snapshot, limit, None, consumers);
            return None;
        };
        (self.culprit, self.last_search) =
            (Some(ResourceUser::of_process(&growing.process, snapshot)), Some((self.last_seen, true)));
        Some(forecast(growing.growth, growing.usage))
    }

    /// For every other resource.
    pub fn follow_total(
        &mut self,
        snapshot: &Snapshot,
        limit: &Limit,
        consumers: &Consumers,
        staging: &Staging,
    ) -> Option<Forecast> {
        if self.growing_process.take_if(|growing_process| snapshot.process(*growing_process).is_none()).is_some() {
            self.trend.allow_repeats(false);
        }
        self.follow_tightest(snapshot, limit);
        let growth = self.trend.observe(self.last_seen.as_secs_f64(), limit.usage);
        self.update_culprit(snapshot, limit, growth, consumers);
        let (growth, process) = (growth?, self.main_process_of_culprit(snapshot));
        if process.is_some() && process != self.growing_process {
            self.trend.allow_repeats(false);
            self.growing_process = process;
        } else if growth.is_repeat {
            return None;
        }
        let kind = staging.kind_of(growth, limit, snapshot);
        self.trend.allow_repeats(self.growing_process.is_some() && kind == GrowthKind::Leak);
        let (shared_memory, is_leak) = (self.shared_memory, kind == GrowthKind::Leak);
        // A copy is expected to end, so its forecast does not outlast a pause.
        let is_danger = is_leak || (kind == GrowthKind::Data && !growth.has_paused);
        is_danger.then_some(Forecast { shared_memory, is_leak, ..forecast(growth, limit.usage) })
    }

    /// A DataLoader's workers exit after each epoch and the next ones repeat the pattern, so prefer their parent.
    fn main_process_of_culprit(&self, snapshot: &Snapshot) -> Option<ProcessId> {
        let process = snapshot.process(self.culprit.as_ref()?.process?)?;
        let parent = snapshot.process_with_pid(process.parent);
        Some(parent.filter(|parent| parent.command_line == process.command_line).unwrap_or(process).id)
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

    fn update_culprit(&mut self, snapshot: &Snapshot, limit: &Limit, growth: Option<Growth>, consumers: &Consumers) {
        let growing = growth.is_some();
        if !growing && limit.usage.ratio() <= MIN_RATIO_FOR_CULPRIT {
            // A spike's culprit stays named for as long as the peak ratio shows the spike.
            if self.peak_ratio <= MIN_RATIO_FOR_CULPRIT {
                self.culprit = None;
            }
            self.last_search = None;
            return;
        }
        let same_criterion = self.last_search.is_some_and(|(_, was_growing)| was_growing == growing);
        let is_fresh = self.last_search.is_some_and(|(at, _)| self.last_seen < at + CULPRIT_INTERVAL);
        if same_criterion && is_fresh && self.culprit.is_some() {
            return;
        }
        // Being the largest user is no evidence of growth.
        let previous = self.culprit.take().filter(|_| same_criterion || !growing);
        let criterion = growth.map_or(Criterion::LargestUsage, Criterion::FastestGrowth);
        let search = CulpritSearch { consumers, snapshot, limit, criterion, previous: previous.as_ref() };
        let found = search.culprit();
        if matches!(limit.resource, Resource::CgroupMemory | Resource::NodeMemory) {
            self.shared_memory = found.as_ref().is_some_and(|resource_user| search.gains_shared_memory(resource_user));
        }
        // An inventory can lag behind the limits, and then shows nobody growing for a while.
        self.culprit = found
            .or(previous.filter(|resource_user| resource_user.process.is_none_or(|id| snapshot.process(id).is_some())));
        self.last_search = Some((self.last_seen, growing));
    }
}

pub fn forecast(growth: Growth, usage: Usage) -> Forecast {
    let Growth { seconds_left, per_second, .. } = growth;
    Forecast {
        exhaustion_seconds: seconds_left,
        growth_per_second: per_second,
        usage,
        shared_memory: false,
        is_leak: true,
    }
}

fn is_hit_of(hit: &LimitHit, limit: &Limit, snapshot: &Snapshot) -> bool {
    resource_of(hit.cause) == Some(limit.resource)
        && match &limit.scope {
            Scope::Node => true,
            Scope::Mount(id) => {
                hit.device.and_then(|device| snapshot.mount(device)).is_some_and(|mount| mount.id == *id)
            }
            Scope::Workload(workload) => *workload == hit.workload,
        }
}
