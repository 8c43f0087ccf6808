//! Each signal reaches the job once, however it was addressed.

use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal::{self, *};

use crate::support::job::container;
use crate::support::{Job, eventually, sandbox};
use crate::{BINARY, PYTHON, compare_bash, compare_python, pid_named, send, state_of, watched_python};

/// Prints the number of each signal as it arrives.
const ECHO_SIGNALS: &str = "
import signal
wanted = signal.valid_signals() - {signal.SIGTSTP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print('ready', flush=True)
while True:
    print(int(signal.sigwait(wanted)), flush=True)";

fn echoing_job(before: &str) -> Job {
    let job = Job::start(watched_python(&format!("{before}\n{ECHO_SIGNALS}")).process_group(0));
    job.expect("ready");
    job
}

/// Signals are passed on in order, so a second copy would arrive before SIGPWR, which serves as a marker.
#[track_caller]
fn expect_once(job: &Job, signal: Signal) {
    job.expect(&(signal as i32).to_string());
    job.signal(SIGPWR);
    job.expect(&(SIGPWR as i32).to_string());
}

#[test]
fn a_signal_to_run_alone_is_passed_on() {
    sandbox::run(|| {
        let job = echoing_job("");
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT, SIGABRT] {
            job.signal(signal);
            expect_once(&job, signal);
        }
        sandbox::sh(&format!("kill -40 {}", job.pid()));
        job.expect("40");
    });
}

#[test]
fn a_signal_to_the_process_group_is_not_doubled() {
    sandbox::run(|| {
        // The second job calls setpgid as `timeout` does. That call changes nothing for a group's leader.
        for before in ["", "os.setpgid(0, 0)"] {
            let job = echoing_job(before);
            for signal in [SIGINT, SIGTERM, SIGUSR1, SIGINT] {
                send(-(job.pid() as i32), signal);
                expect_once(&job, signal);
            }
        }
    });
}

#[test]
fn a_signal_to_each_process_in_turn_is_not_doubled() {
    sandbox::run(|| {
        let job = echoing_job("");
        let mut everyone = vec![job.pid() as i32];
        let parts = ["shmwarden-watch", "job-parent", "python3", "signal-monitor", "group-monitor", "output-relay"];
        everyone.extend(parts.map(|name| pid_named(&job, name)));
        for _ in ["as systemd does", "children first"] {
            everyone.iter().for_each(|&pid| send(pid, SIGTERM));
            expect_once(&job, SIGTERM);
            everyone.reverse();
        }
    });
}

#[test]
fn a_signal_to_the_jobs_parent_reaches_the_launcher() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"rm -f told; trap 'echo the shell was told; touch told' USR1
            $RUN sh -c 'kill -USR1 $PPID; until [ -e told ]; do sleep 0.02; done' &
            wait $!; wait $!; echo $?"#,
        );
        assert_eq!(printed, "the shell was told\n0\n");
    });
}

#[test]
fn run_stops_and_continues_with_the_job() {
    sandbox::run(|| {
        let mut job = Job::start(watched_python("pause(); pause(); sys.exit(4)").process_group(0));
        job.expect("paused");
        let (run, python) = (job.pid() as i32, pid_named(&job, "python3"));
        let both_are =
            |state| eventually("both follow", || ([run, python].map(state_of) == [Some(state); 2]).then_some(()));
        for (target, stop) in [(run, SIGTSTP), (run, SIGSTOP), (python, SIGSTOP), (-run, SIGTSTP), (-run, SIGSTOP)] {
            send(target, stop);
            both_are('T');
            send(target, SIGCONT);
            both_are('S');
        }
        job.step();
        job.resume();
        assert_eq!(job.wait().code(), Some(4));
    });
}

#[test]
fn as_a_containers_first_process_run_reaps_orphans_and_passes_on_sigterm() {
    sandbox::run(|| {
        let script = "
import os, time
for _ in range(20):
    os.system('true &')
def zombies():
    return os.popen('ps -o stat= --ppid 1').read().count('Z')
while zombies():
    time.sleep(0.02)
print('reaped', flush=True)
time.sleep(600)";
        let mut job = Job::start(container("").args([BINARY, "run", "--", PYTHON, "-c", script]));
        job.expect("reaped");
        send(job.child_pid() as i32, SIGTERM);
        assert_eq!(job.wait().code(), Some(143));
    });
}

#[test]
fn a_handler_runs_before_a_sigkill_that_follows_soon() {
    sandbox::run(|| {
        // A loaded machine may not run the handler in time, with or without `run`, so one success is enough.
        let printed = compare_python(
            "
def is_handled(send):
    job = start('signal(SIGTERM, lambda *_: print(\"saved\")); print(); time.sleep(600)', stdout=subprocess.PIPE)
    job.stdout.readline()
    send(job.pid, SIGTERM)
    time.sleep(0.03)
    send(job.pid, SIGKILL)
    return b'saved' in job.communicate()[0]
print(until(lambda: is_handled(os.kill)), until(lambda: is_handled(os.killpg)))",
        );
        assert_eq!(printed, "True True\n");
    });
}
