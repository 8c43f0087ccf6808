//! Checks the dashboards and rules against a real Prometheus that scrapes the agent. This needs a guest,
//! since pods, batch jobs and OOM kills need cgroups.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::Value;

use crate::dashboard::{Dashboard, Query, fill_variables, selectors};
use crate::guest::Guest;
use crate::{list, read, text};

/// The agent's address, escaped as Grafana escapes a value of a multi-valued variable.
const INSTANCE: &str = r"127\\.0\\.0\\.1:10746";

/// The query as the guest runs it. Some graphs hide series that are zero, such as errors. A zero shows that they exist.
fn with_zeros(expr: &str) -> String {
    let expr = if expr.contains("rate(") { expr.trim_end_matches(" > 0") } else { expr };
    fill_variables(expr, INSTANCE)
}

/// The series that a variable takes its choices from, and the label.
fn source_of(variable: &Value) -> Option<(String, &str)> {
    let (series, label) =
        text(&variable["query"]).strip_prefix("label_values(")?.strip_suffix(')')?.rsplit_once(", ")?;
    Some((fill_variables(series, INSTANCE), label))
}

/// A query for each metric that the rules read, so that renaming a metric cannot silence an alert.
fn metrics_of_rules() -> BTreeSet<String> {
    let rules = read("config/alerts.yml") + &read("config/recording.yml");
    let metrics = selectors(&rules).into_iter().map(|(metric, _)| metric);
    // These need TLS and relief, so tests/http and tests/relief check them.
    let metrics =
        metrics.filter(|metric| !metric.contains("certificate_expiry") && !metric.contains("relief_timestamp"));
    // A leak is recorded for one evaluation only.
    metrics.map(|metric| format!("count(last_over_time({metric}[1h]))")).collect()
}

/// The output of `live_node.py`: Prometheus's result for each query, and the state of its rules.
struct QueryResults(Value);

impl QueryResults {
    #[track_caller]
    fn series(&self, expr: &str) -> &[Value] {
        let series = list(&self.0["answers"][with_zeros(expr)]);
        assert!(!series.is_empty(), "no data for {expr}");
        series
    }

    /// The labels of a panel's first query, lowest value first.
    fn rows(&self, dashboard: &Dashboard, title: &str) -> Vec<&Value> {
        let queries = dashboard.queries();
        let Query { expr, .. } = queries.iter().find(|query| query.title == title).unwrap();
        let mut series: Vec<_> = self.series(expr).iter().collect();
        let value = |series: &Value| text(&series["value"][1]).parse::<f64>().unwrap();
        series.sort_by(|a, b| value(a).total_cmp(&value(b)));
        series.into_iter().map(|series| &series["metric"]).collect()
    }

    fn assert_legends_are_filled(&self, dashboard: &Dashboard) {
        let placeholder = Regex::new(r"\{\{(\w+)\}\}").unwrap();
        for target in dashboard.panels().flat_map(|panel| list(&panel["targets"])) {
            let series = self.series(text(&target["expr"]));
            // Later labels, such as the container, may be empty.
            if let Some(label) = placeholder.captures(text(&target["legendFormat"])) {
                assert!(series.iter().all(|series| series["metric"][&label[1]].is_string()), "{target}: {series:?}");
            }
        }
    }

    fn assert_tables_name_the_workloads_at_risk(&self, dashboard: &Dashboard) {
        let risks = self.rows(dashboard, "Limits at risk, soonest first");
        let leak = risks.iter().position(|row| row["workload"] == "slurm-81234" && row["resource"] == "cgroup_memory");
        let plateau = risks.iter().position(|row| row["workload"] == "vision/train-7" && row["resource"] == "open_fds");
        assert!(plateau.is_some() && plateau < leak, "{risks:#?}");
        assert_eq!(risks[leak.unwrap()]["command"], "python3");

        let gpus = self.rows(dashboard, "GPUs of workloads at risk");
        let gpus: Vec<_> = gpus.iter().map(|row| ["host", "gpu", "GPU_I_ID"].map(|label| text(&row[label]))).collect();
        assert_eq!(gpus, [["gpu-1", "5", "7"], ["gpu-1", "1", ""], ["gpu-1", "0", ""]]);

        let incidents = self.rows(dashboard, "Latest incidents");
        assert!(
            incidents.iter().any(|row| row["cause"] == "memory_limit" && row["workload"] == "slurm-7"),
            "{incidents:?}"
        );
    }

    fn assert_alerts_name_their_culprits(&self) {
        let rules: Vec<_> = list(&self.0["groups"]).iter().flat_map(|group| list(&group["rules"])).collect();
        assert!(rules.iter().all(|rule| rule["health"] != "err"), "{rules:#?}");
        let alerts = rules.iter().flat_map(|rule| list(&rule["alerts"]));
        let descriptions: Vec<_> = alerts.map(|alert| text(&alert["annotations"]["description"])).collect();
        for expected in [
            r"^Workload vision/train-7 .*has used 99% of its file descriptors\. Culprit: python3 \(pid \d+\) in workload vision/train-7",
            r"^Workload slurm-81234 .* of its memory and runs out in about .*\. Culprit: python3 \(pid \d+\) in workload slurm-81234",
            r"^Workload slurm-7 .*had a process killed at its memory limit",
        ] {
            let expected = Regex::new(expected).unwrap();
            assert!(
                descriptions.iter().any(|description| expected.is_match(description)),
                "{expected}: {descriptions:#?}"
            );
        }
    }
}

#[test]
#[ignore = "needs the guest"]
fn every_query_has_data_from_a_guest_with_failing_jobs() {
    let dashboards = Dashboard::all();
    let variables: Vec<_> = dashboards.iter().flat_map(Dashboard::variables).filter_map(source_of).collect();
    let mut queries = metrics_of_rules();
    queries.extend(variables.iter().map(|(series, _)| series.clone()));
    queries.extend(dashboards.iter().flat_map(Dashboard::queries).map(|query| with_zeros(query.expr)));
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &queries).unwrap();

    let guest = Guest::with_shmwarden()
        .copy("config", "/guest/config")
        .copy(file.path(), "/guest/queries.json")
        .option("--timeout", "1800");
    let results = QueryResults(serde_json::from_str(&guest.run("tests/alerts/live_node.py")).unwrap());

    let empty: Vec<_> = queries.iter().filter(|&query| list(&results.0["answers"][query]).is_empty()).collect();
    assert!(empty.is_empty(), "no data for {empty:#?}");
    for (series, label) in &variables {
        assert!(results.series(series)[0]["metric"][label].is_string(), "{series} has no {label}");
    }
    for dashboard in &dashboards {
        results.assert_legends_are_filled(dashboard);
        results.assert_tables_name_the_workloads_at_risk(dashboard);
    }
    results.assert_alerts_name_their_culprits();
}
