//! Checks for processes that accumulate tensors, or are near their limit on descriptors or mappings.

use std::time::Duration;

use super::{HealthCheck, READINGS, WARNING_RATIO, usual_warning};
use crate::diagnosis::evidence::count_text;
use crate::diagnosis::{
    Evidence, Finding, ProcessUsage, TensorCounts, WorstProcesses, advice, live_processes, scoring,
};
use crate::model::{Cause, HashMap, HashSet, Process, ProcessId, Resource, Scope, Snapshot};

/// A process with fewer tensors than this may hold only the batches in flight.
const MIN_TENSORS: u64 = 100;
/// Keeps the report short on a node with many jobs.
const MAX_FINDINGS: usize = 5;

/// The tensors that processes hold, over a few readings.
#[derive(Default)]
pub struct TensorGrowth {
    latest: HashMap<ProcessId, TensorCounts>,
    /// The count at each reading, for the processes that began with many tensors and whose count never fell.
    counts: HashMap<ProcessId, Vec<u64>>,
    times: Vec<Duration>,
}

impl TensorGrowth {
    /// All the readings together take under three seconds.
    pub const READ_INTERVAL: Duration = Duration::from_millis(600);

    pub fn observe(&mut self, snapshot: &Snapshot) {
        self.latest = live_processes::tensors_by_process(snapshot);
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

    /// Tensors gained per second. A single increase does not count: it may be a shared model or a large batch.
    fn growth(&self, id: ProcessId) -> Option<f64> {
        let counts =
            self.counts.get(&id).filter(|counts| counts.windows(2).filter(|pair| pair[0] < pair[1]).count() > 1)?;
        Some((counts.last()? - counts[0]) as f64 / (*self.times.last()? - self.times[0]).as_secs_f64())
    }
}

/// A process that is near one of its limits, or is heading there.
struct ProcessRisk<'a> {
    process: &'a Process,
    resource: Resource,
    held: ProcessUsage,
    /// A sentence about the rate of growth.
    growth: Option<String>,
}

impl HealthCheck<'_> {
    /// Reports only the worst process of each workload, because forked workers inherit their parent's tensors.
    pub(super) fn processes(&self) -> Vec<Finding> {
        let mut risks =
            Vec::from_iter(self.analysis.snapshot.processes.iter().filter_map(|process| self.risk(process)));
        risks.sort_by(|a, b| b.held.usage.ratio().total_cmp(&a.held.usage.ratio()));
        let mut reported = HashSet::default();
        risks.retain(|risk| reported.insert((&risk.process.workload, risk.resource, risk.growth.is_some())));
        risks.into_iter().take(MAX_FINDINGS).map(|risk| self.finding_of(risk)).collect()
    }

    fn risk<'a>(&self, process: &'a Process) -> Option<ProcessRisk<'a>> {
        let tensors = self.tensor_growth.latest.get(&process.id).copied().unwrap_or_default();
        let risks = [Resource::OpenFds, Resource::Mappings].into_iter().filter_map(|resource| {
            let held = live_processes::usage_of(process, resource, tensors, &self.analysis.snapshot)?;
            let growth = self.forecast_of(process, resource).or_else(|| self.observed_growth(process, resource, &held));
            let keeps_tensors = held.tensors.is_some_and(|kept| kept.received >= MIN_TENSORS.max(held.usage.limit / 4));
            let is_at_risk = held.usage.ratio() >= WARNING_RATIO || keeps_tensors || growth.is_some();
            is_at_risk.then_some(ProcessRisk { process, resource, held, growth })
        });
        risks.min_by_key(|risk| risk.held.usage.free())
    }

    fn forecast_of(&self, process: &Process, resource: Resource) -> Option<String> {
        let scope = Scope::Workload(process.workload.clone());
        let culprit = self.limit_status(resource, &scope)?.culprit.as_ref()?;
        self.forecast(resource, &scope).filter(|_| culprit.process == Some(process.id))
    }

    fn observed_growth(&self, process: &Process, resource: Resource, held: &ProcessUsage) -> Option<String> {
        held.tensors.filter(|tensors| tensors.all >= MIN_TENSORS)?;
        Some(advice::describe_growth(resource, held.usage, self.tensor_growth.growth(process.id)?))
    }

    fn finding_of(&self, ProcessRisk { process, resource, held, growth }: ProcessRisk) -> Finding {
        let mut processes = WorstProcesses::default();
        let (cause, unit, worst) = match resource {
            Resource::OpenFds => (Cause::FdLimit, "open files", &mut processes.fds),
            _ => (Cause::MapCount, "memory mappings", &mut processes.mappings),
        };
        let who = format!("{} (pid {}, {})", process.command, process.id.pid, process.workload);
        let summary = format!("{who} has {} {unit}.", count_text(held.usage));
        let facts = scoring::describe_tensors(&held).into_iter().chain(growth).collect();
        *worst = Some(held);
        let evidence = Evidence { processes, ..self.evidence_for(self.host_of(Some(&process.workload))) };
        usual_warning(cause, summary, facts, &evidence)
    }
}
