//! Segments that no process holds and no rule collects have an owner, and `doctor` prints the rule for them.

use std::fs;

use serde_json::Value;

use crate::support::agent::FAST_SCAN;
use crate::support::shm::PAGE;
use crate::support::{Agent, Job, entries, entry, json, sandbox, scratch, sh, shm, shmwarden, stdout_of};

const UNCOLLECTED: &str = "shmwarden_uncollected_bytes";

fn leave_sysv_segment() {
    let mut job = Job::python("ctypes.memset(libc.shmat(libc.shmget(0, PAGE, 0o1600), None, 0), 1, PAGE); pause()");
    job.resume();
    job.wait();
}

fn doctor() -> Value {
    serde_json::from_slice(&shmwarden(&["doctor", "--json"]).output().unwrap().stdout).unwrap()
}

#[test]
fn unheld_segments_without_a_rule_are_summed_by_owner() {
    sandbox::run_as_root(|| {
        for (uid, name) in
            [(54321, "psm_0123abcd"), (54322, "data"), (54323, "psm_0123abce"), (54324, "torch_77777_1_1")]
        {
            shm::leave_as(uid, name);
        }
        leave_sysv_segment();
        let _holder = Job::python("create('psm_0123abcf'); create('open'); pause()");
        let agent = Agent::start(&format!("{FAST_SCAN}[[gc.rules]]\naction = 'protect'\nuser = 54323"));
        let (scrape, status) = (agent.wait_for(UNCOLLECTED, &[], 3.0 * PAGE as f64), json(&["status"]));
        for (mount, user, producer) in
            [("/dev/shm", "54321", "python-shm"), ("/dev/shm", "54322", "other"), ("", "root", "sysv")]
        {
            assert_eq!(
                scrape.sum(UNCOLLECTED, &[("mount", mount), ("user", user), ("producer", producer)]),
                PAGE as f64
            );
            let listed = entry(&status, "uncollected", "user", user);
            assert!(listed["producer"] == producer && listed["bytes"] == PAGE, "{listed}");
        }
        let screen = stdout_of(&mut shmwarden(&["status"]));
        assert!(screen.contains("UNCOLLECTED IN") && screen.contains("python-shm  54321"), "{screen}");

        (0..100).for_each(|number| shm::leave_as(60_000 + number, &format!("data-{number}")));
        assert!(agent.wait_for(UNCOLLECTED, &[], 103.0 * PAGE as f64).matching(UNCOLLECTED, &[]).len() <= 34);
    });
}

#[test]
fn the_rules_that_doctor_prints_collect_the_leftovers_and_nothing_else() {
    sandbox::run_as_root(|| {
        for name in ["deepspeed_allreduce_buffer_1_h_2_0", "paddle_77777_1_1", "open_mpi.0000"] {
            shm::leave_as(54321, name);
        }
        shm::leave_as(54322, "psm_0123abcd");
        sh("chmod 644 /dev/shm/psm_0123abcd; head -c 56M /dev/zero > /dev/shm/data");
        leave_sysv_segment();
        let report = doctor();
        assert!(!report.to_string().contains("gc --apply"), "{report:#}");
        let finding = entry(&report, "findings", "cause", "uncollected");
        for named in
            ["User 54321 has 1 deepspeed file", "User root has 1 System V segment", "User root has 1 file (56 MiB)"]
        {
            assert!(finding["evidence"].to_string().contains(named), "{finding:#}");
        }
        let rules = entry(&finding, "fixes", "id", "collect_rule")["snippet"].as_str().unwrap().to_owned();
        assert!(!rules.contains("python-shm"), "no rule collects a file with the wrong mode: {rules}");
        fs::write(scratch("rules.toml"), rules).unwrap();
        assert_eq!(json(&["check-config", "--config", "rules.toml"])["warnings"], serde_json::json!([]));

        shm::leave_as(54323, "open_mpi.0001");
        let apply = ["gc", "--apply", "--min-age", "0s", "--assume-full-view", "--config", "rules.toml"];
        assert_eq!(json(&apply)["freed_bytes"], 4 * PAGE);
        assert_eq!(shm::names(""), ["data", "open_mpi.0001", "psm_0123abcd"]);
    });
}

#[test]
fn doctor_advises_gc_for_a_full_mount_only_once_it_has_an_orphan() {
    sandbox::run(|| {
        sh("head -c 56M /dev/zero > /dev/shm/data");
        shm::leave("torch_77777_1_1");
        let advises_gc = || entries(&entry(&doctor(), "findings", "cause", "shm_full"), "fixes", "id", "gc").len() == 1;
        assert!(!advises_gc(), "the file is too young");
        let _agent = Agent::start("[gc]\nmin_age = 0");
        assert!(advises_gc());
    });
}
