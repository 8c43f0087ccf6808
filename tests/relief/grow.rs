//! The `grow` command.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::product::shmwarden_as;
use crate::support::{Agent, json, mount_tmpfs, sandbox, scratch, sh, shmwarden, stdout_of};
use crate::{Container, MIB, audit_events, audit_records};

#[track_caller]
fn assert_fails(command: &mut Command, expected: &[&str]) {
    let output = command.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && expected.iter().all(|text| error.contains(text)), "{output:?}");
}

#[test]
fn grow_changes_only_the_size_and_records_it() {
    sandbox::run(|| {
        let container = Container::start("size=8m,nr_inodes=500,mode=1770,noexec,nosuid", "");
        let (mount, agent) = (container.mount(), Agent::start(""));
        let options = || sh(&format!("grep ' /dev/shm ' /proc/{}/mountinfo | tail -1", container.pid));
        let before = options();
        assert!(stdout_of(&mut shmwarden(&["grow", &mount, "--size", "16MiB"])).contains("from 8.0 MiB to 16 MiB"));
        let result = json(&["grow", &mount, "--size", "32m"]);
        assert_eq!(
            json!([result["outcome"], result["old_limit"], result["new_limit"]]),
            json!(["raised", 16 * MIB, 32 * MIB])
        );
        assert_eq!(options(), before.replace("size=8192k", "size=32768k"));

        assert_eq!(audit_events(), ["relief_intent", "relief_raised", "relief_intent", "relief_raised"]);
        assert!(audit_records().iter().all(|record| record["by"] == "grow" && record["version"] == 1));
        assert_eq!(json(&["gc", "--history"])["removals"], json!([]));
        let scrape = agent.wait_for("shmwarden_relief_decisions_total", &[("outcome", "raised")], 2.0);
        assert_eq!(scrape.matching("shmwarden_relief_timestamp_seconds", &[("mount", &mount)]).len(), 1);
        assert_eq!(scrape.sum("shmwarden_gc_removed_total", &[]), 0.0);
    });
}

#[test]
fn grow_keeps_to_a_running_agents_cap_and_takes_a_name_as_status_prints_it() {
    sandbox::run(|| {
        let (container, _agent) = (Container::start("size=8m", ""), Agent::start("[relief]\nmax_mount_size = '20MiB'"));
        let status = stdout_of(&mut shmwarden(&["status"]));
        let row = status.lines().find(|row| row.contains(":/dev/shm")).unwrap();
        let printed = &row[..row.find(":/dev/shm").unwrap() + ":/dev/shm".len()];
        assert_fails(&mut shmwarden(&["grow", printed, "--size", "21MiB"]), &["The largest size allowed is 20MiB."]);
        json(&["grow", printed, "--size", "20MiB"]);
        assert_eq!(container.size(), 20 * MIB);
    });
}

#[test]
fn a_refusal_names_its_cause_and_the_largest_size() {
    sandbox::run(|| {
        let (container, unlimited) = (Container::start("size=8m", ""), Container::start("size=0", ""));
        std::fs::write(scratch("config.toml"), "[relief]\nmax_mount_size = '20MiB'").unwrap();
        let grow = |mount: &str, size| shmwarden(&["grow", mount, "--size", size, "--config", "config.toml"]);
        let mount = container.mount();
        assert_fails(&mut grow(&mount, "21MiB"), &["relief.max_mount_size", "The largest size allowed is 20MiB."]);
        for size in ["4MiB", "0"] {
            assert_fails(&mut grow(&mount, size), &["must be above the present one"]);
        }
        assert_fails(&mut grow(&unlimited.mount(), "16MiB"), &["it has no limit"]);
        assert_fails(&mut grow(&container.workload(), "16MiB"), &[&format!("did you mean \"{mount}\"")]);
        assert_eq!((container.size(), audit_events().len()), (8 * MIB, 0));

        std::fs::create_dir(scratch("state/audit.jsonl")).unwrap();
        assert_fails(&mut grow(&mount, "16MiB"), &["cannot write the audit log"]);
        assert_eq!(container.size(), 8 * MIB);
    });
}

#[test]
fn the_hosts_mounts_and_pod_volumes_keep_their_size() {
    sandbox::run(|| {
        let volume = "/run/kubelet/pods/1234/volumes/kubernetes.io~empty-dir/dshm";
        for path in ["/run/scratch", volume] {
            mount_tmpfs(path, "size=8m");
        }
        let own = "mkdir -p /run/own && mount -t tmpfs -o size=8m own /run/own &&";
        let _host_ipc = Container::after("mount --bind /dev/shm /dev/shm", "");
        let borrower = Container::after("mount --bind /run/scratch /dev/shm", "");
        let _pod = Container::after(&format!("mount --bind {volume} /dev/shm"), "");
        let second_path = Container::after(&format!("{own} mount --bind /run/own /dev/shm"), "");
        for (mount, cause) in [
            ("/dev/shm".into(), "belongs to the host"),
            (borrower.mount(), "belongs to the host"),
            ("1234:dshm".into(), "sizeLimit"),
            (second_path.mount(), "also mounted at another path"),
        ] {
            assert_fails(&mut shmwarden(&["grow", &mount, "--size", "128MiB"]), &[cause, "the present one"]);
        }
        let mounts = json(&["status"])["mounts"].as_array().unwrap().clone();
        assert!(mounts.len() == 4 && mounts.iter().all(|mount| mount["size_bytes"].as_u64() <= Some(64 * MIB)));
    });
}

#[test]
fn room_that_one_mount_was_granted_is_withheld_from_the_next_until_it_ends() {
    sandbox::run(|| {
        // A fixed copy, so that other programs on this machine do not move the cap.
        sh("printf 'MemTotal: 1024000 kB\\nMemAvailable: 512000 kB\\n' >meminfo; mount --bind meminfo /proc/meminfo");
        let (first, second) = (Container::start("size=8m", ""), Container::start("size=8m", ""));
        let largest = || {
            let output = shmwarden(&["grow", &second.mount(), "--size", "1GiB", "--json"]).output().unwrap();
            let result: Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(
                output.status.code() == Some(1) && result["reason"].to_string().contains("the node has"),
                "{result}"
            );
            result["max_limit"].as_u64().unwrap() / MIB
        };
        assert_eq!(largest(), 400);
        json(&["grow", &first.mount(), "--size", "300MiB"]);
        assert_eq!(largest(), 100);
        let mut job = first.job;
        job.resume();
        job.wait();
        assert_eq!(largest(), 400);
    });
}

#[test]
fn an_ordinary_user_is_told_that_it_needs_root() {
    sandbox::run_as_root(|| {
        assert_fails(&mut shmwarden_as(1001, &["grow", "web:/dev/shm", "--size", "1GiB"]), &["needs root"]);
    });
}
