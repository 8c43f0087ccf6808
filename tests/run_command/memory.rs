//! `run` under a real cgroup memory limit, with a real OOM kill.

use serde_json::Value;

use crate::guest::Guest;

/// Runs `memory_job.py` once for each word of `jobs`.
fn reports_of(jobs: &str) -> Vec<Value> {
    let guest = Guest::with_shmwarden().copy("tests/run_command/memory_job.py", "/opt/memory_job.py");
    let list = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&list, jobs).unwrap();
    let printed = guest.copy(&list, "/opt/jobs").run("tests/run_command/memory_guest.sh");
    println!("{printed}");
    printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[track_caller]
fn assert_blames_shared_memory(report: &Value, certainty: &str) {
    let first = &report["findings"][0];
    assert_eq!([&first["cause"], &first["certainty"]], ["memory_limit", certainty]);
    assert!(first["evidence"].to_string().contains("is shared memory"));
    assert!(first["fixes"].to_string().contains("MemoryMax="));
    assert_eq!(report["peaks"]["cgroup_memory"]["limit"], 128 << 20);
}

#[test]
#[ignore = "boots a guest"]
fn in_a_guest_an_oom_kill_is_distinguished_from_any_other_kill() {
    let reports = reports_of("unlinked named kill");
    let [unlinked, named, killed] = &reports[..] else { panic!("three reports were expected") };
    assert_eq!([&unlinked["signal"], &named["signal"], &killed["signal"]], [9, 9, 9]);
    assert_blames_shared_memory(unlinked, "confirmed");
    assert_blames_shared_memory(named, "confirmed");
    assert_eq!(killed["findings"], Value::Array(vec![]));
}

#[test]
#[ignore = "boots a guest"]
fn in_a_guest_an_oom_kill_is_explained_without_the_watcher() {
    let reports = reports_of("named,no-watcher unlinked,late-no-watcher named,no-watcher,workers kill,no-watcher");
    let [named, unlinked, workers, killed] = &reports[..] else { panic!("four reports were expected") };
    assert!(reports.iter().all(|report| report["watched_throughout"] == false));
    assert_eq!([&named["signal"], &unlinked["signal"], &killed["signal"]], [9, 9, 9]);
    assert_blames_shared_memory(named, "confirmed");
    // This file is gone when the job has ended, so only the watcher can have measured it.
    assert_blames_shared_memory(unlinked, "confirmed");
    assert_eq!(workers["exit_code"], 1);
    assert_blames_shared_memory(workers, "likely");
    assert_eq!(killed["findings"], Value::Array(vec![]));
}
