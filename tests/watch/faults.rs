//! Whatever happens to a part of `run`, the job goes on.

use std::process::Stdio;

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::support::{Job, eventually, sandbox, scratch};
use crate::{part_of, send, state_of, watched_python};

/// Writes far more than pipes and backlogs hold, at each step.
const TALKER: &str = "
for _ in range(int(os.environ['STEPS'])):
    pause()
    sys.stderr.write(('x' * 99 + '\\n') * 80_000)
print('finished', flush=True)
sys.exit(5)";

fn talker(steps: u32) -> Job {
    let job = Job::start(watched_python(TALKER).env("STEPS", steps.to_string()).stderr(Stdio::null()));
    job.expect("paused");
    job
}

fn kill_part(job: &Job, name: &str) {
    let pid = part_of(job, name);
    send(pid, SIGKILL);
    eventually("it is reaped", || state_of(pid).is_none().then_some(()));
}

fn finish(job: &mut Job) {
    job.resume();
    job.expect("finished");
}

#[test]
fn the_job_outlives_every_watcher_and_relay() {
    sandbox::run(|| {
        let mut job = talker(7);
        for name in ["shmwarden-watch", "output-relay"].repeat(3) {
            kill_part(&job, name);
            job.step();
        }
        finish(&mut job);
        assert_eq!(job.wait().code(), Some(5));
    });
}

#[test]
fn a_stuck_watcher_does_not_hold_up_the_job() {
    sandbox::run(|| {
        let mut job = talker(3);
        let watcher = part_of(&job, "shmwarden-watch");
        send(watcher, SIGSTOP);
        job.step();
        job.step();
        finish(&mut job);
        // Cuts short the wait for the report.
        eventually("the job is reaped", || {
            sandbox::sh(&format!("pgrep -P {} python3 || true", job.pid())).is_empty().then_some(())
        });
        job.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!(job.wait().code(), Some(5));
        assert_eq!(state_of(watcher), None);
    });
}

#[test]
fn the_job_and_its_output_outlive_everything_called_shmwarden() {
    sandbox::run(|| {
        let mut job = talker(2);
        let relay = part_of(&job, "output-relay");
        assert_eq!(sandbox::sh(&format!("ps -o args= -p {relay}")), "output-relay");
        kill_part(&job, "shmwarden-watch");
        job.signal(SIGKILL);
        job.step();
        finish(&mut job);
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
