//! Writes the metrics about limits, forecasts and incidents.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use super::labels::{Labels, OTHER};
use super::samples::Samples;
use super::selection::Selection;
use super::table::*;
use crate::export::report::AgentReport;
use crate::forecast::LimitStatus;
use crate::incidents::Incident;
use crate::model::{HashMap, HashSet, Moment, ResourceUser};

/// Longer than the ten minutes that the alerts look back, so a missed scrape loses nothing.
const INCIDENT_SHOWN_FOR: Duration = Duration::from_secs(3600);
/// Limits the number of series. Further incidents are merged as `(other)`.
const MAX_INCIDENTS: usize = 32;

pub fn write(samples: &mut Samples, report: &AgentReport, selection: &Selection, now: Moment) {
    for limit_status in &report.limit_statuses {
        write_limit(samples, limit_status, selection);
    }

    for (cause, &count) in &report.incident_counts {
        samples.add(&INCIDENTS, &Labels::of("cause", cause.as_str()), count);
    }
    write_recent_incidents(samples, report.incidents.iter().map(Arc::as_ref), now);
}

pub fn write_limit(samples: &mut Samples, limit_status: &LimitStatus, selection: &Selection) {
    let labels = selection.labels(&limit_status.scope);
    let labels = labels.and("resource", limit_status.resource.as_str()).and("scope", limit_status.scope.as_str());
    samples.add_float(&LIMIT_RATIO, &labels, limit_status.usage.ratio());
    samples.add_float(&LIMIT_PEAK, &labels, limit_status.peak_ratio);
    if let Some(forecast) = limit_status.forecast {
        samples.add_float(&LIMIT_EXHAUSTION, &labels, forecast.exhaustion_seconds);
        samples.add(&LIMIT_LEAKING, &labels, u64::from(forecast.is_leak));
    }
    if let Some(culprit) = limit_status.culprit.as_ref().filter(|_| selection.contains(&limit_status.scope)) {
        samples.add(&LIMIT_CULPRIT, &and_culprit(labels, culprit), 1);
    }
}

/// `incidents` must be sorted oldest first.
pub fn write_recent_incidents(
    samples: &mut Samples,
    incidents: impl DoubleEndedIterator<Item = impl Borrow<Incident>>,
    now: Moment,
) {
    let incidents = Vec::from_iter(incidents.rev());
    let recent = incidents
        .iter()
        .map(Borrow::borrow)
        .filter(|incident: &&Incident| now.wall.since(incident.time) < INCIDENT_SHOWN_FOR);
    let mut seen = HashSet::default();
    let mut latest = Vec::from_iter(
        recent.filter(|incident| seen.insert((incident.cause, &incident.mount, &incident.resource_user.workload))),
    );
    // Each user's latest incident comes before any user's second, so that one user cannot fill all the series.
    let mut per_user: HashMap<_, usize> = HashMap::default();
    latest.sort_by_cached_key(|incident| {
        *per_user.entry(incident.resource_user.uid).and_modify(|count| *count += 1).or_default()
    });
    let folded = latest.split_off(latest.len().min(MAX_INCIDENTS));
    samples.add(&FOLDED, &Labels::of("what", "incidents"), folded.len() as u64);
    for incident in folded {
        let labels = Labels::of("cause", incident.cause.as_str()).and("workload", OTHER);
        samples.add_float(&INCIDENT_TIME, &labels, incident.time.unix_seconds());
    }
    for incident in latest {
        let labels = Labels::of("cause", incident.cause.as_str()).and("mount", incident.mount.as_deref().unwrap_or(""));
        let (labels, user) =
            (and_process(labels, &incident.resource_user), incident.resource_user.user.as_deref().unwrap_or(""));
        let labels = match &incident.resource_user.workload {
            Some(workload) => labels.and_workload(workload, user),
            None => labels.and("user", user),
        };
        samples.add_float(&INCIDENT_TIME, &labels, incident.time.unix_seconds());
    }
}

fn and_culprit(labels: Labels, culprit: &ResourceUser) -> Labels {
    let workload = culprit.workload.clone().unwrap_or_default();
    and_process(labels, culprit)
        .and("culprit_workload", &workload.name)
        .and("culprit_user", culprit.user.as_deref().unwrap_or(""))
        .and("culprit_namespace", &workload.namespace)
        .and("culprit_pod", &workload.pod)
        .and("culprit_hpc_job", &workload.hpc_job)
}

fn and_process(labels: Labels, resource_user: &ResourceUser) -> Labels {
    let pid = resource_user.pid().map(|pid| pid.to_string()).unwrap_or_default();
    labels.and("pid", &pid).and("command", resource_user.command.as_deref().unwrap_or(""))
}
