use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::ResourceUser;
use crate::model::{Cause, Resource, Scope, Usage, WorkloadId};
use crate::text;

/// Where one limit stands and where it is heading.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitStatus {
    pub resource: Resource,
    #[serde(with = "ScopeFields")]
    pub scope: Scope,
    pub usage: Usage,
    /// The highest usage ratio of the last two minutes, now included.
    pub peak_ratio: f64,
    /// Only for what is growing.
    pub forecast: Option<Forecast>,
    /// Who is growing or, without a forecast, who uses most of a limit whose peak is over a half.
    pub culprit: Option<ResourceUser>,
}

impl LimitStatus {
    /// Sorts what is forecast first, soonest first, and then the rest, fullest first.
    pub fn by_urgency(&self, other: &Self) -> std::cmp::Ordering {
        let left =
            |limit_status: &Self| limit_status.forecast.map_or(f64::INFINITY, |forecast| forecast.exhaustion_seconds);
        left(self).total_cmp(&left(other)).then(other.usage.ratio().total_cmp(&self.usage.ratio()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    /// Until the peaks, which ride on the rising floor, touch the limit.
    pub exhaustion_seconds: f64,
    /// How fast the floor rises, in the resource's own unit.
    pub growth_per_second: f64,
    /// What will run out. For descriptors and mappings these are the growing process's figures,
    /// and it need not be the workload's fullest yet.
    pub usage: Usage,
    /// For memory: most of the growth is shared memory.
    pub shared_memory: bool,
}

impl Forecast {
    pub fn time_left(&self) -> Duration {
        Duration::try_from_secs_f64(self.exhaustion_seconds).unwrap_or_default()
    }

    /// `12 MiB/s`, `210/s`, `3/min`: in the shortest unit of time in which it gains a whole one.
    pub fn growth_text(&self, resource: Resource) -> String {
        let least = if resource.is_bytes() { 1024.0 } else { 2.0 };
        let units = [(1.0, "s"), (60.0, "min"), (3600.0, "h")];
        let fits = |(seconds, _): &(f64, &str)| self.growth_per_second * seconds >= least;
        let (seconds, unit) = units.into_iter().find(fits).unwrap_or((86_400.0, "day"));
        format!("{}/{unit}", amount_text(resource, (self.growth_per_second * seconds).round() as u64))
    }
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

/// `147 MiB` or `64,980`.
pub fn amount_text(resource: Resource, amount: u64) -> String {
    if resource.is_bytes() { text::bytes(amount) } else { text::number(amount) }
}

/// The last minutes of a limit: the highest use in each interval, oldest first, ending now.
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
