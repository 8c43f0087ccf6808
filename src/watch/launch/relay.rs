//! The process that carries the job's output, and the supervisor's handle on it.
//!
//! It lives for as long as anything writes to that output, and in a session of its own. So no signal
//! to the job's process group loses what the job has written, or what a daemon writes later.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::libc::{SIGCONT, SIGWINCH};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::helper::{Helper, Link};
use super::pump::Pump;
use super::stop_and_kill::{self, StopAndKill};
use super::streams::Channel;
use super::{job, sys};

pub const NAME: &str = "output-relay";
/// Between two attempts to start a relay.
pub const RESTART_INTERVAL: Duration = Duration::from_millis(200);
const STACK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Flush {
    ToReader,
    ToWatcherToo,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered by a [`Notice::Flushed`] or [`Notice::Ended`] for each stream.
    Flush(Flush),
    /// The supervisor stops because the job has.
    Stopping,
    /// The supervisor runs again, and this process or group is owed a SIGCONT.
    Continued(Option<i32>),
    JobEnded,
}

/// About one stream. `has_skipped` says that the watcher's copy has a gap.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Flushed {
        has_skipped: bool,
    },
    /// The job or its reader has closed the stream, and the other must learn of that at once.
    Closed,
    /// After that, the watcher has had all of it.
    Ended {
        has_skipped: bool,
    },
    /// The job's pseudo-terminal has a new size.
    Resized,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Ready,
    Stream(usize, Notice),
}

pub struct Relay {
    process: Option<Helper<Request, Message>>,
    started: Instant,
    /// Kept so that the job's writes do not fail between one relay and the next. `None` once closed.
    streams: Vec<Option<Channel>>,
    /// The streams that the process has not finished with.
    carried: Vec<usize>,
    unflushed: Vec<usize>,
    flush: Flush,
    /// `None` once the job has ended.
    stop_and_kill: Option<StopAndKill>,
    job: Pid,
    pub has_skipped: bool,
    /// When the stream of standard error was closed, unless that is a terminal.
    pub stderr_closed: Option<Instant>,
}

impl Relay {
    pub fn start(streams: Vec<Channel>, job: Pid, stop_and_kill: StopAndKill) -> io::Result<Self> {
        let mut relay = Self {
            process: None,
            started: Instant::now(),
            streams: streams.into_iter().map(Some).collect(),
            carried: Vec::new(),
            unflushed: Vec::new(),
            flush: Flush::ToReader,
            stop_and_kill: Some(stop_and_kill),
            job,
            has_skipped: false,
            stderr_closed: None,
        };
        match relay.fork()?.link.wait() {
            Some(_) => Ok(relay),
            None => Err(io::Error::other("the process that carries its output did not start")),
        }
    }

    fn fork(&mut self) -> io::Result<&Helper<Request, Message>> {
        self.started = Instant::now();
        self.carried = (0..self.streams.len()).filter(|&index| self.streams[index].is_some()).collect();
        let mut keep: Vec<_> = self.streams.iter().flatten().flat_map(Channel::descriptors).collect();
        keep.extend(self.stop_and_kill.as_ref().map(AsRawFd::as_raw_fd));
        let owners = [Pid::this(), self.job];
        let work = |link| serve(&link, std::mem::take(&mut self.streams), self.stop_and_kill.take(), owners);
        let process = Helper::start(NAME, &keep, work)?;
        Ok(self.process.insert(process))
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.as_ref().map(|process| process.pid)
    }

