//! Checks the routes and the inhibit rule of `config/alertmanager.yml`.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::support::agent::request;
use crate::support::{Job, eventually, sandbox, stdout_of, tools};
use crate::{list, repository, rules, text};

const ALERTMANAGER: &str = "127.0.0.1:9093";

/// The labels of an alert in `config/alerts.yml`, followed by `more`, as arguments for `amtool`.
fn labels_of(name: &str, more: &str) -> Vec<String> {
    let alert = rules::alerts().into_iter().find(|alert| alert["alert"] == name).unwrap();
    let labels = alert["labels"].as_object().unwrap().iter().map(|(label, value)| format!("{label}={}", text(value)));
    [format!("alertname={name}")].into_iter().chain(labels).chain(more.split_whitespace().map(String::from)).collect()
}

#[test]
fn node_alerts_page_the_operator_and_workload_alerts_go_to_the_owner() {
    let Some(amtool) = tools::program("amtool") else { return };
    let receiver = |name: &str, more: &str| {
        let mut command = Command::new(&amtool);
        command.args(["config", "routes", "test", "--config.file"]).arg(repository("config/alertmanager.yml"));
        stdout_of(command.args(labels_of(name, more))).trim().to_owned()
    };
    for alert in rules::alerts() {
        let name = text(&alert["alert"]);
        let expected = match name.trim_start_matches("Shmwarden") {
            name if name.starts_with("Workload") => "workload-owner",
            name if name.starts_with("Node") && !["NodeSlowLeak", "NodeFillingWithData"].contains(&name) => {
                "operator-pager"
            }
            _ => "operator-inbox",
        };
        assert_eq!(receiver(name, "workload=a"), expected, "{name}");
    }
    assert_eq!(receiver("ShmwardenWorkloadOOMImminent", "workload=a workload_kind=unit user=root"), "operator-inbox");
    assert_eq!(receiver("ShmwardenWorkloadOOMImminent", "workload=(other)"), "operator-inbox");
    assert_eq!(receiver("ShmwardenWorkloadIncident", ""), "operator-inbox");
    assert_eq!(receiver("ShmwardenWorkloadOOMImminent", "workload=a workload_kind=pod user=root"), "workload-owner");
}

#[test]
fn a_forecast_silences_milder_alerts_about_the_same_limit_only() {
    let Some(alertmanager) = tools::program("prometheus-alertmanager") else { return };
    sandbox::run(|| {
        let _alertmanager = Job::start(
            Command::new(alertmanager)
                .args(["--storage.path=.", "--cluster.listen-address=", "--web.listen-address", ALERTMANAGER])
                .arg("--config.file")
                .arg(repository("config/alertmanager.yml")),
        );
        eventually("Alertmanager is ready", || request(ALERTMANAGER, "GET /-/ready", ""));
        for (name, labels) in [
            ("ShmwardenWorkloadOOMImminent", "resource=cgroup_memory workload=a case=source"),
            ("ShmwardenWorkloadLimitAlmostReached", "resource=cgroup_memory workload=a case=same"),
            ("ShmwardenWorkloadSlowLeak", "resource=cgroup_memory workload=a case=same"),
            ("ShmwardenWorkloadLimitAlmostReached", "resource=open_fds workload=a case=other-resource"),
            ("ShmwardenWorkloadLimitAlmostReached", "resource=cgroup_memory workload=b case=other-workload"),
        ] {
            let url = format!("--alertmanager.url=http://{ALERTMANAGER}");
            stdout_of(
                Command::new("amtool").args([&url, "alert", "add", "instance=gpu-1"]).args(labels_of(name, labels)),
            );
        }
        eventually("only the alerts about the same limit are inhibited", || {
            let answer = request(ALERTMANAGER, "GET /api/v2/alerts?inhibited=false", "")?;
            let active: Value = serde_json::from_slice(&answer.body).unwrap();
            let cases: BTreeSet<_> = list(&active).iter().map(|alert| text(&alert["labels"]["case"])).collect();
            (cases == ["source", "other-resource", "other-workload"].into()).then_some(())
        });
    });
}
