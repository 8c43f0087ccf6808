//! Starts the job of `shmwarden run`, so that it behaves as it would if started directly.
//!
//! The *launcher* is the program that started `run`, such as a shell or slurmstepd. It knows only the
//! first process below, the *supervisor*. Every process but the job has exactly one thread.
//!
//! | process | parent | module | what it does |
//! | --- | --- | --- | --- |
//! | `shmwarden run` | launcher | `supervisor` | forwards signals, reaps children, and exits as the job did |
//! | `job-parent` | supervisor | `job_parent` | exits when the launcher does, so that the job loses its parent |
//! | the job | `job-parent` | `job` | executes the user's command |
//! | `signal-monitor` | `job-parent` | `signal_monitor` | receives the signals that the job receives |
//! | `group-monitor` | supervisor | `job_group` | receives the signals to the supervisor's process group |
//! | `output-relay` | supervisor | `relay` | copies the job's output to its readers and the watcher, forwards SIGSTOP |
//! | `shmwarden-watch` | supervisor | `run::observe` | the watcher: reads /proc and the output, warns and reports |
//!
//! The five processes other than the supervisor and the job are the *helpers*. Each has a [`Link`] to the supervisor.
//! The two monitors let the supervisor forward only the signals that missed the job.
//! `group-monitor` exists only if the job leads a process group. If a reader stalls, `print` forks one more
//! process to wait for that reader.
//!
//! The job never waits for a helper, except for the relay, which is restarted if it dies.
//!
//! The job cannot keep the supervisor's pid. Only a parent or a tracer can read an exit status and report on
//! it before the launcher's `wait` returns, and a tracer would keep debuggers from attaching.

mod descriptors;
mod helper_process;
mod inherited;
mod job;
mod job_group;
mod job_parent;
mod link;
mod output;
mod poll;
mod print;
mod process_limit;
mod relay;
mod sigkill;
mod signal_monitor;
mod signals;
mod sigstop;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;

pub use descriptors::close;
pub use helper_process::{become_helper, fork};
pub use job::Exit;
use job::Job;
pub use link::Link;
pub use output::Tap;
pub use poll::wait_for;
pub use print::{print, print_before_exec, print_later};
use serde::{Deserialize, Serialize};
use supervisor::Supervisor;

use super::MemoryRecord;
use crate::model::RESCUE_SERVER;

const WATCHER_NAME: &str = "shmwarden-watch";
/// The helpers' process names. The helpers descend from the supervisor, but are not part of the job.
pub const HELPER_NAMES: [&str; 6] =
    [job_parent::NAME, signal_monitor::NAME, job_group::MONITOR_NAME, relay::NAME, WATCHER_NAME, RESCUE_SERVER];

/// A message from the supervisor to the watcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The job has executed its command. Holds the job's pid.
    Started(u32),
    /// The relay has dropped part of the watcher's copy.
    OutputSkipped,
    /// The job has closed its standard error. The reader may be waiting for end of file.
    StderrClosed,
    /// Some of the job's standard error still waits for its reader.
    StderrStalled,
    /// The job's first process has exited. The relay may still hold its last output.
    JobExited,
    /// All of the job's output can be read from the [`Tap`]s, unless a reader has stalled. The watcher reports now.
    Ended(Exit),
}

/// A message from the watcher to the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// Sent at each change. The first has the state before the job, so the job may then start.
    Measured(MemoryRecord),
    Reported,
}

/// What the watcher process starts with.
pub struct WatcherContext<'a> {
    pub link: Link<Progress, Event>,
    pub taps: &'a [Tap],
    /// The names of the streams that have no tap.
    pub unread_output: Vec<&'static str>,
}

/// How to watch the job.
pub struct Plan<'a> {
    /// Whether the watcher reads the job's output.
    pub read_output: bool,
    /// The main function of the watcher process.
    pub watch: &'a dyn Fn(WatcherContext),
    /// The descriptors that `watch` uses.
    pub watcher_fds: Vec<RawFd>,
    /// Called with the reason if the job cannot be watched, just before this process executes the job. Returns a
    /// message for standard error.
    pub unwatched: &'a dyn Fn(&io::Error) -> String,
}

pub struct Finished {
    pub exit: Exit,
    /// Whether the watcher has made its last report.
    pub reported: bool,
    /// The last that the watcher sent.
    pub memory: Option<MemoryRecord>,
}

/// Runs `command` and waits for it. Fails only if the command cannot be started.
///
/// If watching would change how the command runs, this process executes the command and never returns.
pub fn run(command: &[OsString], plan: &Plan) -> io::Result<Finished> {
    let mut inherited_fds = descriptors::list();
    inherited_fds.retain(|fd| !plan.watcher_fds.contains(fd));
    let job = Job::new(command)?;
    let mut supervisor = match Supervisor::prepare(&job, &inherited_fds, plan) {
        Ok(supervisor) => supervisor,
        Err(error) => {
            print_before_exec(io::stderr(), (plan.unwatched)(&error).as_bytes());
            return Err(job.exec());
        }
    };
    // A child does not inherit a record lock, and closing the descriptor here would release the lock.
    inherited_fds.retain(|&fd| !descriptors::has_record_lock(fd));
    descriptors::close(inherited_fds, &[0, 1]);
    let started = supervisor.start_job();
    let exit = supervisor.wait_for_job();
    let finished = supervisor.finish(exit);
    started.map(|()| finished)
}
