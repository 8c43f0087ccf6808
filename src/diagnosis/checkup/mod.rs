//! What is wrong or risky on a machine now, for `doctor`.
//!
//! A finding is critical only if the next job that starts here is likely to fail of it. A running
//! job's own trouble is a warning, since a health check drains the node for what is critical.

mod agent;
mod leftovers;
mod mounts;
mod piles;
mod settings;

pub use agent::agent_trouble;
pub use piles::TensorGrowth;

use super::{Case, Certainty, Finding, Fix, Measured, Place, Severity, advice};
use crate::analysis::Analysis;
use crate::forecast::LimitStatus;
use crate::model::{BlindSpot, Cause, Resource, Scope, Segment, WorkloadId, WorkloadKind};
use crate::text;

const WARNING_RATIO: f64 = 0.75;
const CRITICAL_RATIO: f64 = 0.9;

pub struct Checkup<'a> {
    pub analysis: &'a Analysis,
    /// What a job that starts here gets.
    pub here: &'a Measured,
    pub piles: &'a TensorGrowth,
    /// The agent's, if one runs.
    pub limit_statuses: &'a [LimitStatus],
}

impl Checkup<'_> {
    /// The most severe first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.unusable_shm());
        findings.extend(self.mounts());
        findings.extend(self.piling_processes());
        findings.extend(self.memory());
        findings.extend(self.stale_names());
        findings.extend(self.orphans());
        findings.extend(self.settings());
        findings.sort_by_key(|finding| finding.severity);
        findings
    }

    /// The node as a job in `workload` has it, so that fixes take that job's form.
    fn as_seen_by(&self, workload: Option<&WorkloadId>) -> Measured {
        let snapshot = &self.analysis.snapshot;
        let own = snapshot.process_with_pid(std::process::id()).map(|own| &*own.workload);
        let Some(workload) = workload.filter(|&workload| Some(workload) != own) else { return self.here.clone() };
        let place = match workload.kind {
            _ if self.here.place_is_given => self.here.place.clone(),
            WorkloadKind::Pod => Place::Kubernetes,
            WorkloadKind::Container => Place::Docker,
            WorkloadKind::Slurm => Place::Slurm,
            WorkloadKind::Unit => Place::Systemd(Some(workload.name.clone())),
            _ => Place::Shell,
        };
        let members = snapshot.workloads.iter().filter(|member| member.id.same_job(workload));
        let limited = members.filter_map(|member| member.tightest.as_ref()).min_by_key(|memory| memory.limit_bytes);
        Measured {
            place,
            memory: limited.and_then(|memory| memory.usage(&snapshot.node)),
            memory_shared_bytes: limited.map(|memory| memory.shared_bytes),
            ..self.here.clone()
        }
    }

    /// Whether it is another user's, whose processes this one cannot look into.
    fn is_closed(&self, segment: &Segment) -> bool {
        let snapshot = &self.analysis.snapshot;
        let is_shut_out = snapshot.view.processes_hidden || snapshot.blind_spots.count(BlindSpot::DeniedProcesses) > 0;
        is_shut_out && segment.uid() != Some(snapshot.view.uid)
    }

    /// Whether processes outside this container may use its mount.
    fn is_shared_with_outside(&self, segment: &Segment) -> bool {
        let view = &self.analysis.snapshot.view;
        !view.whole_node && view.private_shm != Some(segment.id.device)
    }

    fn limit_status(&self, resource: Resource, scope: &Scope) -> Option<&LimitStatus> {
        self.limit_statuses
            .iter()
            .find(|limit_status| limit_status.resource == resource && limit_status.scope == *scope)
    }

    /// The agent's forecast for a limit, as a sentence, if it runs out within a day.
    fn forecast(&self, resource: Resource, scope: &Scope) -> Option<String> {
        let limit_status = self.limit_status(resource, scope)?;
        let forecast = limit_status.forecast.filter(|forecast| forecast.exhaustion_seconds < 86_400.0)?;
        let (growth, left) = (forecast.growth_text(resource), text::duration(forecast.time_left()));
        let through = limit_status.culprit.as_ref().map_or(String::new(), |culprit| format!(", through {culprit}"));
        Some(format!("The agent sees it gain {growth}{through}, and run out in {left}."))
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
fn usual_warning(cause: Cause, summary: impl Into<String>, evidence: Vec<String>, measured: &Measured) -> Finding {
    warning(cause, summary, evidence, Case::new(measured).fixes(cause))
}

fn critical_if(is_critical: bool, finding: Finding) -> Finding {
    if is_critical { Finding { severity: Severity::Critical, ..finding } } else { finding }
}

/// `a, b, c and 7 more`.
fn some_of(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(3)).join(", ");
    match items.count() as u64 {
        0 => shown,
        more => format!("{shown} and {} more", text::number(more)),
    }
}
