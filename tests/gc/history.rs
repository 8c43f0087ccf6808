//! `gc --history` lists the removals, and `explain` cites them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::support::product::shmwarden_as;
use crate::support::{Agent, entry, json, json_of, sandbox, scratch, sh, shm, shmwarden, stdout_of};
use crate::{APPLY, ENFORCE, collect};

const HISTORY: [&str; 2] = ["gc", "--history"];

fn names(history: &Value) -> Vec<&str> {
    history["removals"].as_array().unwrap().iter().map(|removal| removal["name"].as_str().unwrap()).collect()
}

fn write_error(name: &str) {
    let error = format!(
        "RuntimeError: unable to open shared memory object </{name}> in read-write mode: No such file or directory (2)"
    );
    fs::write(scratch("job.log"), error).unwrap();
}

#[test]
fn an_old_rotated_and_damaged_log_is_listed_newest_first() {
    sandbox::run(|| {
        assert_eq!(names(&json(&HISTORY)), [""; 0]);
        let old = include_str!("../stored_data/cc9bb5f/state/audit.jsonl").replace("2026-", "2021-");
        fs::create_dir_all(scratch("state")).unwrap();
        fs::write(scratch("state/audit.jsonl.1"), old).unwrap();
        fs::write(scratch("state/audit.jsonl"), b"\xff{\"event\":\"removed\",\"na").unwrap();
        shm::leave("nccl-aB3xZ9");
        collect();
        let history = json(&HISTORY);
        assert_eq!(names(&history), ["nccl-aB3xZ9", "torch_77777_1_1", "SYSV93f15dcc"]);
        let removal = entry(&history, "removals", "name", "torch_77777_1_1");
        assert_eq!(
            Value::from_iter(["time", "mount", "user", "allocated_bytes", "rule"].map(|field| removal[field].clone())),
            serde_json::json!(["2021-12-29T10:42:37.434Z", "/dev/shm", "root", 4096, "the default rule"])
        );
        assert_eq!(names(&json(&["gc", "--history", "--producer", "sysv"])), ["SYSV93f15dcc"]);
        let screen = stdout_of(&mut shmwarden(&HISTORY));
        assert!(screen.contains("2021-12-29 10:42:37  torch_77777_1_1") && screen.contains("final"), "{screen}");
        assert_eq!(shmwarden(&["gc", "--history", "--apply"]).output().unwrap().status.code(), Some(2));
    });
}

#[test]
fn a_user_gets_only_their_own_removals_from_the_agent() {
    sandbox::run_as_root(|| {
        shm::leave_as(54321, "torch_77777_1_1");
        shm::leave_as(54322, "torch_54321_1_2");
        let agent = Agent::start(ENFORCE);
        agent.wait_for("shmwarden_gc_removed_total", &[], 2.0);
        fs::set_permissions(scratch("state"), fs::Permissions::from_mode(0o700)).unwrap();
        assert_eq!(names(&json_of(&mut shmwarden_as(54321, &HISTORY))), ["torch_77777_1_1"]);
        let with_unreadable_log = json_of(shmwarden_as(54322, &HISTORY).env("STATE_DIRECTORY", scratch("state")));
        assert_eq!(names(&with_unreadable_log), ["torch_54321_1_2"]);
        write_error("torch_77777_1_1");
        for (uid, is_told) in [(54321, true), (54322, false)] {
            let screen = stdout_of(&mut shmwarden_as(uid, &["explain", "job.log"]));
            assert_eq!(screen.contains("shmwarden's agent removed"), is_told, "{screen}");
        }

        agent.job.signal(nix::sys::signal::Signal::SIGTERM);
        sandbox::eventually("the agent has stopped", || (!scratch("run/agent.sock").exists()).then_some(()));
        let without_agent = json_of(&mut shmwarden_as(54321, &HISTORY));
        assert!(names(&without_agent).is_empty() && without_agent["notes"][0].to_string().contains("needs root"));
        assert_eq!(names(&json(&HISTORY)).len(), 2);
    });
}

#[test]
fn explain_says_when_shmwarden_removed_the_file_and_its_rule_keeps_the_next_one() {
    sandbox::run(|| {
        shm::leave("torch_77777_1_1");
        collect();
        write_error("torch_77777_1_1");
        let diagnosis = json(&["explain", "job.log"]);
        let (finding, text) = (&diagnosis["findings"][0], diagnosis.to_string());
        assert!(finding["cause"] == "removed_externally" && finding["certainty"] == "confirmed", "{diagnosis:#}");
        for cited in ["audit log", "the default rule", json(&HISTORY)["removals"][0]["time"].as_str().unwrap()] {
            assert!(finding["evidence"].to_string().contains(cited), "{diagnosis:#}");
        }
        assert!(!text.contains("logind") && !text.contains("--apply"), "{diagnosis:#}");

        fs::write(scratch("rule.toml"), finding["fixes"][0]["snippet"].as_str().unwrap()).unwrap();
        shm::leave("torch_77777_1_2");
        assert_eq!(json(&[&APPLY[..], &["--config", "rule.toml"]].concat())["freed_bytes"], 0);

        let cites_log = |args: &[&str]| json(args).to_string().contains("audit log");
        assert!(!cites_log(&["explain", "--offline", "job.log"]));
        sh("touch -d '1 hour ago' job.log");
        assert!(!cites_log(&["explain", "job.log"]), "the error came before the removal");
        write_error("torch_77777_1_3");
        assert!(!cites_log(&["explain", "job.log"]), "shmwarden removed another file");
    });
}
