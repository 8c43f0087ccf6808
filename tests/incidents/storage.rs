//! A state directory that is full, read-only or corrupt, and an agent that is killed while it writes.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use serde_json::Value;

use crate::helpers::{FILL_DESCRIPTORS, list, old_record, stop, wait_for_incidents, write_state};
use crate::support::product::BINARY;
use crate::support::{Agent, Job, eventually, json, mount_tmpfs, sandbox, scratch, sh, shmwarden, stdout_of, tools};

fn pids(incidents: &[Value]) -> Vec<u64> {
    incidents.iter().map(|incident| incident["pid"].as_u64().unwrap()).collect()
}

#[test]
fn incidents_are_served_while_the_state_directory_is_full_or_read_only() {
    sandbox::run(|| {
        mount_tmpfs(scratch("state"), "size=16k");
        sh("head -c 16k /dev/zero > state/ballast");
        let agent = Agent::start("");
        let _first = Job::python(FILL_DESCRIPTORS);
        wait_for_incidents(1);
        agent.wait_for_log("No space left on device");
        eventually("the error is counted", || {
            (agent.scrape().sum("shmwarden_errors_total", &[("source", "incidents")]) > 0.0).then_some(())
        });
        sh("rm state/ballast");
        agent.wait_for_log("incidents are saved to disk again");
        stop(agent);

        sh("mount -o remount,ro state");
        let agent = Agent::start("");
        let _second = Job::python(FILL_DESCRIPTORS);
        wait_for_incidents(2);
        agent.wait_for_log("Read-only file system");
    });
}

#[test]
fn a_corrupt_state_directory_loses_only_the_damaged_records() {
    sandbox::run(|| {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..100_000).map(|_| random.u8(..)).collect();
        let (first, second) = (old_record(1, 8), old_record(2, 8));
        write_state("incidents.jsonl", [first.as_bytes(), &noise, b"\n", second.as_bytes(), &noise].concat());
        sh("mkfifo state/incidents.1.jsonl");
        let screen = stdout_of(&mut shmwarden(&["incidents"]));
        assert!(screen.contains("damaged lines") && screen.contains("not a regular file"), "{screen}");

        let fd_filler = Job::python(FILL_DESCRIPTORS);
        let agent = Agent::start("");
        agent.wait_for_log("damaged lines");
        wait_for_incidents(3);
        stop(agent);
        assert_eq!(pids(&list(&json(&["incidents"]))), [fd_filler.pid().into(), 2, 1]);

        sh("rm -r state; echo > state");
        let output = shmwarden(&["incidents"]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("Not a directory"), "{output:?}");
        let _agent = Agent::start("");
        assert_eq!(pids(&wait_for_incidents(1)), [u64::from(fd_filler.pid())]);
    });
}

/// Runs `serve` under strace, which traces only the system calls on the incident files.
fn traced_agent(options: &[&str]) -> Job {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-qq", "-o", "trace", "-e", "trace=/^(openat|write|fdatasync|rename.*)$"]).args(options);
    for name in ["incidents.jsonl", "incidents.1.jsonl"] {
        strace.arg("-P").arg(scratch("state").join(name));
    }
    Job::start(strace.args([BINARY, "serve", "--probe=procfs"]))
}

#[test]
fn a_kill_at_any_step_of_writing_loses_no_record_and_repeats_none() {
    let Some(_) = tools::program("strace") else { return };
    sandbox::run(|| {
        // The file is full and ends in a torn line, so that the next record needs every step of writing.
        let prepare = || {
            sh("rm -rf state");
            write_state("incidents.jsonl", old_record(1, 8) + &old_record(2, 8) + &" ".repeat(2 << 20) + "{\"vers");
        };
        let fd_filler = Job::python(FILL_DESCRIPTORS);
        prepare();
        let mut agent = traced_agent(&[]);
        wait_for_incidents(3);
        sh(&format!("kill {}", agent.child_pid()));
        agent.wait();
        let trace = sh("cat trace");
        let steps: Vec<_> = trace.lines().filter_map(|line| line.split_once('(')?.0.split(' ').next_back()).collect();
        assert!(steps.len() >= 8 && steps.iter().any(|call| call.starts_with("rename")), "{trace}");

        for (index, call) in steps.iter().enumerate() {
            let nth = steps[..=index].iter().filter(|earlier| *earlier == call).count();
            prepare();
            let status = traced_agent(&["-e", &format!("inject={call}:signal=KILL:when={nth}")]).wait();
            assert_eq!(status.signal(), Some(9), "{call} number {nth}");
            stop(Agent::start_with(&mut shmwarden(&["serve", "--probe=procfs"])));
            assert_eq!(pids(&list(&json(&["incidents"]))), [fd_filler.pid().into(), 2, 1], "{call} number {nth}");
        }
    });
}
