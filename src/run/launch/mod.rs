//! Runs a job so that it behaves as it would alone, with a watcher beside it that may fail.
//!
//! ```text
//! shmwarden run          the supervisor: passes signals on, reaps, and ends as the job did
//! |- job-parent          ends when the launcher does, so that the job loses its parent then
//! |  |- the job
//! |  `- signal-monitor   tells whether the job has had a signal already
//! |- group-monitor       for a job that leads a process group: tells which signals are for all of it
//! |- output-relay        carries the job's output, and passes SIGSTOP on
//! `- shmwarden-watch     reads /proc and a copy of the output; the only part that analyses anything
//! ```
//!
//! The job cannot simply keep the supervisor's pid. Only a parent or a tracer can read an exit
//! status and report on it before the launcher's `wait` returns, and a tracer keeps debuggers out.
//!
//! The job waits for no helper but the relay, which is replaced if it dies.

mod backlog;
mod destination;
mod group;
mod helper;
mod inherited;
mod job;
mod kill;
mod parent;
mod process_limit;
mod pump;
mod relay;
mod signals;
mod stop;
mod streams;
mod supervisor;
mod sys;
mod terminal;
mod transfer;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::RawFd;

pub use destination::{print, print_later};
pub use helper::{Link, wait_for};
use job::Job;
pub use job::{Exit, close};
use serde::{Deserialize, Serialize};
pub use streams::Tap;
use supervisor::Supervisor;

const WATCHER_NAME: &str = "shmwarden-watch";
/// What the helpers are called. They descend from the supervisor, but are no part of the job.
pub const HELPER_NAMES: [&str; 5] =
    [parent::NAME, signals::MONITOR_NAME, group::MONITOR_NAME, relay::NAME, WATCHER_NAME];

/// What the supervisor tells the watcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// With the pid of the job's first process.
    Started(u32),
    /// The relay has dropped part of the watcher's copy.
    OutputSkipped,
    /// The job has closed its standard error, whose reader may be waiting for the end of it.
    StderrClosed,
    /// Some of the job's standard error still waits for its reader.
    StderrStalled,
    /// The job's first process has ended, and its last output is on its way.
    JobStatus,
    /// All that it wrote is in the taps, unless a reader has stalled.
    Ended(Exit),
}

/// What the watcher tells the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// It has seen how things were before the job.
    Ready,
    Reported,
}

/// What the watcher is given, in its own process.
pub struct WatcherContext<'a> {
    pub link: Link<Progress, Event>,
    pub taps: &'a [Tap],
    /// The names of the streams that have no tap.
    pub unread_output: Vec<&'static str>,
}

pub struct Plan<'a> {
    /// Whether the watcher gets to read the job's output.
    pub read_output: bool,
    /// Runs in a process of its own.
    pub watch: &'a dyn Fn(WatcherContext),
    /// The descriptors that `watch` uses.
    pub watchers_files: Vec<RawFd>,
    /// Is told why the job cannot be watched, just before this process becomes the job. Returns
    /// what to write to standard error.
    pub unwatched: &'a dyn Fn(&io::Error) -> String,
}

pub struct Finished {
    pub exit: Exit,
    /// Whether the watcher has made its last report.
    pub reported: bool,
}

/// Runs `command` to its end. Fails only if the command cannot be started. If it cannot be watched
/// without changing how it runs, this process becomes the job.
pub fn run(command: &[OsString], plan: &Plan) -> io::Result<Finished> {
    let mut callers_descriptors = job::open_descriptors();
    callers_descriptors.retain(|fd| !plan.watchers_files.contains(fd));
    let job = Job::new(command)?;
    let mut supervisor = match Supervisor::prepare(&job, &callers_descriptors, plan) {
        Ok(supervisor) => supervisor,
        Err(error) => {
            let words = (plan.unwatched)(&error);
            // A stalled reader must not keep the job from starting, and no process may be left to wait for it.
            if helper::wait_to_write(io::stderr(), Some(destination::PRINT_TIMEOUT)) {
                let _ = io::stderr().write_all(words.as_bytes());
            }
            return Err(job.exec());
        }
    };
    // A record lock is this process's own, and closing the descriptor would release it.
    callers_descriptors.retain(|&fd| !job::has_record_lock(fd));
    job::close(callers_descriptors, &[0, 1]);
    let started = supervisor.start_job();
    let exit = supervisor.wait_for_job();
    let reported = supervisor.finish(exit);
    started.map(|()| Finished { exit, reported })
}
