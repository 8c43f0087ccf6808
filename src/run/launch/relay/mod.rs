//! The `output-relay` process, which copies the job's output, and the supervisor's handle on that process.
//!
//! The relay has its own session, and runs for as long as any process has the job's output open. So a signal to the
//! job's process group loses no output, and a daemon can still write after `run` has exited.

mod copier;
mod messages;
mod process;
mod stream;
mod watcher_queue;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCONT, SIGWINCH};
use nix::unistd::Pid;

use super::helper_process::HelperProcess;
use super::output::StreamEnds;
use super::sigstop::SigstopForwarder;
use super::sys;
pub use messages::Flush;
use messages::{Message, Request, StreamEvent};

pub const NAME: &str = "output-relay";
/// The minimum time between two starts, so that a relay that keeps dying does not cause a busy loop.
pub const RESTART_INTERVAL: Duration = Duration::from_millis(200);

/// The supervisor's handle on the relay process. Restarts the process if it dies.
pub struct Relay {
    process: Option<HelperProcess<Request, Message>>,
    started: Instant,
    /// Kept open here, so that the job's writes do not fail while the relay restarts. `None` for a closed stream.
    streams: Vec<Option<StreamEnds>>,
    /// The indexes of the streams that the relay has not finished.
    unfinished: Vec<usize>,
    /// The streams that have not answered the latest flush.
    unflushed: Vec<usize>,
    /// The streams whose latest flush has timed out.
    stalled: Vec<usize>,
    flush: Option<Flush>,
    /// `None` once the job has ended.
    sigstop: Option<SigstopForwarder>,
    job: Pid,
    /// Whether the watcher's copy of the output has a gap.
    pub has_skipped: bool,
    /// The job has made a process group, and the relay waits for [`Self::announce_group`].
    pub job_has_new_group: bool,
    /// When standard error was closed. Never set for a terminal.
    pub stderr_closed: Option<Instant>,
}

impl Relay {
    pub fn start(streams: Vec<StreamEnds>, job: Pid) -> io::Result<Self> {
        let mut relay = Self {
            process: None,
            started: Instant::now(),
            streams: streams.into_iter().map(Some).collect(),
            unfinished: Vec::new(),
            unflushed: Vec::new(),
            stalled: Vec::new(),
            flush: None,
            sigstop: Some(SigstopForwarder::new(Pid::this(), job)),
            job,
            has_skipped: false,
            job_has_new_group: false,
            stderr_closed: None,
        };
        match relay.fork()?.link.wait() {
            Some(_) => Ok(relay),
            None => Err(io::Error::other("the process that copies its output did not start")),
        }
    }

    fn fork(&mut self) -> io::Result<&HelperProcess<Request, Message>> {
        self.started = Instant::now();
        self.unfinished = (0..self.streams.len()).filter(|&index| self.streams[index].is_some()).collect();
        let keep: Vec<_> = self.streams.iter().flatten().flat_map(StreamEnds::descriptors).collect();
        let supervisor_and_job = [Pid::this(), self.job];
        let work = |link| process::serve(&link, std::mem::take(&mut self.streams), self.sigstop, supervisor_and_job);
        let process = HelperProcess::start(NAME, &keep, work)?;
        Ok(self.process.insert(process))
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.as_ref().map(|process| process.pid)
    }

    pub fn link(&self) -> Option<BorrowedFd<'_>> {
        self.process.as_ref().map(|process| process.link.as_fd())
    }

    /// Handles the relay's messages, and restarts the relay if it has died.
    pub fn update(&mut self) {
        while let Some(process) = &self.process {
            match process.link.receive(Duration::ZERO) {
                Ok(Some(Message::Stream(index, event))) => self.handle_stream_event(index, event),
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

    fn handle_stream_event(&mut self, index: usize, event: StreamEvent) {
        match event {
            StreamEvent::Closed => {
                if self.streams[index].take().is_some_and(|stream| stream.is_stderr && stream.pty.is_none()) {
                    self.stderr_closed = Some(Instant::now());
                }
            }
            StreamEvent::Flushed { has_skipped, .. } | StreamEvent::Ended { has_skipped } => {
                self.stalled.extend(matches!(event, StreamEvent::Flushed { is_stalled: true, .. }).then_some(index));
                self.has_skipped |= has_skipped;
                self.unflushed.retain(|&other| other != index);
                self.unfinished.retain(|&other| other != index || matches!(event, StreamEvent::Flushed { .. }));
            }
            // Repeat SIGWINCH: after the kernel's SIGWINCH, the job may have read the pty's old size.
            StreamEvent::Resized => sys::send_signal(Pid::from_raw(0), SIGWINCH),
        }
    }

    /// Asks the relay to deliver all that the job has written so far.
    pub fn flush(&mut self, flush: Flush) {
        (self.flush, self.unflushed, self.stalled) = (Some(flush), self.unfinished.clone(), Vec::new());
        self.send(Request::Flush(flush));
    }

    /// Whether the latest flush has finished or timed out.
    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    pub fn is_stderr_stalled(&self) -> bool {
        self.unflushed
            .iter()
            .chain(&self.stalled)
            .any(|&index| self.streams[index].as_ref().is_some_and(|stream| stream.is_stderr))
    }

    /// Tells the relay that the supervisor is about to stop. The relay continues the supervisor when the job continues.
    pub fn announce_stop(&self) {
        self.send(Request::Stopping);
    }

    /// Tells the relay that the supervisor runs again, and to continue `target`. A SIGCONT from the supervisor itself
    /// could arrive before a SIGSTOP that the relay is forwarding.
    pub fn announce_continue(&self, target: Option<Pid>) {
        self.send(Request::Continued(target.map(Pid::as_raw)));
        if let Some(target) = target.filter(|_| self.process.is_none()) {
            sys::send_signal(target, SIGCONT);
        }
    }

    /// Tells the relay that the supervisor has handled the job's new process group.
    pub fn announce_group(&mut self, monitor: Option<Pid>) {
        self.job_has_new_group = false;
        self.sigstop.iter_mut().for_each(|sigstop| sigstop.group_monitor = monitor);
        self.send(Request::GroupMonitorStarted(monitor.map(Pid::as_raw)));
    }

    pub fn announce_job_exit(&mut self) {
        self.sigstop = None;
        self.send(Request::JobEnded);
    }

    /// Ends the relay, unless it still has output to copy.
    pub fn finish(self) {
        if !self.unfinished.is_empty() {
            std::mem::forget(self.process);
        }
    }

    fn send(&self, request: Request) {
        if let Some(process) = &self.process {
            process.link.send(request);
        }
    }
}
