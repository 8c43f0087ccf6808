//! Runs a job so that it behaves as it would alone, with a watcher beside it that may fail.
//!
//! ```text
//! shmwarden run          the supervisor: passes signals on, reaps, and ends as the job did
//! |- output-relay        carries the job's output, and gives the watcher a copy
//! |- shmwarden-watch     reads /proc and the copy; the only part that analyses anything
//! `- the job
//! ```
//!
//! The job waits for none of them but the relay, which is replaced if it dies.

mod backlog;
mod helper;
mod job;
mod pump;
mod relay;
mod signals;
mod streams;
mod supervisor;
mod sys;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::RawFd;

pub use helper::{Link, wait_for};
pub use job::Exit;
use serde::{Deserialize, Serialize};
pub use streams::Tap;
use supervisor::Supervisor;

/// What the helpers are called. They are the supervisor's children, but no part of the job.
pub const HELPER_NAMES: [&str; 2] = [relay::NAME, supervisor::WATCHER_NAME];

/// What the supervisor tells the watcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Started,
    /// The job's first process has ended, and its last output is on its way.
    Ending,
    /// All that it wrote is in the taps.
    Ended(Exit),
}

/// What the watcher tells the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// It has seen how things were before the job.
    Ready,
    Reported,
}

/// What a watcher is given, in its own process.
pub struct Post<'a> {
    pub link: Link<Progress, Event>,
    pub taps: &'a [Tap],
    /// An earlier watcher died, so the start of the job was missed.
    pub is_replacement: bool,
}

pub struct Plan<'a> {
    /// Whether the watcher gets to read the job's output.
    pub read_output: bool,
    /// Runs in a process of its own.
    pub watch: &'a dyn Fn(Post),
    /// The descriptors that `watch` uses.
    pub watchers_files: Vec<RawFd>,
}

pub struct Finished {
    pub exit: Exit,
    /// The watcher got its last word in.
    pub reported: bool,
}

/// Runs `command` to its end. Fails only if the command cannot be
/// started. If no watcher can be had, this process becomes the job.
pub fn run(command: &[OsString], plan: &Plan) -> io::Result<Finished> {
    let mut callers_descriptors = job::open_descriptors();
    callers_descriptors.retain(|fd| !plan.watchers_files.contains(fd));
    let inherited = job::Inherited::take_over_signals()?;
    let (mut supervisor, output) = match Supervisor::prepare(plan) {
        Ok(prepared) => prepared,
        Err(error) => {
            let _ = writeln!(io::stderr(), "shmwarden: cannot watch the job, so it runs unwatched: {error}");
            return Err(inherited.exec(command));
        }
    };
    let job = inherited.spawn(command, output)?;
    job::let_go(callers_descriptors, &[0, 1]);
    let exit = supervisor.attend(job);
    Ok(Finished { exit, reported: supervisor.wind_up(exit) })
}
