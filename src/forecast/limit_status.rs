//! The forecaster's results, as the agent serves them to commands.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Cause, Resource, ResourceUser, Scope, Usage, WorkloadId};
use crate::text;

/// The usage of one limit, with its forecast and culprit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitStatus {
    pub resource: Resource,
    #[serde(with = "ScopeFields")]
    pub scope: Scope,
    pub usage: Usage,
    /// The highest usage ratio of the last two minutes, now included.
    pub peak_ratio: f64,
    /// `None` unless the usage is growing.
    pub forecast: Option<Forecast>,
    /// Who causes the growth. Without a forecast, the largest user, if `peak_ratio` is above 0.5.
    pub culprit: Option<ResourceUser>,
}

impl LimitStatus {
    /// Sorts limits with a forecast first, by time left. The others follow, fullest first.
    pub fn by_urgency(&self, other: &Self) -> std::cmp::Ordering {
        let left =
            |limit_status: &Self| limit_status.forecast.map_or(f64::INFINITY, |forecast| forecast.exhaustion_seconds);
        left(self).total_cmp(&left(other)).then(other.usage.ratio().total_cmp(&self.usage.ratio()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    /// The time until the peaks of the usage reach the limit.
    pub exhaustion_seconds: f64,
    /// How fast the minimum usage rises, in the resource's own unit.
    pub growth_per_second: f64,
    /// The usage that is growing. For descriptors and mappings it is that of the growing process,
    /// which may not be the workload's fullest process yet.
    pub usage: Usage,
    /// For a memory limit: whether most of the growth is shared memory.
    pub shared_memory: bool,
    /// False if most of the growth is data files, such as a data set that is being copied.
    pub is_leak: bool,
}

impl Forecast {
    pub fn time_left(&self) -> Duration {
        Duration::try_from_secs_f64(self.exhaustion_seconds).unwrap_or_default()
    }

    /// `12 MiB/s`, `210/s`, `3/min`: in the shortest unit of time that gives at least 1 KiB or a count of 2.
    pub fn growth_text(&self, resource: Resource) -> String {
        let min_amount = if resource.is_bytes() { 1024.0 } else { 2.0 };
        let units = [(1.0, "s"), (60.0, "min"), (3600.0, "h")];
        let fits = |(seconds, _): &(f64, &str)| self.growth_per_second * seconds >= min_amount;
        let (seconds, unit) = units.into_iter().find(fits).unwrap_or((86_400.0, "day"));
        format!("{}/{unit}", amount_text(resource, (self.growth_per_second * seconds).round() as u64))
    }
}

/// The resource that ran out, for the causes that have a forecast.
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

/// `147 MiB` or `64,980`.
pub fn amount_text(resource: Resource, amount: u64) -> String {
    if resource.is_bytes() { text::bytes(amount) } else { text::number(amount) }
}

/// The last minutes of a limit: the highest usage in each interval, oldest first, ending now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub interval_seconds: u32,
    pub used: Vec<u64>,
}

/// The history of one limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitHistory {
    pub resource: Resource,
    #[serde(with = "ScopeFields")]
    pub scope: Scope,
    pub history: History,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Scope", rename_all = "snake_case")]
enum ScopeFields {
    Node,
    Mount(Arc<str>),
    Workload(Arc<WorkloadId>),
}
