//! Collects the values of one scrape by metric and labels, and encodes them.

use std::collections::BTreeMap;

use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use super::labels::Labels;
use super::table::{self, Merge, Metric};
use crate::model::HashMap;

#[derive(Default)]
pub struct Samples(HashMap<&'static str, BTreeMap<Labels, f64>>);

impl Samples {
    /// Values with the same labels are merged as the metric declares.
    pub fn add_float(&mut self, metric: &Metric, labels: &Labels, value: f64) {
        debug_assert!(labels.are_declared_in(metric.labels), "{} has a label that it does not declare", metric.name);
        let merge = |known: &mut f64| match metric.merge {
            Merge::Sum => *known += value,
            Merge::Max => *known = known.max(value),
            Merge::Min => *known = known.min(value),
        };
        self.0.entry(metric.name).or_default().entry(labels.clone()).and_modify(merge).or_insert(value);
    }

    /// Adds a whole number. An unknown value (`None`) gets no series.
    pub fn add(&mut self, metric: &Metric, labels: &Labels, value: impl Into<Option<u64>>) {
        if let Some(value) = value.into() {
            self.add_float(metric, labels, value as f64);
        }
    }

    pub fn encode(mut self) -> Vec<u8> {
        let mut text = Vec::new();
        for metric in table::ALL {
            if let Some(series) = self.0.remove(metric.name) {
                // Encoding into a `Vec` fails only for a family without a name or without series.
                let _ = TextEncoder::new().encode(&[family(metric, series)], &mut text);
            }
        }
        text
    }
}

fn family(metric: &Metric, series: BTreeMap<Labels, f64>) -> MetricFamily {
    let is_counter = metric.name.ends_with("_total");
    let sample = |(labels, value): (Labels, f64)| {
        let mut sample = proto::Metric::from_label(labels.into_pairs());
        if is_counter {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            sample.set_counter(counter);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            sample.set_gauge(gauge);
        }
        sample
    };
    let mut family = MetricFamily::default();
    family.set_name(format!("shmwarden_{}", metric.name));
    family.set_help(metric.help.into());
    family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
    family.set_metric(series.into_iter().map(sample).collect());
    family
}
