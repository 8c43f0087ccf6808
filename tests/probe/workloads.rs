//! Naming workloads from real cgroups. No scheduler runs: `guest_workloads.sh` creates the cgroups that each would.

use serde_json::Value;

use crate::guest::Guest;

/// The workload of each of the script's jobs, its `hpc_job`, and its memory limit in MiB.
type Job = (&'static str, &'static str, Option<u64>);

#[track_caller]
fn check(guest: Guest, jobs: &[Job]) {
    let output = guest.option("--timeout", "1800").run("tests/probe/guest_workloads.sh");
    let [by_procfs, by_bpf, status, scrape] = output.split("=====\n").collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    for (&(workload, hpc_job, limit), number) in jobs.iter().zip(1..) {
        for listing in [by_procfs, by_bpf] {
            let listing: Value = serde_json::from_str(listing).unwrap();
            let job = crate::support::entry(&listing, "processes", "command", format!("job{number}"));
            assert_eq!(job["workload"], workload);
        }
        let label = format!("workload=\"{workload}\"");
        let series = |name: &str| {
            scrape.lines().find(|line| line.starts_with(&format!("shmwarden_{name}{{")) && line.contains(&label))
        };
        let held = series("workload_shm_bytes").unwrap_or_else(|| panic!("no {workload} in {scrape}"));
        let found = held.split_once("hpc_job=\"").map_or("", |(_, rest)| rest.split('"').next().unwrap());
        assert_eq!((found, held.rsplit(' ').next()), (hpc_job, Some("1048576")), "{held}");
        let bytes = series("workload_memory_limit_bytes").and_then(|line| line.rsplit(' ').next()?.parse::<u64>().ok());
        assert_eq!(bytes, limit.map(|mib| mib << 20), "{workload}");
        assert!(status.contains(&format!("\"{workload}\"")), "no {workload} in {status}");
    }
    let mut unread = scrape.lines().filter(|line| line.starts_with("shmwarden_blind") && line.contains("cgroup"));
    assert!(unread.all(|line| line.ends_with(" 0")), "{scrape}");
}

#[test]
#[ignore = "boots a guest"]
fn in_a_guest_each_job_on_cgroup_v2_is_a_workload() {
    check(
        Guest::with_shmwarden(),
        &[
            ("pbs-12345", "12345", Some(101)),
            ("pbs-12346[2]", "12346[2]", Some(102)),
            ("htcondor-slot1_1@gpu3.example", "", Some(103)),
            ("htcondor-slot1_2@gpu3.example", "", Some(104)),
            ("slurm-81234", "81234", Some(105)),
            // The Slurm job around this slot has the tighter limit.
            ("htcondor-slot1@glidein_7@gpu3", "81234", Some(105)),
            ("slurmstepd.scope", "", None),
        ],
    );
}

#[test]
#[ignore = "boots a guest of its own, which CI has no time for"]
fn each_job_on_cgroup_v1_is_a_workload() {
    check(
        Guest::with_shmwarden().option("--kernel-arg", "systemd.unified_cgroup_hierarchy=0"),
        &[
            ("pbs-12[3].head", "12[3].head", Some(101)),
            ("htcondor-slot1_1@gpu3.example", "", Some(102)),
            ("slurm-81234", "81234", None),
            ("slurm-81235", "81235", None),
        ],
    );
}
