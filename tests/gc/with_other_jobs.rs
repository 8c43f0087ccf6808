//! A killed job's objects are removed although other jobs' custodians still run.

use std::path::Path;
use std::process::Command;

use crate::support::job::{container, program_path};
use crate::support::product::{as_user, shmwarden_as};
use crate::support::{Agent, Job, eventually, json_of, sandbox, scratch, sh, shm, shmwarden, tools};
use crate::{APPLY, ENFORCE, audit_records};

fn start_under(mut wrapper: Command, python: &Path, job: &str) -> Job {
    // Other users may not be able to read the repository.
    std::fs::copy(program_path("tensors.py"), scratch("tensors.py")).unwrap();
    let job = Job::start(wrapper.arg(python).args(["tensors.py", job]));
    job.expect("paused");
    job
}

fn start(python: &Path, job: &str) -> Job {
    start_under(Command::new("env"), python, job)
}

/// Kills the job with its workers and custodians, as killing a cgroup does.
fn kill_whole_job(job: Job) {
    let children_of = |parents: &str| sh(&format!("pgrep -d, -P {parents} || echo {parents}"));
    let children = children_of(&job.pid().to_string());
    let all = format!("{} {children} {}", job.pid(), children_of(&children)).replace(',', " ");
    sh(&format!("kill -STOP {all}; kill -KILL {all}"));
    job.kill();
}

fn start_agent(probe: &str) -> Agent {
    std::fs::write(scratch("config.toml"), format!("{ENFORCE}assume_full_view = true")).unwrap();
    Agent::start_with(&mut shmwarden(&["serve", "--config", "config.toml", "--probe", probe]))
}

#[track_caller]
fn assert_removed_because(agent: &Agent, producer: &str, at_least: f64, exclusion: &str) {
    let removed = || agent.scrape().sum("shmwarden_gc_removed_total", &[("producer", producer)]);
    eventually("the killed job's objects are removed", || (removed() >= at_least).then_some(()));
    let mut intents =
        audit_records().into_iter().filter(|record| record["event"] == "intent" && record["producer"] == producer);
    assert!(intents.any(|intent| intent["evidence"]["custodians_excluded"][exclusion] == 1), "{:#?}", audit_records());
}

fn finish(mut job: Job) {
    job.resume();
    job.expect("done");
}

#[test]
fn an_older_job_that_keeps_making_tensors_does_not_prevent_removal() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let agent = start_agent("procfs");
        let older = start_under(container(""), &python, "keep_busy");
        let killed = start(&python, "hold");
        agent.wait_for_inventory();
        kill_whole_job(killed);
        assert_removed_because(&agent, "torch", 5.0, "not_connected");
        finish(older);
    });
}

#[test]
fn batches_that_no_scan_saw_held_are_removed_while_an_older_job_is_busy() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let agent = start_agent("auto");
        let (older, killed) = (start(&python, "keep_busy"), start(&python, "stall_with_queued_batches"));
        agent.wait_for_inventory();
        kill_whole_job(killed);
        assert_removed_because(&agent, "torch", 4.0, "not_connected");
        finish(older);
    });
}

#[test]
fn files_of_a_job_that_no_scan_saw_are_removed_despite_an_idle_notebook() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let agent = start_agent("auto");
        let notebook = start(&python, "hold");
        agent.wait_for_inventory();
        Command::new(&python).args([&program_path("tensors.py"), "die_at_once"]).status().unwrap();
        assert_removed_because(&agent, "torch", 1.0, "idle");
        finish(notebook);
    });
}

/// Each pod has its own network namespace, whose sockets `sock_diag` does not show to the agent.
#[test]
fn a_restarted_pods_orphans_are_removed_while_another_pod_is_busy() {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let pod = |number: u32| {
            let volume =
                format!("/run/pods/{number:08}-0000-0000-0000-000000000000/volumes/kubernetes.io~empty-dir/shm");
            sh(&format!("mkdir -p {volume}; mountpoint -q {volume} || mount -t tmpfs shm {volume}"));
            let mut pod = container(&format!("mount --bind {volume} /dev/shm"));
            pod.args(["unshare", "--net"]);
            pod
        };
        let other = start_under(pod(1), &python, "keep_busy");
        pod(2).arg(&python).args([&program_path("tensors.py"), "die_at_once"]).status().unwrap();
        // A process counts as newer than an object only if it started more than two seconds later.
        std::thread::sleep(std::time::Duration::from_millis(2100));
        let restarted = start_under(pod(2), &python, "keep_busy");
        assert_removed_because(&start_agent("procfs"), "torch", 1.0, "no_access");
        [other, restarted].into_iter().for_each(finish);
    });
}

#[test]
fn bpf_distinguishes_two_jobs_in_another_network_namespace() {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let agent = start_agent("bpf");
        sh("touch network; unshare --net=network true");
        let inside = || {
            let mut command = Command::new("nsenter");
            command.arg("--net=network");
            command
        };
        let (older, killed) = (start_under(inside(), &python, "keep_busy"), start_under(inside(), &python, "hold"));
        agent.wait_for_inventory();
        kill_whole_job(killed);
        assert_removed_because(&agent, "torch", 5.0, "not_connected");
        finish(older);
    });
}

#[test]
fn a_users_locks_are_removed_although_root_has_a_tracker() {
    sandbox::run_as_root(|| {
        let agent = start_agent("auto");
        let with_lock = "import multiprocessing; lock = multiprocessing.get_context('spawn').Lock(); pause()";
        let _roots_job = Job::python(with_lock);
        let killed = Job::python_under(as_user(1001), with_lock);
        agent.wait_for_inventory();
        kill_whole_job(killed);
        assert_removed_because(&agent, "python-semaphore", 1.0, "not_connected");
        assert_eq!(shm::names("sem.mp-").len(), 1, "root's job must keep its lock");
    });
}

#[test]
fn without_root_or_an_agent_a_user_collects_despite_another_users_job_and_their_own_newer_job() {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let theirs = start_under(as_user(1002), &python, "keep_busy");
        kill_whole_job(start_under(as_user(1001), &python, "hold"));
        std::thread::sleep(std::time::Duration::from_millis(2100));
        let newer = start_under(as_user(1001), &python, "hold");
        let pass = json_of(&mut shmwarden_as(1001, &[&APPLY[..], &["--producer", "torch"]].concat()));
        assert_eq!(pass["freed_bytes"], 5 * 2 * shm::PAGE, "{pass:#}");
        [theirs, newer].into_iter().for_each(finish);
    });
}
