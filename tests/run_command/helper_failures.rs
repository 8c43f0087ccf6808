//! The job keeps running when a helper process of `run` dies or hangs.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::support::{Job, eventually, sandbox, scratch, shmwarden};
use crate::{pid_named, read_report, said, send, state_of, watched_python};

/// At each step, writes far more than the pipes and the watcher's queue hold.
const FLOOD_STDERR: &str = "
for _ in range(int(os.environ['STEPS'])):
    pause()
    sys.stderr.write(('x' * 99 + '\\n') * 80_000)
print('finished', flush=True)
sys.exit(5)";

fn flooding_job(steps: u32) -> Job {
    let job =
        Job::start(watched_python(FLOOD_STDERR).env("STEPS", steps.to_string()).stderr(Stdio::null()).process_group(0));
    job.expect("paused");
    job
}

fn kill_helper(job: &Job, name: &str) {
    let pid = pid_named(job, name);
    send(pid, SIGKILL);
    eventually("the helper has died", || state_of(pid).is_none_or(|state| state == 'Z').then_some(()));
}

fn finish(job: &mut Job) {
    job.resume();
    job.expect("finished");
}

#[test]
fn the_job_outlives_every_helper() {
    sandbox::run(|| {
        let mut job = flooding_job(8);
        let relay = "output-relay";
        for name in [relay, "shmwarden-watch", relay, "signal-monitor", "group-monitor", "job-parent", relay] {
            kill_helper(&job, name);
            job.step();
        }
        finish(&mut job);
        assert_eq!(job.wait().code(), Some(5));
    });
}

#[test]
fn a_stuck_watcher_does_not_block_the_job() {
    sandbox::run(|| {
        let mut job = flooding_job(3);
        let [watcher, python] = ["shmwarden-watch", "python3"].map(|name| pid_named(&job, name));
        send(watcher, SIGSTOP);
        job.step();
        job.step();
        finish(&mut job);
        // A signal shortens the wait for the report.
        eventually("the job is reaped", || state_of(python).is_none().then_some(()));
        job.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!(job.wait().code(), Some(5));
        assert_eq!(state_of(watcher), None);
    });
}

#[test]
fn a_dead_watcher_is_reported_with_the_jobs_status() {
    sandbox::run(|| {
        let mut command = shmwarden(&["run", "--report", "report.json", "--", "sh", "-c", "echo up; read a; exit 5"]);
        let mut job = Job::start(command.stderr(std::fs::File::create(scratch("said")).unwrap()));
        job.expect("up");
        kill_helper(&job, "shmwarden-watch");
        job.resume();
        assert_eq!(job.wait().code(), Some(5));
        assert_eq!(
            said(),
            "shmwarden: the job failed with status 5. The watcher died or hung, so nothing more is known.\n"
        );
        assert!(read_report()["exit_code"] == 5 && read_report()["watched_throughout"] == false);
    });
}

#[test]
fn a_job_that_cannot_be_watched_still_runs() {
    sandbox::run(|| {
        let few_descriptors = format!("ulimit -n 5; exec {} run -- echo ran", crate::BINARY);
        let no_proc = format!("mount -t tmpfs none /proc; exec {} run -- echo ran", crate::BINARY);
        for script in [few_descriptors, no_proc] {
            assert_eq!(sandbox::sh(&format!("unshare --mount sh -c '{script}' 2>said")), "ran");
            let said = std::fs::read_to_string(scratch("said")).unwrap();
            assert!(said.contains("runs unwatched"), "{said}");
        }
    });
}

#[test]
fn a_dead_group_monitor_does_not_kill_the_jobs_workers() {
    sandbox::run(|| {
        let script = "
if os.fork() == 0:
    while not os.path.exists('ended'): libc.usleep(10000)
    open('alive', 'w')
else:
    pause()";
        let mut job = Job::start(watched_python(script).current_dir(scratch("")).process_group(0));
        job.expect("paused");
        kill_helper(&job, "group-monitor");
        job.resume();
        assert!(job.wait().success());
        std::fs::write(scratch("ended"), "").unwrap();
        eventually("the worker goes on", || scratch("alive").exists().then_some(()));
    });
}
