//! Tests of the limits on series, and that `docs/metrics.md` matches the table.

use std::sync::Arc;

use super::table::{ALL, Metric};
use super::*;
use crate::analysis::top_processes::TopProcesses;
use crate::analysis::verdicts::simulated_node::SimulatedNode;
use crate::config::Metrics;
use crate::forecast::Forecaster;
use crate::incidents::{Incident, Source};
use crate::model::{Cause, ResourceUser, WorkloadId, WorkloadKind};

fn scrape(node: &mut SimulatedNode, incidents: Vec<Incident>) -> String {
    let (analysis, metrics_config) = (node.analyse(), Metrics::default());
    let report = AgentReport {
        limit_statuses: Forecaster::default().observe(
            &analysis.snapshot,
            &analysis.limits,
            &analysis.inventory.contents,
        ),
        top_processes: TopProcesses::default().update(&analysis, metrics_config.max_processes),
        analysis,
        metrics_config,
        incident_counts: Default::default(),
        incidents: incidents.into_iter().map(Arc::new).collect(),
        scan_cost: Default::default(),
        own_usage: Default::default(),
    };
    String::from_utf8(encode(Some(&report), &Health::default(), ROOT, node.time)).unwrap()
}

fn values(scrape: &str, name: &str) -> Vec<f64> {
    let series = scrape.lines().filter(|line| line.starts_with(&format!("shmwarden_{name}{{")));
    series.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
}

#[test]
fn a_thousand_owners_and_holders_are_folded_and_still_add_up() {
    let mut node = SimulatedNode::new();
    for number in 0..1000 {
        node.leave(&format!("torch_7_{number}")).facts.uid = number;
        let pid = node.start_in(&format!("job-{number}"), "python");
        node.create(pid, &format!("held-{number}"));
    }
    let scrape = scrape(&mut node, Vec::new());
    assert_eq!(values(&scrape, "orphans").iter().sum::<f64>(), 1000.0);
    assert_eq!(values(&scrape, "orphans").len(), 33);
    assert_eq!(values(&scrape, "segment_bytes").iter().sum::<f64>(), 2000.0 * 4096.0);
    assert_eq!(values(&scrape, "process_shm_bytes").len(), 24);
    assert!(scrape.contains("shmwarden_folded{what=\"processes\"} 976\n"), "{scrape}");
}

#[test]
fn one_users_incidents_do_not_hide_anothers() {
    let mut node = SimulatedNode::new();
    let incident = |uid, name: String| {
        let workload = Some(WorkloadId::new(WorkloadKind::Container, name).into());
        Incident::new(
            node.time.wall,
            Cause::FdLimit,
            ResourceUser { workload, uid: Some(uid), ..ResourceUser::default() },
            Source::Hook,
        )
    };
    let later = (0..100).map(|number| incident(1002, format!("noisy-{number}")));
    let incidents = [incident(1001, "trainer".into())].into_iter().chain(later).collect();
    let scrape = scrape(&mut node, incidents);
    for workload in ["trainer", "noisy-99", "(other)"] {
        assert!(scrape.contains(&format!("seconds{{cause=\"fd_limit\",workload=\"{workload}\"")), "{scrape}");
    }
    assert_eq!(values(&scrape, "incident_timestamp_seconds").len(), 33);
    assert!(scrape.contains("shmwarden_folded{what=\"incidents\"} 69\n"), "{scrape}");
}

#[test]
fn names_follow_prometheus_conventions() {
    for Metric { name, labels, .. } in ALL {
        assert!(!name.ends_with("_count"), "{name}");
        assert!(!labels.split(' ').any(|label| ["job", "instance", "type"].contains(&label)), "{name}");
    }
}

#[test]
fn the_reference_is_generated_from_the_table() {
    let row = |metric: &&Metric| {
        let labels: Vec<_> = metric.labels.split_whitespace().map(|label| format!("`{label}`")).collect();
        format!("| `shmwarden_{}` | {} | {} |\n", metric.name, labels.join(" ").replace("`W`", "W"), metric.help)
    };
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/metrics.md");
    let (page, heading) =
        (std::fs::read_to_string(path).unwrap(), "| metric | labels | meaning |\n| --- | --- | --- |\n");
    let expected =
        format!("{}{heading}{}", page.split(heading).next().unwrap(), ALL.iter().map(row).collect::<String>());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/metrics.md is out of date; run this test with UPDATE_DOCS=1");
}
