//! The process that carries the job's output. It lives for as long as anything writes to that, so
//! neither a daemon that outlives the job nor a job that outlives the supervisor loses its output.
//!
//! It also does two things that the supervisor cannot do for itself. It tells whether a signal went
//! to the whole job, since it then gets one too. And it wakes the supervisor when the two were
//! stopped together and only the job was continued.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::libc::SIGCONT;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::helper::{Helper, Link, wait_for};
use super::pump::Pump;
use super::signals::{Arrival, Signals};
use super::streams::Channel;
use super::{job, sys};
use crate::probe::proc::ProcessFolder;

pub const NAME: &str = "output-relay";
/// A signal that the supervisor has not asked about by then was for the relay alone.
const SIGNAL_MEMORY: Duration = Duration::from_secs(5);
const STOPPED_JOB_INTERVAL: Duration = Duration::from_millis(100);
/// What is written to the bell of a stream's thread.
const FLUSH: u8 = 0;
const FINISH: u8 = 1;

#[derive(Serialize, Deserialize)]
pub enum Request {
    JobIs(i32),
    /// Answered by [`Notice::Got`].
    DidYouGet(Arrival),
    /// Answered by a [`Notice::Flushed`] or [`Notice::Ended`] for each stream.
    Flush,
    /// The same, but the watcher too gets all of it first.
    Finish,
    Stopping,
    Continued,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Ready,
    Got(Arrival, bool),
    Flushed(usize),
    /// The job or its reader has closed the stream, and the other must learn of that at once.
    Closed(usize),
    /// After that, the watcher has had all of it.
    Ended(usize),
}

pub type Relay = Helper<Request, Notice>;

/// Starts a relay for those of `streams` that have not ended.
pub fn start(streams: &mut [Option<Channel>]) -> io::Result<Relay> {
    let keep: Vec<_> = streams.iter().flatten().flat_map(Channel::descriptors).collect();
    let supervisor = Pid::this();
    Helper::start(NAME, &keep, |link| {
        // It may live long, and should pin nothing.
        job::let_go([], &[2]);
        let _ = std::env::set_current_dir("/");
        let job = OnceLock::new();
        std::thread::scope(|scope| {
            let mut bells = Vec::new();
            for (index, stream) in streams.iter_mut().enumerate() {
                let Some(stream) = stream.take() else { continue };
                let (bell, ringer) = or_give_up(UnixStream::pair());
                or_give_up(bell.set_nonblocking(true).and(ringer.set_nonblocking(true)));
                bells.push(ringer);
                let (link, job) = (&link, &job);
                // A thread each, since a reader that neglects one stream must not hold up the other.
                or_give_up(std::thread::Builder::new().spawn_scoped(scope, move || {
                    // The supervisor starts another relay when this one ends.
                    or_give_up(catch_unwind(AssertUnwindSafe(|| carry(index, stream, &bell, link, job))));
                }));
            }
            let signals = or_give_up(Signals::new());
            link.send(Notice::Ready);
            Assistant { link: &link, supervisor, job: &job, signals, got: Vec::new(), stopped: false }.serve(&bells);
            // Pumps would spin on a closed bell.
            std::mem::forget(bells);
        });
    })
}

fn or_give_up<T, E>(result: Result<T, E>) -> T {
    result.unwrap_or_else(|_| std::process::exit(1))
}

fn carry(index: usize, channel: Channel, mut bell: &UnixStream, link: &Link<Notice, Request>, job: &OnceLock<Pid>) {
    let Channel { stream, tap } = channel;
    let (mut pump, mut backlog) = (Pump::new(&stream), Backlog::new(&tap));
    let mut turn = || {
        pump.step(bell.as_fd(), job.get().copied(), &mut backlog)?;
        let mut ring = [0];
        if bell.read(&mut ring).is_ok() {
            pump.flush(job.get().copied(), &mut backlog)?;
            if ring == [FINISH] {
                backlog.hand_over();
            }
            link.send(Notice::Flushed(index));
        }
        ControlFlow::Continue(())
    };
    while turn().is_continue() {}
    drop(stream);
    link.send(Notice::Closed(index));
    backlog.hand_over();
    link.send(Notice::Ended(index));
}

struct Assistant<'a> {
    link: &'a Link<Notice, Request>,
    supervisor: Pid,
    job: &'a OnceLock<Pid>,
    signals: Signals,
    got: Vec<(Arrival, Instant)>,
    stopped: bool,
}

impl Assistant<'_> {
    /// Until the supervisor is gone.
    fn serve(mut self, bells: &[UnixStream]) {
        loop {
            wait_for(&[self.link.as_fd(), self.signals.as_fd()], self.stopped.then_some(STOPPED_JOB_INTERVAL));
            let Ok(request) = self.link.receive(Duration::ZERO) else { return };
            self.note_signals();
            match request {
                Some(Request::JobIs(pid)) => drop(self.job.set(Pid::from_raw(pid))),
                Some(Request::DidYouGet(arrival)) => {
                    let found = self.got.iter().position(|(got, _)| *got == arrival);
                    self.link.send(Notice::Got(arrival, found.map(|index| self.got.remove(index)).is_some()));
                }
                Some(Request::Flush) => bells.iter().for_each(|mut bell| drop(bell.write(&[FLUSH]))),
                Some(Request::Finish) => bells.iter().for_each(|mut bell| drop(bell.write(&[FINISH]))),
                Some(Request::Stopping) => self.stopped = true,
                Some(Request::Continued) => self.stopped = false,
                None if self.stopped && !self.job_is_stopped() => sys::send(self.supervisor, SIGCONT),
                None => {}
            }
        }
    }

    fn note_signals(&mut self) {
        let now = Instant::now();
        if self.stopped {
            // A stopped supervisor cannot ask.
            self.got.iter_mut().for_each(|(_, time)| *time = now);
        }
        self.got.retain(|(_, time)| now - *time < SIGNAL_MEMORY);
        self.got.extend(self.signals.by_ref().map(|arrival| (arrival, now)));
        self.got.drain(..self.got.len().saturating_sub(1024));
    }

    fn job_is_stopped(&self) -> bool {
        let folder = self.job.get().and_then(|job| ProcessFolder::open(job.as_raw() as u32).ok());
        folder.is_none_or(|folder| matches!(folder.stat.state, b'T' | b't'))
    }
}