    pub fn link(&self) -> Option<BorrowedFd<'_>> {
        self.process.as_ref().map(|process| process.link.as_fd())
    }

    /// Takes note of what the process has said, and replaces it if it has died.
    pub fn update(&mut self) {
        while let Some(process) = &self.process {
            match process.link.receive(Duration::ZERO) {
                Ok(Some(Message::Stream(index, notice))) => self.note(index, notice),
                Ok(Some(Message::Ready)) => {}
                Ok(None) => return,
                Err(_) => self.process = None,
            }
        }
        if self.started.elapsed() >= RESTART_INTERVAL && self.fork().is_ok() && !self.is_flushed() {
            self.flush(self.flush);
        }
    }

    fn note(&mut self, index: usize, notice: Notice) {
        match notice {
            Notice::Closed => {
                if self.streams[index].take().is_some_and(|stream| stream.is_stderr && stream.mirror.is_none()) {
                    self.stderr_closed = Some(Instant::now());
                }
            }
            Notice::Flushed { has_skipped } | Notice::Ended { has_skipped } => {
                self.has_skipped |= has_skipped;
                self.unflushed.retain(|&other| other != index);
                self.carried.retain(|&other| other != index || matches!(notice, Notice::Flushed { .. }));
            }
            // The job had the kernel's signal already, and may have read the old size then.
            Notice::Resized => sys::send(Pid::from_raw(0), SIGWINCH),
        }
    }

    /// Asks for all that the job has written so far to be passed on.
    pub fn flush(&mut self, flush: Flush) {
        (self.flush, self.unflushed) = (flush, self.carried.clone());
        self.tell(Request::Flush(flush));
    }

    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    pub fn is_stderr_unflushed(&self) -> bool {
        self.unflushed.iter().any(|&index| self.streams[index].as_ref().is_some_and(|stream| stream.is_stderr))
    }

    /// Says that the supervisor is about to stop. The relay continues it when the job is continued.
    pub fn announce_stop(&self) {
        self.tell(Request::Stopping);
    }

    /// Says that the supervisor runs, and has `target` continued. The relay does that, because a
    /// SIGCONT from here could arrive before a SIGSTOP that the relay is just passing on.
    pub fn announce_continue(&self, target: Option<Pid>) {
        self.tell(Request::Continued(target.map(Pid::as_raw)));
        if let Some(target) = target.filter(|_| self.process.is_none()) {
            sys::send(target, SIGCONT);
        }
    }

    pub fn announce_end_of_job(&mut self) {
        self.stop_and_kill = None;
        self.tell(Request::JobEnded);
    }

    /// Ends the process, unless it still has output to carry.
    pub fn finish(self) {
        if !self.carried.is_empty() {
            std::mem::forget(self.process);
        }
    }

    fn tell(&self, request: Request) {
        if let Some(process) = &self.process {
            process.link.send(request);
        }
    }
}

fn serve(link: &Link<Message, Request>, streams: Vec<Option<Channel>>, mut job: Option<StopAndKill>, owners: [Pid; 2]) {
    // It may live long, and should pin nothing.
    job::close([], &[2]);
    let _ = std::env::set_current_dir("/");
    let _ = nix::unistd::setsid();
    // Outlives the threads, which would spin on a closed link.
    let mut pumps = Vec::new();
    std::thread::scope(|scope| {
        for (index, stream) in streams.into_iter().enumerate() {
            let Some(stream) = stream else { continue };
            let (pump, requests) = or_exit(Link::<Flush, ()>::pair());
            pumps.push(pump);
            // A thread each, since a reader that neglects one stream must not hold up the other.
            or_exit(std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                let notify = |notice| link.send(Message::Stream(index, notice));
                or_exit(catch_unwind(AssertUnwindSafe(|| Pump::new(stream, requests, &notify, owners).run())));
            }));
        }
        link.send(Message::Ready);
        while let Ok(request) = link.receive(stop_and_kill::POLL_INTERVAL) {
            match (request, &mut job) {
                (Some(Request::Flush(flush)), _) => pumps.iter().for_each(|pump| pump.send(flush)),
                (Some(Request::JobEnded), _) => job = None,
                (Some(Request::Stopping), Some(job)) => job.note_stop(),
                (Some(Request::Continued(target)), Some(job)) => job.pass_continue_on(target.map(Pid::from_raw)),
                (None, Some(job)) => job.poll(),
                (_, None) => {}
            }
        }
        if let Some(job) = job {
            job.pass_kill_on();
        }
    });
}

/// The supervisor starts another relay when this one ends.
fn or_exit<T, E>(result: Result<T, E>) -> T {
    result.unwrap_or_else(|_| std::process::exit(1))
}
