//! Finds what is wrong or risky on a host now, for `doctor`.
//!
//! A finding is critical only if it is likely to make the next job fail. A running job's own problem
//! is a warning, because a scheduler drains the node for a critical finding.

mod agent;
mod leftovers;
mod mount_growth;
mod mounts;
mod processes;
mod settings;
mod uncollected;

pub use agent::{MissingPrivilege, check_agent};
pub use mount_growth::MountGrowth;
pub use processes::TensorGrowth;

use super::advice;
use super::evidence::Evidence;
use super::finding::{Certainty, Finding, Fix, Severity};
use super::fixes::FixContext;
use crate::analysis::Analysis;
use crate::forecast::LimitStatus;
use crate::model::{Cause, Device, HostFacts, Pid, Place, Resource, Scope, Segment, WorkloadId, WorkloadKind};
use crate::text;

/// At this usage ratio there is still time to act.
const WARNING_RATIO: f64 = 0.75;
/// At this usage ratio, a new job is unlikely to fit in the rest.
const CRITICAL_RATIO: f64 = 0.9;
/// A forecast of more than a day is not urgent enough to report.
const MAX_FORECAST_SECONDS: f64 = 86_400.0;
/// The number of batches in flight rises and falls, so this many readings without a fall suggest a leak.
const READINGS: usize = 5;
/// Keeps a list within one line.
const MAX_LISTED: usize = 3;

pub struct HealthCheck<'a> {
    pub analysis: &'a Analysis,
    /// The limits and settings that a job would have if it started where `doctor` runs.
    pub here: &'a Evidence,
    /// The pid of `doctor` itself. `here` describes the workload of this process.
    pub own_pid: Pid,
    pub tensor_growth: &'a TensorGrowth,
    pub mount_growth: &'a MountGrowth,
    /// From the agent. Empty if no agent runs.
    pub limit_statuses: &'a [LimitStatus],
}

impl HealthCheck<'_> {
    /// The most severe first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.unusable_shm());
        findings.extend(self.mounts());
        findings.extend(self.quota());
        findings.extend(self.processes());
        findings.extend(self.memory());
        findings.iter_mut().for_each(|finding| self.drop_useless_gc(finding, None));
        findings.extend(self.stale_names());
        findings.extend(self.orphans());
        findings.extend(self.uncollected());
        findings.extend(self.settings());
        findings.sort_by_key(|finding| finding.severity);
        findings
    }

    /// The host as a job in `workload` sees it, so that the fixes suit that job.
    fn host_of(&self, workload: Option<&WorkloadId>) -> HostFacts {
        let (snapshot, mut host) = (&self.analysis.snapshot, self.here.host.clone());
        let own = snapshot.process_with_pid(self.own_pid).map(|own| &*own.workload);
        let Some(workload) = workload.filter(|&workload| Some(workload) != own) else { return host };
        host.place = match workload.kind {
            WorkloadKind::Pod => Place::Kubernetes,
            WorkloadKind::Container => Place::Docker,
            WorkloadKind::Slurm => Place::Slurm,
            WorkloadKind::Unit => Place::Systemd(Some(workload.name.clone())),
            _ => Place::Shell,
        };
        let members = snapshot.workloads.iter().filter(|member| member.id.same_job(workload));
        let cgroup = members.filter_map(|member| member.tightest.as_ref()).min_by_key(|memory| memory.limit_bytes);
        host.usage.cgroup_memory = cgroup.and_then(|memory| memory.usage(&snapshot.node));
        host.usage.cgroup_shared_bytes = cgroup.map(|memory| memory.shared_bytes);
        host
    }

    fn evidence_for(&self, host: HostFacts) -> Evidence {
        Evidence { settings: self.here.settings.clone(), host, ..Evidence::default() }
    }

    /// Whether the segment belongs to another user, whose processes this user cannot read.
    fn may_have_hidden_holders(&self, segment: &Segment) -> bool {
        self.analysis.may_have_hidden_holders(segment.uid())
    }

    /// Drops the advice to run `gc --apply` if that would remove nothing from `device`, or from the node. A rule that
    /// would collect something there is advised in its place.
    fn drop_useless_gc(&self, finding: &mut Finding, device: Option<Device>) {
        let orphans = &self.analysis.inventory.verdicts.orphans;
        let has_orphans = orphans.iter().any(|orphan| device.is_none_or(|device| device == orphan.object.id.device));
        if let Some(index) = finding.fixes.iter().position(|fix| fix.id == "gc").filter(|_| !has_orphans) {
            finding.fixes.splice(index..=index, device.and_then(|device| self.collect_rules(Some(device))));
        }
    }

    /// Whether processes outside this container may use the mount.
    fn is_shared_with_outside(&self, device: Device) -> bool {
        let view = &self.analysis.snapshot.view;
        !view.whole_node && view.private_shm != Some(device)
    }

    fn limit_status(&self, resource: Resource, scope: &Scope) -> Option<&LimitStatus> {
        self.limit_statuses.iter().find(|status| status.resource == resource && status.scope == *scope)
    }

    /// The agent's forecast for a limit, as a sentence.
    fn forecast(&self, resource: Resource, scope: &Scope) -> Option<String> {
        let limit_status = self.limit_status(resource, scope)?;
        let forecast = limit_status.forecast.filter(|forecast| forecast.exhaustion_seconds < MAX_FORECAST_SECONDS)?;
        let (growth, left) = (forecast.growth_text(resource), text::duration(forecast.time_left()));
        let culprit = limit_status.culprit.as_ref().map_or(String::new(), |culprit| format!(" because of {culprit}"));
        Some(format!("The agent sees usage grow by {growth}{culprit}, and expects the limit to be reached in {left}."))
    }
}

fn warning(cause: Cause, summary: impl Into<String>, evidence: Vec<String>, fixes: Vec<Fix>) -> Finding {
    Finding {
        cause,
        certainty: Certainty::Confirmed,
        severity: Severity::Warning,
        summary: summary.into(),
        evidence,
        check: None,
        fixes,
        will_not_help: advice::will_not_help(cause),
    }
}

/// A warning with the cause's usual fixes.
fn usual_warning(cause: Cause, summary: impl Into<String>, facts: Vec<String>, evidence: &Evidence) -> Finding {
    warning(cause, summary, facts, FixContext::new(evidence).fixes(cause))
}

fn critical_if(is_critical: bool, finding: Finding) -> Finding {
    if is_critical { Finding { severity: Severity::Critical, ..finding } } else { finding }
}

/// `a, b, c and 7 more`.
fn short_list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(MAX_LISTED)).join(", ");
    match items.count() as u64 {
        0 => shown,
        more => format!("{shown} and {} more", text::number(more)),
    }
}
