//! The process that carries the job's output, and the supervisor's handle on it.
//!
//! It lives for as long as anything writes to that output, and in a session of its own. So no signal
//! to the job's process group loses what the job has written, or what a daemon writes later.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCONT, SIGWINCH};
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{Pid, getpgid};
use serde::{Deserialize, Serialize};

use super::helper::{HELPER_TIMEOUT, Helper, Link, poll_timeout, wait_for};
use super::pump::Pump;
use super::stop::StopForwarder;
use super::streams::Channel;
use super::{job, sys};

pub const NAME: &str = "output-relay";
/// Between two attempts to start a relay.
pub const RESTART_INTERVAL: Duration = Duration::from_millis(200);
/// Nothing announces that the supervisor has stopped, or that the job has made a process group. Jobs
/// mostly do that as they start, so the interval is a hundredth of the relay's age, up to this.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flush {
    /// The job has ended, and the watcher must get all of its output too.
    pub is_last: bool,
    /// A reader that takes nothing for this long is not waited for.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered by a [`Notice::Flushed`] or [`Notice::Ended`] for each stream.
    Flush(Flush),
    /// The supervisor stops because the job has.
    Stopping,
    /// The supervisor runs again, and this process or group is owed a SIGCONT.
    Continued(Option<i32>),
    /// The supervisor has followed the job out of its group. With the pid of the group monitor.
    Followed(Option<i32>),
    JobEnded,
}

/// About one stream. `has_skipped` says that the watcher's copy has a gap.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Flushed {
        has_skipped: bool,
        /// The rest waits for the reader.
        is_stalled: bool,
    },
    /// The job or its reader has closed the stream, and the other must learn of that at once.
    Closed,
    /// After that, the watcher has had all of it.
    Ended { has_skipped: bool },
    /// The job's pseudo-terminal has a new size.
    Resized,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Ready,
    JobLeadsGroup,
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
    /// The streams whose latest flush has timed out.
    stalled: Vec<usize>,
    flush: Option<Flush>,
    /// `None` once the job has ended.
    stops: Option<StopForwarder>,
    job: Pid,
    pub has_skipped: bool,
    /// The process waits for [`Self::announce_group`].
    pub job_has_new_group: bool,
    /// When the stream of standard error was closed, unless that is a terminal.
    pub stderr_closed: Option<Instant>,
}

impl Relay {
    pub fn start(streams: Vec<Channel>, job: Pid) -> io::Result<Self> {
        let mut relay = Self {
            process: None,
            started: Instant::now(),
            streams: streams.into_iter().map(Some).collect(),
            carried: Vec::new(),
            unflushed: Vec::new(),
            stalled: Vec::new(),
            flush: None,
            stops: Some(StopForwarder::new(Pid::this(), job)),
            job,
            has_skipped: false,
            job_has_new_group: false,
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
        let keep: Vec<_> = self.streams.iter().flatten().flat_map(Channel::descriptors).collect();
        let owners = [Pid::this(), self.job];
        let work = |link| serve(&link, std::mem::take(&mut self.streams), self.stops, owners);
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
                Ok(Some(Message::JobLeadsGroup)) => self.job_has_new_group = true,
                Ok(Some(Message::Ready)) => {}
                Ok(None) => return,
                Err(_) => self.process = None,
            }
        }
        if self.started.elapsed() >= RESTART_INTERVAL
            && self.fork().is_ok()
            && let Some(flush) = self.flush.filter(|_| !self.is_flushed())
        {
            self.flush(flush);
        }
    }

    fn note(&mut self, index: usize, notice: Notice) {
        match notice {
            Notice::Closed => {
                if self.streams[index].take().is_some_and(|stream| stream.is_stderr && stream.mirror.is_none()) {
                    self.stderr_closed = Some(Instant::now());
                }
            }
            Notice::Flushed { has_skipped, .. } | Notice::Ended { has_skipped } => {
                self.stalled.extend(matches!(notice, Notice::Flushed { is_stalled: true, .. }).then_some(index));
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
        (self.flush, self.unflushed, self.stalled) = (Some(flush), self.carried.clone(), Vec::new());
        self.tell(Request::Flush(flush));
    }

    /// Whether that is done, or has timed out.
    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    pub fn is_stderr_stalled(&self) -> bool {
        self.unflushed
            .iter()
            .chain(&self.stalled)
            .any(|&index| self.streams[index].as_ref().is_some_and(|stream| stream.is_stderr))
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

    /// Says that the supervisor has followed the job into a group of its own.
    pub fn announce_group(&mut self, monitor: Option<Pid>) {
        self.job_has_new_group = false;
        self.stops.iter_mut().for_each(|stops| stops.group_monitor = monitor);
        self.tell(Request::Followed(monitor.map(Pid::as_raw)));
    }

    pub fn announce_end_of_job(&mut self) {
        self.stops = None;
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

/// Until the supervisor is gone and every stream has ended.
fn serve(
    link: &Link<Message, Request>,
    streams: Vec<Option<Channel>>,
    mut stops: Option<StopForwarder>,
    owners: [Pid; 2],
) {
    // It may live long, and should pin nothing.
    job::close([], &[2]);
    let _ = std::env::set_current_dir("/");
    let _ = nix::unistd::setsid();
    let streams = streams.into_iter().enumerate();
    let mut pumps: Vec<_> = streams.filter_map(|(index, stream)| Some((index, Pump::new(stream?, owners)))).collect();
    let notify = |index| move |notice| link.send(Message::Stream(index, notice));
    let ([_, job], started) = (owners, Instant::now());
    let (mut is_linked, mut knows_group, mut next_poll) = (true, false, started);
    link.send(Message::Ready);
    while is_linked || !pumps.is_empty() {
        let mut polled = Vec::from_iter(is_linked.then(|| PollFd::new(link.as_fd(), PollFlags::POLLIN)));
        let timeouts = pumps.iter().filter_map(|(_, pump)| pump.prepare_wait(&mut polled));
        let timeout = timeouts.fold(next_poll - Instant::now(), Duration::min);
        let _ = poll(&mut polled, poll_timeout(Some(timeout)));
        match (link.receive(Duration::ZERO), &mut stops) {
            (Err(_), _) => (is_linked, stops) = (false, None),
            (Ok(Some(Request::Flush(flush))), _) => pumps.iter_mut().for_each(|(_, pump)| pump.start_flush(flush)),
            (Ok(Some(Request::JobEnded)), _) => stops = None,
            (Ok(Some(Request::Stopping)), Some(stops)) => stops.note_stop(),
            (Ok(Some(Request::Continued(target))), Some(stops)) => stops.pass_continue_on(target.map(Pid::from_raw)),
            (Ok(Some(Request::Followed(monitor))), Some(stops)) => stops.group_monitor = monitor.map(Pid::from_raw),
            (Ok(None), Some(stops)) if next_poll <= Instant::now() => stops.poll(),
            _ => {}
        }
        if next_poll <= Instant::now() {
            next_poll = Instant::now() + (started.elapsed() / 100).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL);
        }
        pumps.iter_mut().for_each(|(index, pump)| pump.take(notify(*index)));
        // Before the output goes on, since its reader may signal the group as soon as it has that.
        if stops.is_some() && !knows_group && getpgid(Some(job)) == Ok(job) {
            knows_group = true;
            link.send(Message::JobLeadsGroup);
            wait_for(&[link.as_fd()], Some(HELPER_TIMEOUT));
        }
        pumps.retain_mut(|(index, pump)| pump.deliver(notify(*index)));
    }
}
