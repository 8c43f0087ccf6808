//! The agent under `[relief]`.

use std::process::Command;

use crate::support::agent::FAST_SCAN;
use crate::support::product::BINARY;
use crate::support::{Agent, Job, eventually, json, mount_tmpfs, sandbox, scratch, sh, shmwarden, stdout_of};
use crate::{Container, MIB, audit_events, audit_records};

const DECISIONS: &str = "shmwarden_relief_decisions_total";
const ENFORCE: &str = "[relief]\nmode = 'enforce'\n";
/// Fills 7 MiB.
const NEARLY_FILL: &str = "create('data', (7 << 20) // PAGE)";

/// A script that has `count` more files open, under these limits.
fn open_files(count: u32, soft: u32, hard: u32) -> String {
    format!(
        "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))\n\
         for _ in range({count}): os.dup(0)\npause()"
    )
}

/// The soft and the hard limit.
fn fd_limits(job: &Job) -> String {
    sh(&format!("awk '/open files/ {{ print $4, $5 }}' /proc/{}/limits", job.pid()))
}

#[test]
fn a_filling_mount_grows_up_to_the_cap_and_others_keep_their_size() {
    sandbox::run(|| {
        mount_tmpfs("/run/scratch", "size=8m");
        sh("head -c 60M /dev/zero >/dev/shm/data");
        let borrower = Container::after("mount --bind /run/scratch /dev/shm", NEARLY_FILL);
        let flat = Container::start("size=10m", NEARLY_FILL);
        let script = format!(
            "{NEARLY_FILL}\npause()\ncreate('more', (8 << 20) // PAGE)\npause()\ncreate('last', (4 << 20) // PAGE)"
        );
        let mut leaking = Container::start("size=8m", &script);
        let agent = Agent::start(&format!("{ENFORCE}max_mount_size = '20MiB'"));
        for size in [16 * MIB, 20 * MIB] {
            eventually("the mount grows", || (leaking.size() == size).then_some(()));
            leaking.job.step();
        }
        let scrape = agent.wait_for(DECISIONS, &[("outcome", "refused")], 2.0);
        assert_eq!([leaking.size(), flat.size(), borrower.size()], [20 * MIB, 10 * MIB, 8 * MIB]);
        assert_eq!(scrape.sum("shmwarden_mount_size_bytes", &[("mount", "/dev/shm")]), (64 * MIB) as f64);

        assert_eq!(audit_events(), ["relief_intent", "relief_raised", "relief_intent", "relief_raised"]);
        let labels = [("outcome", "raised"), ("workload", &leaking.workload()), ("mount", &leaking.mount())];
        assert_eq!(scrape.matching("shmwarden_relief_timestamp_seconds", &labels).len(), 1);
        assert!(stdout_of(&mut shmwarden(&["status"])).contains("from 16 MiB to 20 MiB"));
        eventually("the agent has no descriptor into a mount", || {
            (!sh(&format!("ls -l /proc/{}/fd || true", agent.job.pid())).contains("/dev/shm")).then_some(())
        });
    });
}

#[test]
fn inodes_and_the_soft_limit_on_open_files_are_raised() {
    sandbox::run(|| {
        let container = Container::start("size=8m,nr_inodes=100", "for n in range(90): os.close(create(str(n), 0))");
        let (near, far) = (Job::python(&open_files(90, 100, 150)), Job::python(&open_files(60, 100, 150)));
        // This limit was lowered to the count, to forbid new descriptors.
        let lowered = Job::python(&open_files(0, 3, 150));
        let agent = Agent::start(ENFORCE);
        agent.wait_for(DECISIONS, &[("outcome", "raised")], 2.0);
        assert_eq!((container.totals().files(), container.size()), (200, 8 * MIB));
        assert_eq!([&near, &far, &lowered].map(fd_limits), ["150 150", "100 150", "3 150"]);
        assert_eq!(audit_records().iter().filter(|record| record["pid"] == near.pid()).count(), 2);
    });
}

#[test]
fn nothing_changes_until_a_reload_sets_enforce_and_a_dry_run_reports_once() {
    sandbox::run(|| {
        let (container, job) = (Container::start("size=8m", NEARLY_FILL), Job::python(&open_files(90, 100, 1000)));
        let agent = Agent::start(FAST_SCAN);
        let set_mode = |mode| {
            let config = format!("{FAST_SCAN}[relief]\nmode = '{mode}'");
            std::fs::write(&agent.config, config).unwrap();
        };
        agent.wait_for_inventory();
        assert!(agent.scrape().matching(DECISIONS, &[]).is_empty());

        set_mode("dry-run");
        agent.wait_for(DECISIONS, &[("outcome", "would_raise")], 2.0);
        agent.wait_for_inventory();
        assert_eq!(agent.log().matches("dry run: would raise").count(), 2);
        assert_eq!((container.size(), fd_limits(&job), audit_events().len()), (8 * MIB, "100 1000".into(), 0));

        set_mode("enforce");
        agent.wait_for(DECISIONS, &[("outcome", "raised")], 2.0);
        assert_eq!((container.size(), fd_limits(&job)), (16 * MIB, "200 1000".into()));
    });
}

#[test]
fn without_an_audit_log_no_limit_is_raised() {
    sandbox::run(|| {
        std::fs::create_dir_all(scratch("state/audit.jsonl")).unwrap();
        let (container, job) = (Container::start("size=8m", NEARLY_FILL), Job::python(&open_files(90, 100, 1000)));
        let agent = Agent::start(ENFORCE);
        agent.wait_for(DECISIONS, &[("outcome", "failed")], 2.0);
        assert!(agent.log().contains("cannot write the audit log"));
        assert_eq!((container.size(), fd_limits(&job)), (8 * MIB, "100 1000".into()));
    });
}

#[test]
fn an_agent_without_the_privileges_says_so_once_and_so_does_doctor() {
    sandbox::run(|| {
        std::fs::write(scratch("config.toml"), ENFORCE).unwrap();
        let findings = || {
            let output = shmwarden(&["doctor", "--json", "--config", "config.toml"]).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        assert!(findings().contains("no agent answers, so no limit is raised"));
        let agent = Agent::start_with(Command::new("setpriv").args([
            "--bounding-set=-sys_admin",
            BINARY,
            "serve",
            "--config",
            "config.toml",
        ]));
        agent.wait_for_log("CAP_SYS_ADMIN");
        assert!(findings().contains("systemd/relief.conf"));
        assert!(json(&["status"])["agent"]["troubles"].to_string().contains("cannot enlarge a mount"));
        assert_eq!(agent.log().matches("relief.conf").count(), 1);
    });
}
