//! Events in the middle of a pass. strace pauses or kills the collector at a system call.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::product::BINARY;
use crate::support::shm::{self, PAGE};
use crate::support::{Agent, Job, eventually, json, sandbox, scratch, sh, shmwarden, tools};
use crate::{APPLY, ENFORCE, assert_kept, audit_records, collect};

const FOLDER: &str = "joblib_memmapping_folder_77777_0f_1";

/// `gc --apply` under strace, which applies `injection` to the system call `call`. `only` has more strace options.
fn traced(call: &str, injection: &str, only: &[&str]) -> Command {
    let mut command = Command::new("strace");
    command.args([
        "-f",
        "-qq",
        "-o",
        "trace",
        "-e",
        &format!("trace={call}"),
        "-e",
        &format!("inject={call}:{injection}"),
    ]);
    command.args(only).arg(BINARY).args(APPLY).args(["--json", "--probe", "procfs"]).current_dir(scratch(""));
    command
}

/// Runs a pass that is paused before its first `call` until `meanwhile` has run.
fn pass_paused_at<T>(call: &str, only: &[&str], meanwhile: impl FnOnce() -> T) -> (Value, T) {
    let pass = Job::start(&mut traced(call, "delay_enter=1000s:when=1", &[only, &["-I1"]].concat()));
    eventually("the pass is paused", || {
        std::fs::read_to_string(scratch("trace")).ok().filter(|trace| trace.contains(call))
    });
    let result = meanwhile();
    // Killing strace lets the collector continue.
    pass.signal(nix::sys::signal::Signal::SIGKILL);
    (serde_json::from_str(&pass.line()).unwrap(), result)
}

#[test]
fn a_job_that_starts_in_mid_pass_is_seen() {
    let Some(_) = tools::program("strace") else { return };
    sandbox::run(|| {
        let start = || Job::python("os.close(create(f'__KMP_REGISTERED_LIB_{os.getpid()}_0')); pause()");
        let (pass, job) = pass_paused_at("getdents64", &["-P", "/dev/shm"], start);
        assert_kept(&pass, &format!("__KMP_REGISTERED_LIB_{}_0", job.pid()), "which may have made it, still runs");
    });
}

#[test]
fn a_name_that_is_replaced_during_its_removal_keeps_the_new_file() {
    let Some(_) = tools::program("strace") else { return };
    sandbox::run(|| {
        shm::leave("nccl-Racing");
        let (pass, _) = pass_paused_at("renameat2", &[], || sh("cd /dev/shm; echo new >new; mv new nccl-Racing"));
        assert_kept(&pass, "nccl-Racing", "it has changed");
        assert_eq!((shm::names("").len(), sh("cat /dev/shm/nccl-Racing")), (1, "new".into()));
    });
}

#[test]
fn a_file_that_is_opened_during_its_removal_stays() {
    let Some(_) = tools::program("strace") else { return };
    sandbox::run(|| {
        shm::leave("nccl-Racing");
        let (pass, opener) = pass_paused_at("renameat2", &[], || {
            let opener = Job::python(
                "print('paused', flush=True); print(os.fstat(os.open('/dev/shm/nccl-Racing', 0)).st_nlink)",
            );
            eventually("the opener waits", || sh("cat /proc/locks").contains("BREAKING").then_some(()));
            opener
        });
        assert_kept(&pass, "nccl-Racing", "a process has it open");
        opener.expect("1");
    });
}

#[test]
fn a_kill_at_any_step_loses_nothing_and_the_next_pass_finishes() {
    let Some(_) = tools::program("strace") else { return };
    sandbox::run(|| {
        let _job = Job::python("create_leftover('nccl-inUse1'); pause()");
        let mut renamed_leftovers = 0;
        for (call, count) in [("flock", 1), ("write", 2), ("fdatasync", 1), ("renameat2", 2), ("unlinkat", 4)] {
            for nth in 1..=count {
                shm::leave("nccl-Orphan");
                sh(&format!("rm -rf state; cd /dev/shm; mkdir {FOLDER}; echo >{FOLDER}/1.pkl; echo >{FOLDER}/2.pkl"));
                let killed =
                    traced(call, &format!("signal=KILL:when={nth}"), &[]).stdout(Stdio::null()).status().unwrap();
                assert!(!killed.success(), "{call} {nth} was never reached");
                let intended = |name: &str| audit_records().iter().any(|record| record["name"] == name);
                assert!([FOLDER, "nccl-Orphan"].iter().all(|name| shm::exists(name) || intended(name)), "{call} {nth}");
                renamed_leftovers += shm::names(".shmwarden").len();
                json(&[&APPLY[..], &["--probe", "procfs"]].concat());
                assert_eq!(shm::names(""), ["nccl-inUse1"], "{call} {nth}");
            }
        }
        assert!(renamed_leftovers >= 4);
    });
}

#[test]
fn a_name_that_a_killed_collector_changed_is_restored_and_judged_again() {
    sandbox::run(|| {
        shm::leave(".shmwarden-removing.5.precious");
        let agent = Agent::start(ENFORCE);
        eventually("the name is restored", || (shm::names("") == ["precious"]).then_some(()));
        eventually("the audit log has the restore", || {
            audit_records().pop().filter(|record| record["event"] == "restored")
        });
        assert_eq!(agent.scrape().sum("shmwarden_gc_removed_total", &[]), 0.0);
    });
}

#[test]
fn two_collectors_at_once_remove_each_orphan_once() {
    sandbox::run(|| {
        let _job = Job::python("create_leftover('nccl-inUse1'); pause()");
        for second_log in ["state", "elsewhere"] {
            (0..2000).for_each(|number| shm::leave(format!("torch_77777_1_{number}")));
            let start = |log| Job::start(shmwarden(&APPLY).arg("--json").env("STATE_DIRECTORY", scratch(log)));
            let passes =
                ["state", second_log].map(start).map(|pass| serde_json::from_str::<Value>(&pass.line()).unwrap());
            let freed: u64 = passes.iter().chain([&collect()]).map(|pass| pass["freed_bytes"].as_u64().unwrap()).sum();
            assert_eq!((freed, shm::names("")), (2000 * PAGE, vec!["nccl-inUse1".into()]));
        }
    });
}

#[test]
fn a_rule_that_is_added_in_mid_pass_stops_the_pass() {
    sandbox::run(|| {
        sh("seq -f /dev/shm/torch_77777_1_%g 2000 | (umask 077; xargs touch); mkdir -p state");
        // The pass has chosen its objects, and waits for the audit log's lock.
        let lock = "import fcntl; fcntl.flock(log := open('state/audit.lock', 'a'), fcntl.LOCK_EX); pause()";
        let holder = Job::python(lock);
        let agent = Agent::start(ENFORCE);
        eventually("the pass waits", || (sh("ls -l /proc/*/fd 2>/dev/null | grep -c audit.lock") == "2").then_some(()));
        std::fs::write(scratch("config.toml"), format!("{ENFORCE}[[gc.rules]]\naction = 'protect'")).unwrap();
        agent.wait_for_log("reloaded");
        holder.kill();
        agent.wait_for_log("removed");
        assert_eq!(shm::names("torch_").len(), 2000 - 256, "only the current batch is removed");
    });
}
