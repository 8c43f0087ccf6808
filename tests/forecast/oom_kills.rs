//! Checks the incidents for the OOM kills of `programs/guest_kills.py`. On cgroup v2, those kills run
//! in the guest of `lead_times`.

use serde_json::Value;

use crate::guest::Guest;

/// Runs a program of this suite in a guest, and returns the report that it prints last.
pub fn report_of(guest: Guest, program: &str) -> Value {
    let guest = guest.copy("tests/programs", "/guest/programs").option("--timeout", "1800");
    let output = guest.run(format!("tests/programs/{program}"));
    serde_json::from_str(output.lines().last().unwrap()).unwrap()
}

#[track_caller]
pub fn only_incident<'a>(incidents: &'a Value, workload: &str) -> &'a Value {
    let all = incidents.as_array().unwrap();
    let own: Vec<_> = all.iter().filter(|incident| incident["workload"] == workload).collect();
    let [incident] = own[..] else { panic!("not one incident of {workload}: {incidents:#}") };
    assert_eq!(incident["cause"], "memory_limit", "{incident}");
    incident
}

/// `other_kills` is the number of kills in the guest besides the four of `guest_kills.py`.
pub fn check(report: &Value, other_kills: usize) {
    // One list from the agent with the default probe, and one from the agent that reads only /proc.
    for incidents in report["incidents"].as_array().unwrap() {
        assert_eq!(incidents.as_array().unwrap().len(), 4 + other_kills, "{incidents:#}");
        assert_ne!(only_incident(incidents, "greedy.service")["oom"]["reason"], "shared_memory");
        for (job, reason) in [("lsf-1", "private_memory"), ("lsf-2", "shared_memory"), ("lsf-3", "shared_memory")] {
            let incident = only_incident(incidents, job);
            assert_eq!(incident["pid"], report["victims"][job], "{incident}");
            assert_eq!(incident["oom"]["reason"], reason, "{incident}");
        }
    }
    // 50 MiB and an interpreter, under limits of 40 MiB of memory and 60 MiB of swap.
    let [with_swap, without] = ["with_swap", "without_swappiness"].map(|key| report[key].as_f64().unwrap());
    assert!((0.5..0.7).contains(&with_swap) && without > 0.85, "{with_swap} with swap, {without} without swappiness");
}

#[test]
#[ignore = "boots a guest of its own, which CI has no time for"]
fn each_kill_on_cgroup_v1_is_one_incident_with_its_victim() {
    let guest = Guest::with_shmwarden().option("--kernel-arg", "systemd.unified_cgroup_hierarchy=0");
    check(&report_of(guest, "guest_kills.py"), 0);
}
