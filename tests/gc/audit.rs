//! The audit log: every removal is recorded first, and nothing is removed without a record.

use serde_json::json;

use crate::support::shm::{self, PAGE};
use crate::support::{Agent, json, mount_tmpfs, sandbox, scratch, sh, shmwarden};
use crate::{APPLY, ENFORCE, audit_records, collect};

#[test]
fn a_removal_is_recorded_before_and_after_even_after_a_torn_line() {
    sandbox::run(|| {
        sh("mkdir state; printf '{\"version\":1,\"eve' >state/audit.jsonl");
        shm::leave("torch_77777_1_1");
        collect();
        sh("sed -i 1d state/audit.jsonl");
        let [intent, outcome] = &audit_records()[..] else { panic!("{:#?}", audit_records()) };
        let both = json!({
            "version": 1, "by": "gc", "mount": "/dev/shm", "name": "torch_77777_1_1", "producer": "torch",
            "allocated_bytes": PAGE, "uid": 0, "user": "root", "rule": "the default rule",
        });
        for (field, expected) in both.as_object().unwrap() {
            assert_eq!([&intent[field], &outcome[field]], [expected; 2], "{field}");
        }
        assert_eq!(
            [&intent["event"], &outcome["event"], &intent["evidence"]["view"]],
            ["intent", "removed", "own_mount"]
        );
        assert_eq!(intent["evidence"]["dead_creator_pid"], 77777);
    });
}

#[test]
fn nothing_is_removed_while_the_log_cannot_be_written() {
    sandbox::run(|| {
        shm::leave("torch_77777_1_1");
        mount_tmpfs(scratch("state"), "size=16k");
        for (breakage, repair) in [
            ("head -c 16k /dev/zero >state/filler", "rm state/filler"),
            ("mount -o remount,ro state", "mount -o remount,rw state"),
            ("rm -f state/audit.jsonl; ln -s /dev/null state/audit.jsonl", "rm state/audit.jsonl"),
            ("mkfifo state/audit.jsonl", "rm state/audit.jsonl"),
        ] {
            sh(breakage);
            let output = shmwarden(&APPLY).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(1) && message.contains("cannot write the audit log"),
                "{breakage}: {message}"
            );
            assert!(shm::exists("torch_77777_1_1"), "{breakage}");
            sh(repair);
        }

        sh("mount -o remount,ro state");
        let agent = Agent::start(ENFORCE);
        let scrape = agent.wait_for("shmwarden_gc_last_pass_successful", &[], 0.0);
        assert!(scrape.sum("shmwarden_gc_errors_total", &[("stage", "audit")]) > 0.0 && shm::exists("torch_77777_1_1"));
        sh("mount -o remount,rw state");
        agent.wait_for("shmwarden_gc_removed_total", &[], 1.0);
        assert_eq!(agent.log().matches("cannot write the audit log").count(), 1);
    });
}

#[test]
fn root_writes_through_no_hard_link_in_the_agents_folder_and_leaves_the_log_to_the_agents_user() {
    sandbox::run_as_root(|| {
        shm::leave("torch_77777_1_1");
        sh("mkdir state; chown 1001 state; touch other; ln other state/audit.jsonl");
        let output = shmwarden(&APPLY).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("second hard link") && shm::exists("torch_77777_1_1"));
        sh("rm state/audit.jsonl");
        collect();
        assert_eq!(sh("stat -c %s other; stat -c %u state/audit.jsonl"), "0\n1001");
    });
}

#[test]
fn the_log_stays_within_its_size() {
    sandbox::run(|| {
        (0..3000).for_each(|number| shm::leave(format!("torch_77777_1_{number}")));
        std::fs::write(scratch("small.toml"), "[gc]\naudit_max_size = '1MiB'").unwrap();
        assert_eq!(json(&[&APPLY[..], &["--config", "small.toml"]].concat())["freed_bytes"], 3000 * PAGE);
        let size: u64 = sh("cat state/audit.jsonl* | wc -c").parse().unwrap();
        assert!((1 << 18..=1 << 20).contains(&size), "{size}");
        assert_eq!(audit_records().last().unwrap()["event"], "removed");
    });
}
