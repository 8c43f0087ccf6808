//! Chooses the mounts and workloads that get series of their own.

use std::cmp::Reverse;

use super::labels::{Labels, OTHER};
use crate::export::report::AgentReport;
use crate::model::{Device, HashMap, Scope};

pub struct Selection {
    /// The chosen mounts and workloads, each with the labels for its limits.
    chosen: HashMap<Scope, Labels>,
    mount_labels: HashMap<Device, Labels>,
    pub folded_mounts: usize,
    pub folded_workloads: usize,
}

impl Selection {
    pub fn of(report: &AgentReport) -> Self {
        Self::among(report, |_| true)
    }

    pub fn among(report: &AgentReport, is_candidate: impl Fn(&Scope) -> bool) -> Self {
        let (analysis, snapshot) = (&report.analysis, &report.analysis.snapshot);
        // The risk is 20 for a limit forecast to run out within an hour, and 6 for a later forecast.
        // A limit whose peak is over half has a risk of at least 5 to 10: its peak usage in tenths.
        let mut risks: HashMap<&Scope, u32> = HashMap::default();
        for limit_status in &report.limit_statuses {
            let forecast_risk =
                limit_status.forecast.map_or(0, |forecast| if forecast.exhaustion_seconds < 3600.0 { 20 } else { 6 });
            let usage_risk = if limit_status.peak_ratio > 0.5 { (limit_status.peak_ratio * 10.0) as u32 } else { 0 };
            let risk = risks.entry(&limit_status.scope).or_default();
            *risk = forecast_risk.max(usage_risk).max(*risk);
        }
        // Ranks are coarse and ties keep their order, so that the choice seldom changes.
        let rank = |scope: &Scope, bytes: u64| Reverse((risks.get(scope).copied().unwrap_or(0), bytes.checked_ilog(4)));
        let mut mounts: Vec<_> = snapshot.mounts.iter().map(|mount| (Scope::Mount(mount.id.clone()), mount)).collect();
        mounts.retain(|(scope, _)| is_candidate(scope));
        mounts.sort_by_cached_key(|(scope, mount)| (mount.workload.is_some(), rank(scope, analysis.split(mount).used)));
        let folded_mounts = mounts.split_off(mounts.len().min(report.metrics_config.max_mounts));
        let mut workloads: Vec<_> =
            snapshot.workloads.iter().map(|workload| (Scope::Workload(workload.id.clone()), workload)).collect();
        workloads.retain(|(scope, _)| is_candidate(scope));
        workloads.sort_by_cached_key(|(scope, workload)| rank(scope, analysis.share_of_workload(&workload.id).bytes));
        let folded_workloads = workloads.split_off(workloads.len().min(report.metrics_config.max_workloads)).len();

        let names = mounts.iter().map(|(_, mount)| (mount.device, Labels::of("mount", &mount.id)));
        let other_names = folded_mounts.iter().map(|(_, mount)| (mount.device, Labels::of("mount", OTHER)));
        let mut selection = Self {
            chosen: HashMap::default(),
            mount_labels: names.chain(other_names).collect(),
            folded_mounts: folded_mounts.len(),
            folded_workloads,
        };
        for (scope, mount) in mounts {
            let labels = Labels::of("mount", &mount.id);
            let with_owner = |labels: Labels, owner| labels.and_workload_in(owner, snapshot);
            selection.chosen.insert(scope, mount.workload.as_deref().into_iter().fold(labels, with_owner));
        }
        for (scope, workload) in workloads {
            selection.chosen.insert(scope, Labels::default().and_workload(&workload.id, &snapshot.user(workload.uid)));
        }
        selection
    }

    pub fn contains(&self, scope: &Scope) -> bool {
        *scope == Scope::Node || self.chosen.contains_key(scope)
    }

    pub fn labels(&self, scope: &Scope) -> Labels {
        self.chosen.get(scope).cloned().unwrap_or_else(|| match scope {
            Scope::Node => Labels::default(),
            Scope::Mount(_) => Labels::of("mount", OTHER).and("workload", OTHER),
            Scope::Workload(_) => Labels::of("workload", OTHER),
        })
    }

    /// Only the label `mount`. Empty for a device that is not a watched mount.
    pub fn mount_label(&self, device: Device) -> Labels {
        self.mount_labels.get(&device).cloned().unwrap_or_default()
    }
}
