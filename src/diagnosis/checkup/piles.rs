//! Processes that pile up tensors, or near their limit on descriptors or mappings otherwise.

use std::time::Duration;

use super::{Checkup, WARNING_RATIO, usual_warning};
use crate::diagnosis::live::{self, Tensors};
use crate::diagnosis::measured::number_of;
use crate::diagnosis::{Finding, ProcessUsage, weigh};
use crate::forecast::Forecast;
use crate::model::{Cause, HashMap, HashSet, Process, ProcessId, Resource, Scope, Snapshot};
use crate::text;

/// Fewer may be just the batches in flight.
const MIN_TENSORS: u64 = 100;
/// What is in flight goes up and down, and seldom only up over this many readings.
const READINGS: usize = 5;
const MAX_FINDINGS: usize = 5;

/// The tensors that processes hold, over a few readings.
#[derive(Default)]
pub struct TensorGrowth {
    latest: HashMap<ProcessId, Tensors>,
    /// The counts of those that began with many and have let go of none.
    counts: HashMap<ProcessId, Vec<u64>>,
    times: Vec<Duration>,
}

impl TensorGrowth {
    pub const READ_EVERY: Duration = Duration::from_millis(600);

    pub fn observe(&mut self, snapshot: &Snapshot) {
        self.latest = live::tensors_by_process(snapshot);
        if self.times.is_empty() {
            let large = self.latest.iter().filter(|(_, tensors)| tensors.all >= MIN_TENSORS);
            self.counts = large.map(|(&id, _)| (id, Vec::new())).collect();
        }
        self.times.push(snapshot.time.uptime);
        self.counts.retain(|id, counts| {
            counts.push(self.latest.get(id).map_or(0, |tensors| tensors.all));
            counts.is_sorted()
        });
    }

    pub fn needs_another_reading(&self) -> bool {
        self.times.len() < READINGS && !self.counts.is_empty()
    }

    /// Tensors gained in a second. One step up is a model being shared, or a large batch.
    fn growth(&self, id: ProcessId) -> Option<f64> {
        let counts =
            self.counts.get(&id).filter(|counts| counts.windows(2).filter(|pair| pair[0] < pair[1]).count() > 1)?;
        Some((counts.last()? - counts[0]) as f64 / (*self.times.last()? - self.times[0]).as_secs_f64())
    }
}

struct Pile<'a> {
    process: &'a Process,
    resource: Resource,
    held: ProcessUsage,
    growth: Option<String>,
}

impl Checkup<'_> {
    /// The worst process of each workload, since forked workers all hold what their parent did.
    pub(super) fn piling_processes(&self) -> Vec<Finding> {
        let mut piles =
            Vec::from_iter(self.analysis.snapshot.processes.iter().filter_map(|process| self.pile(process)));
        piles.sort_by(|a, b| b.held.usage.ratio().total_cmp(&a.held.usage.ratio()));
        let mut told = HashSet::default();
        piles.retain(|pile| told.insert((&pile.process.workload, pile.resource, pile.growth.is_some())));
        piles.into_iter().take(MAX_FINDINGS).map(|pile| self.finding_of(pile)).collect()
    }

    fn pile<'a>(&self, process: &'a Process) -> Option<Pile<'a>> {
        let tensors = self.piles.latest.get(&process.id).copied().unwrap_or_default();
        let piles = [Resource::OpenFds, Resource::Mappings].into_iter().filter_map(|resource| {
            let held = live::usage_of(process, resource, tensors, &self.analysis.snapshot)?;
            let growth = self.forecast_of(process, resource).or_else(|| self.seen_growth(process, resource, &held));
            let kept = held.received_tensors.is_some_and(|kept| kept >= MIN_TENSORS.max(held.usage.limit / 4));
            (held.usage.ratio() >= WARNING_RATIO || kept || growth.is_some()).then_some(Pile {
                process,
                resource,
                held,
                growth,
            })
        });
        piles.min_by_key(|pile| pile.held.usage.free())
    }

    fn forecast_of(&self, process: &Process, resource: Resource) -> Option<String> {
        let scope = Scope::Workload(process.workload.clone());
        let culprit = self.limit_status(resource, &scope)?.culprit.as_ref()?;
        self.forecast(resource, &scope).filter(|_| culprit.process == Some(process.id))
    }

    fn seen_growth(&self, process: &Process, resource: Resource, held: &ProcessUsage) -> Option<String> {
        let growth_per_second = self.piles.growth(process.id).filter(|_| held.tensors >= Some(MIN_TENSORS))?;
        let exhaustion_seconds = held.usage.free() as f64 / growth_per_second;
        let forecast = Forecast { exhaustion_seconds, growth_per_second, usage: held.usage, shared_memory: false };
        let (growth, left) = (forecast.growth_text(resource), text::duration(forecast.time_left()));
        Some(format!("It gains {growth}, and at that rate runs out in {left}."))
    }

    fn finding_of(&self, Pile { process, resource, held, growth }: Pile) -> Finding {
        let mut seen = self.as_seen_by(Some(&process.workload));
        let (cause, noun, place) = match resource {
            Resource::OpenFds => (Cause::FdLimit, "open files", &mut seen.fds),
            _ => (Cause::MapCount, "memory mappings", &mut seen.mappings),
        };
        let who = format!("{} (pid {}, {})", process.command, process.id.pid, process.workload);
        let summary = format!("{who} has {} {noun}.", number_of(held.usage));
        let evidence = weigh::tensors_of(&held).into_iter().chain(growth).collect();
        *place = Some(held);
        usual_warning(cause, summary, evidence, &seen)
    }
}
