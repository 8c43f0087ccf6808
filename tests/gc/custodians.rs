//! Jobs whose custodian is hard to identify. Each has an object that is kept only because of its custodian.

use std::path::Path;

use crate::ENFORCE;
use crate::collection::{Collection, under_collection};
use crate::support::job::{container, program_path};
use crate::support::product::BINARY;
use crate::support::tools::PYTHON;
use crate::support::{Agent, Job, eventually, sandbox, scratch, sh, shm, tools};

fn start(python: impl AsRef<Path>, args: &[&str]) -> Job {
    let job = Job::program(python.as_ref(), "handovers.py", args);
    job.expect("paused");
    job
}

/// As with `docker run --ipc=host`.
fn start_in_container(python: &Path, args: &[&str]) -> Job {
    let job = Job::start(container("").arg(python).arg(program_path("handovers.py")).args(args));
    job.expect("paused");
    job
}

fn wait_for_managers(count: &str) {
    eventually("the other managers have ended", || (sh("pgrep -c -r R,S,D torch_shm_manag") == count).then_some(()));
}

#[test]
fn a_reply_outlives_the_helper_that_sent_it() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        for ending in ["exits", "killed"] {
            sh("rm -f helper.sock");
            let mut helper = start(&python, &["helper", ending]);
            let trainer = start_in_container(&python, &["trainer"]);
            helper.step();
            collection.wait_for_passes();
            helper.resume();
            helper.wait();
            wait_for_managers("1");
            collection.assert_job_finishes(trainer);
        }
    });
}

#[test]
fn a_job_keeps_its_tensor_when_its_twin_with_the_same_pids_ends() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        let [mut first, mut second] = ["lingers", "exits"].map(|sender| start_in_container(&python, &["twin", sender]));
        first.step();
        collection.wait_for_passes();
        second.step();
        collection.wait_for_passes();
        first.step();
        collection.assert_job_finishes(first);
        collection.assert_job_finishes(second);
    });
}

fn survives_as_root(job: &str) {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let collection = Collection::start();
        collection.assert_job_finishes(start(python, &[job]));
        collection.end();
    });
}

#[test]
fn a_worker_may_drop_to_another_user_of_a_rootless_container() {
    survives_as_root("user_namespace");
}

#[test]
fn a_job_may_change_its_user_after_its_manager_has_started() {
    survives_as_root("changed_user");
}

#[test]
fn a_job_may_mount_a_dev_shm_after_its_manager_has_started() {
    survives_as_root("private_mount");
}

#[test]
fn a_job_may_leave_its_managers_network_namespace_too() {
    survives_as_root("private_mount_and_network");
}

#[test]
fn one_thread_of_a_job_may_mount_a_dev_shm() {
    survives_as_root("private_mount_in_a_thread");
}

/// The agent's pass covers one mount, and the job's main thread does not have that mount.
#[test]
fn one_thread_of_a_job_may_mount_a_dev_shm_that_the_agent_collects_in() {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let agent = Agent::start(&format!("{ENFORCE}assume_full_view = true"));
        let mut job = start(python, &["private_mount_in_a_thread"]);
        let folder = format!("/proc/{}/root/dev/shm", sh("pgrep -fx 'sleep 600'"));
        for removed in [1.0, 2.0] {
            sh(&format!("umask 077; : >{folder}/nccl-aB3xZ9"));
            agent.wait_for("shmwarden_gc_removed_total", &[("producer", "nccl")], removed);
        }
        job.resume();
        job.expect("done");
    });
}

#[test]
fn a_job_keeps_its_tensor_after_it_executes_another_program() {
    survives_as_root("restarts_itself");
}

#[test]
fn a_jobs_child_keeps_its_tensor_without_a_connection_to_a_manager() {
    survives_as_root("runs_a_task");
}

#[test]
fn a_command_with_another_clock_does_not_use_the_agents_times() {
    let Some(python) = tools::torch() else { return };
    sandbox::run_as_root(|| {
        let collection = Collection::start();
        let job = start(python, &["changed_user"]);
        collection.wait_for_passes();
        sh(&format!("unshare --time --boottime 5000 --fork {BINARY} gc --apply --min-age 0 --assume-full-view"));
        collection.assert_job_finishes(job);
        collection.end();
    });
}

