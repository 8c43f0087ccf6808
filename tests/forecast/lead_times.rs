//! Measures how early a four-minute leak raises an alert, with the shipped rules, a real Prometheus
//! and a real Alertmanager. With `--nocapture`, the tests print the figures of `docs/alerts.md`.
//!
//! Both tests mostly wait. Both have "guest" in their names, so that they run at the same time.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::guest::Guest;
use crate::oom_kills;
use crate::support::{Agent, entries, json, sandbox, scratch, stdout_of, tools};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// A job that fell further behind its schedule did not leak at a steady rate.
const MAX_LAG_SECONDS: f64 = 5.0;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The entries of the report's `list` for the job that leaks `resource`.
fn entries_for(report: &Value, list: &str, resource: &str) -> Vec<Value> {
    let mut found = entries(report, list, "resource", resource);
    found.retain(|entry| entry["workload"] == report["jobs"][resource]["workload"]);
    found
}

fn check_lead_and_error(report: &Value, resource: &str) {
    let job = &report["jobs"][resource];
    let (began, ended) = (number(&job["began"]), number(&job["ended"]));
    assert!(ended - began > 200.0, "{resource} ran out too soon: {job}");

    let alerts = entries_for(report, "alerts", resource);
    let alert = alerts.first().unwrap_or_else(|| panic!("no alert for {resource}: {:#}", report["alerts"]));
    let (lead, description) = (ended - number(&alert["time"]), alert["description"].as_str().unwrap());

    let forecasts = entries_for(report, "forecasts", resource);
    let first = number(&forecasts[0]["time"]) - began;
    // In the last seconds, a second or two of delay would dominate the error.
    let judged = forecasts.iter().filter(|forecast| (began + 60.0..ended - 30.0).contains(&number(&forecast["time"])));
    let error = |forecast: &Value| (number(&forecast["seconds"]) / (ended - number(&forecast["time"])) - 1.0).abs();
    let mut errors: Vec<f64> = judged.map(error).collect();
    errors.sort_by(f64::total_cmp);
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!(
        "{resource}: failed after {:.0} s, first forecast at {first:.0} s, alert {lead:.0} s ahead, \
         error {:.1}% (median) and {:.1}% (worst) of {} readings\n  {}: {description}",
        ended - began,
        median * 100.0,
        worst * 100.0,
        errors.len(),
        alert["alertname"],
    );

    assert!(lead >= 60.0, "{resource}: the alert came only {lead:.0} s ahead");
    let (workload, pid) = (job["workload"].as_str().unwrap(), &job["pid"]);
    assert!(description.contains(workload) && description.contains(&format!("(pid {pid})")), "{description}");
    if job["lag"].as_f64().is_some_and(|lag| lag > MAX_LAG_SECONDS) {
        println!("{resource}: the error is not judged, as the job was too starved to leak steadily");
        return;
    }
    // The first reading that this test takes can be a few seconds after the forecast.
    assert!(first <= 65.0, "{resource}: the first forecast came after {first:.0} s");
    assert!(errors[errors.len() * 9 / 10] <= 0.25, "{resource}: errors of {errors:?}");
}

#[test]
#[ignore = "needs the guest"]
fn guest_job_that_leaks_shared_memory_is_named_a_minute_before_its_oom_kill() {
    let report = oom_kills::report_of(Guest::with_shmwarden().copy("config", "/guest/config"), "guest_leak.py");
    let [journal, screen] = ["journal", "screen"].map(|key| report[key].as_str().unwrap());
    println!("{journal}\n{screen}");
    check_lead_and_error(&report, "cgroup_memory");
    for incidents in report["incidents"].as_array().unwrap() {
        let leaker = oom_kills::only_incident(incidents, "leaker.service");
        assert_eq!([&leaker["user"], &leaker["oom"]["reason"]], ["researcher", "shared_memory"]);
        let pid = &report["jobs"]["cgroup_memory"]["pid"];
        assert_eq!([&leaker["pid"], &leaker["holders"][0]["pid"]], [pid, pid]);
        assert!(leaker["history"]["used"].as_array().unwrap().len() > 40, "{leaker}");
    }
    assert!(journal.lines().any(|line| line.contains("leaker.service") && line.contains("reason is shared memory")));

    assert!(number(&report["cache_ratio"]) > 0.9, "the reader's cgroup did not fill: {}", report["cache_ratio"]);
    for fired in report["fired"].as_array().unwrap() {
        let killed = ["leaker.service", "greedy.service", "lsf-1", "lsf-2", "lsf-3"];
        assert!(killed.iter().any(|workload| fired["workload"] == *workload), "{fired}");
    }
    oom_kills::check(&report, 1);
}

#[test]
#[ignore = "takes five minutes, beside the guest's test"]
fn beside_the_guest_pytorch_that_keeps_its_batches_is_named_a_minute_before_it_fails() {
    let programs = (tools::torch(), tools::program("prometheus"), tools::program("prometheus-alertmanager"));
    let (Some(torch), Some(_), Some(_)) = programs else { return };
    sandbox::run(|| {
        let _agent = Agent::start("");
        let mut script = Command::new(tools::PYTHON);
        script.arg("-B").arg(format!("{REPOSITORY}/tests/programs/sandbox_leaks.py"));
        script.arg(format!("{REPOSITORY}/config")).arg(torch).current_dir(scratch("")).stderr(Stdio::inherit());
        let report: Value = serde_json::from_str(&stdout_of(&mut script)).unwrap();
        println!("{}", report["jobs"]);
        let leaks = [("shm_bytes", "shm_full"), ("open_fds", "fd_limit"), ("mappings", "map_count")];
        for (resource, _) in leaks {
            check_lead_and_error(&report, resource);
        }

        let healthy = &report["jobs"]["healthy"];
        assert!(healthy["error"].is_null() && number(&healthy["epochs"]) >= 3.0, "{healthy}");
        for list in ["fired", "forecasts"] {
            assert_eq!(entries(&report, list, "workload", healthy["workload"].clone()), [] as [Value; 0]);
        }

        // A sandbox has no hooks, so a failure is recorded only if a reading happens to catch it.
        let incidents = json(&["incidents"]);
        for (resource, cause) in leaks {
            assert!(report["jobs"][resource]["error"].is_string(), "{resource}: the job did not fail");
            let own = entries(&incidents, "incidents", "workload", report["jobs"][resource]["workload"].clone());
            assert!(own.iter().all(|incident| incident["cause"] == cause), "{resource}: {own:#?}");
        }
        assert_eq!(entries(&incidents, "incidents", "workload", healthy["workload"].clone()), [] as [Value; 0]);
    });
}
