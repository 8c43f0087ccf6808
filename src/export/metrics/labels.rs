//! The labels of one series.

use std::rc::Rc;

use prometheus::proto::LabelPair;

use crate::model::{Snapshot, WorkloadId};
use crate::text;

/// The label value for everything that is merged because it has no series of its own.
pub const OTHER: &str = "(other)";
/// `namespace`, `pod`, `container` and `hpc_job` match dcgm-exporter's labels, so that queries can join on them.
pub const WORKLOAD_LABELS: [&str; 7] =
    ["workload", "workload_kind", "namespace", "pod", "container", "hpc_job", "user"];

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, Rc<str>)>);

impl Labels {
    pub const NONE: &Self = &Self(Vec::new());

    pub fn of(name: &'static str, value: &str) -> Self {
        Self::default().and(name, value)
    }

    /// Adds a label. An empty value is left out, which means the same to Prometheus.
    pub fn and(mut self, name: &'static str, value: &str) -> Self {
        // The format can escape a newline, but no other control character.
        let is_plain = !value.contains(|c: char| c.is_control() && c != '\n');
        if !value.is_empty() {
            self.0.push((name, if is_plain { value.into() } else { text::printable(value).into() }));
        }
        self
    }

    pub fn and_workload(self, id: &WorkloadId, user: &str) -> Self {
        let values = [&id.name, id.kind.as_str(), &id.namespace, &id.pod, &id.container, &id.hpc_job, user];
        WORKLOAD_LABELS.into_iter().zip(values).fold(self, |labels, (name, value)| labels.and(name, value))
    }

    /// Like [`Self::and_workload`], but looks the user up. A pod has the user of its first container. A workload
    /// without processes has no user.
    pub fn and_workload_in(self, id: &WorkloadId, snapshot: &Snapshot) -> Self {
        let running = snapshot.workload(id).or_else(|| snapshot.workloads.iter().find(|other| other.id.same_job(id)));
        self.and_workload(id, &running.map(|workload| snapshot.user(workload.uid)).unwrap_or_default())
    }

    pub fn are_declared_in(&self, declared: &str) -> bool {
        let declares =
            |name| declared.split(' ').any(|label| label == name || (label == "W" && WORKLOAD_LABELS.contains(&name)));
        self.0.iter().all(|&(name, _)| declares(name))
    }

    pub fn into_pairs(self) -> Vec<LabelPair> {
        let pair = |(name, value): (&str, Rc<str>)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.to_string());
            pair
        };
        self.0.into_iter().map(pair).collect()
    }
}