#[test]
fn a_manager_protects_a_tensor_that_was_registered_long_before_its_file_was_created() {
    let (Some(python), Some(_)) = (tools::torch(), tools::program("strace")) else { return };
    under_collection(|collection| {
        let mut job = start(python, &["stalled_creator"]);
        let sender = sh(&format!("pgrep -P {} python", job.pid()));
        let stall = ["-qq", "-I1", "-o", "trace", "-e", "trace=openat", "-e", "inject=openat:delay_enter=2s", "-p"];
        let _tracer = Job::start(std::process::Command::new("strace").args(stall).arg(&sender));
        eventually("strace has attached", || {
            (!sh(&format!("grep TracerPid /proc/{sender}/status")).ends_with("\t0")).then_some(())
        });
        job.step();
        collection.assert_job_finishes(job);
    });
}

#[test]
fn another_job_that_reads_a_queued_file_does_not_become_its_owner() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        let job = Job::program(&python, "tensors.py", &["receive_from_exited_sender"]);
        job.expect("paused");
        let queued = shm::names("torch_").into_iter().find(|name| !name.starts_with(&format!("torch_{}_", job.pid())));
        let mut bystander = start(&python, &["bystander", &queued.unwrap()]);
        collection.wait_for_passes();
        bystander.resume();
        bystander.wait();
        wait_for_managers("1");
        collection.assert_job_finishes(job);
    });
}

#[test]
fn another_job_that_maps_a_queued_file_through_pytorch_does_not_become_its_owner() {
    let Some(python) = tools::torch() else { return };
    under_collection(|collection| {
        let mut bystander = start(&python, &["torch_bystander"]);
        collection.wait_for_passes();
        let job = Job::program(&python, "tensors.py", &["receive_from_exited_sender"]);
        job.expect("paused");
        let is_queued =
            |name: &String| [&job, &bystander].iter().all(|job| !name.starts_with(&format!("torch_{}_", job.pid())));
        std::fs::write(scratch("name"), shm::names("torch_").into_iter().find(is_queued).unwrap()).unwrap();
        bystander.step();
        collection.wait_for_passes();
        bystander.resume();
        bystander.wait();
        wait_for_managers("1");
        collection.assert_job_finishes(job);
    });
}

fn a_slow_worker_gets_its_lock(job: &str, retitled: bool) {
    under_collection(|collection| {
        // What setproctitle does.
        let retitle = "import ctypes
start, end = map(int, open('/proc/self/stat').read().rsplit(')')[1].split()[45:47])
ctypes.memset(start, ord('x'), end - start - 1); ctypes.CDLL(None).prctl(15, b'x')";
        std::fs::write(scratch("sitecustomize.py"), if retitled { retitle } else { "" }).unwrap();
        let mut python = std::process::Command::new(PYTHON);
        let mut launcher = Job::start(python.args([&program_path("handovers.py"), job]).env("PYTHONPATH", scratch("")));
        launcher.expect("paused");
        collection.wait_for_passes();
        launcher.step();
        collection.assert_job_finishes(launcher);
    });
}

#[test]
fn a_lock_outlives_its_tracker_when_python_starts_another() {
    a_slow_worker_gets_its_lock("new_tracker", false);
}

#[test]
fn a_tracker_is_recognised_under_any_process_title() {
    a_slow_worker_gets_its_lock("same_tracker", true);
}

#[test]
fn a_lock_outlives_its_tracker_when_no_other_is_started() {
    a_slow_worker_gets_its_lock("dead_tracker", true);
}

#[test]
fn a_fork_servers_worker_gets_its_lock_without_a_tracker() {
    a_slow_worker_gets_its_lock("dead_tracker_of_fork_server", false);
}

#[test]
fn a_stopped_tracker_does_not_count_as_idle() {
    a_slow_worker_gets_its_lock("stopped_tracker", false);
}
