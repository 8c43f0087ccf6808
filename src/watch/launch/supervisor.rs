//! The process that the caller knows as the job. It writes nothing and waits for nobody without a
//! deadline while the job runs, so that signals always get through.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use rustix::process::WaitOptions;

use super::helper::{Helper, wait_for};
use super::relay::{self, Notice, Relay, Request};
use super::signals::{Arrival, Signals, own_group_of};
use super::streams::{Channel, Streams, Tap};
use super::{Event, Exit, Plan, Post, Progress, sys};

pub const WATCHER_NAME: &str = "shmwarden-watch";
/// systemd and Slurm signal a job's processes one by one. This is their time to reach the relay.
const SIGNAL_DELAY: Duration = Duration::from_millis(50);
/// For a helper's answer while the job runs or waits to start.
const PATIENCE: Duration = Duration::from_secs(2);
const REPORT_PATIENCE: Duration = Duration::from_secs(20);
/// For what nothing announces: a job that leaves the process group, or room to fork a relay again.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const MOST_WATCHERS: u32 = 3;

pub struct Supervisor<'a> {
    signals: Signals,
    /// Signals waiting out [`SIGNAL_DELAY`].
    held: VecDeque<(Arrival, Instant)>,
    job: Option<Pid>,
    exit: Option<Exit>,
    /// Kept so that the job's writes do not fail between one relay and the next. `None` once ended.
    streams: Vec<Option<Channel>>,
    /// Closed streams of which the relay still has something for the watcher.
    lingering: Vec<usize>,
    unflushed: Vec<usize>,
    relay: Option<Relay>,
    relay_started: Instant,
    taps: Vec<Tap>,
    plan: &'a Plan<'a>,
    watcher: Option<Helper<Event, Progress>>,
    watchers_started: u32,
    /// The controlling terminal, if the supervisor leads a process group on it.
    terminal: Option<File>,
    /// After the job's end: when to stop waiting, because the caller has sent a signal to say so.
    leave_by: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    /// Starts the helpers. Also returns what the job gets as standard output and error.
    pub fn prepare(plan: &'a Plan<'a>) -> io::Result<(Self, [Option<OwnedFd>; 2])> {
        if std::fs::read_link("/proc/self").ok() != Some(Pid::this().to_string().into()) {
            return Err(io::Error::other("/proc is not mounted, or is that of another PID namespace"));
        }
        let Streams { for_job, relayed, taps } =
            if plan.read_output { Streams::intercept()? } else { Streams::default() };
        let mut streams: Vec<_> = relayed.into_iter().map(Some).collect();
        let signals = Signals::new()?;
        let relay = relay::start(&mut streams)?;
        if relay.link.receive(PATIENCE).is_err() {
            return Err(io::Error::other("the process that carries its output did not start"));
        }
        let mut supervisor = Self {
            signals,
            held: VecDeque::new(),
            job: None,
            exit: None,
            streams,
            lingering: Vec::new(),
            unflushed: Vec::new(),
            relay: Some(relay),
            relay_started: Instant::now(),
            taps,
            plan,
            watcher: None,
            watchers_started: 0,
            terminal: File::open("/dev/tty").ok().filter(|_| getpgrp() == Pid::this()),
            leave_by: None,
        };
        let _ = supervisor.start_watcher()?.link.receive(PATIENCE);
        // Keeps the job's orphans in the tree that is watched.
        let _ = nix::sys::prctl::set_child_subreaper(true);
        Ok((supervisor, for_job))
    }

    /// Stands in for the job until it ends.
    pub fn attend(&mut self, job: Pid) -> Exit {
        self.job = Some(job);
        self.tell_relay(Request::JobIs(job.as_raw()));
        self.tell_watcher(Event::Started);
        // What went to the group before the job was in it has not reached the job.
        while let Some(arrival) = self.signals.next() {
            if arrival.signal != SIGCHLD && arrival.sender != job.as_raw() {
                self.relay_got(arrival);
                sys::send(job, arrival.signal);
            } else {
                self.hold(arrival);
            }
        }
        loop {
            self.reap();
            if let Some(exit) = self.exit {
                self.take_terminal_back(job);
                return exit;
            }
            self.hand_terminal_over(job);
            self.pass_signals_on(job);
            let next_signal = self.held.front().map(|(_, due)| *due);
            let next_look = self.terminal.as_ref().map(|_| Instant::now() + LOOK_INTERVAL);
            self.wait_until(next_signal.or(next_look));
        }
    }

    /// Sees the job's last output delivered, then lets the watcher report. Returns whether it did.
    pub fn wind_up(mut self, exit: Exit) -> bool {
        self.tell_watcher(Event::Ending);
        // The reader of the output is waited for as the job would have waited for it.
        self.flush(None);
        self.tell_watcher(Event::Ended(exit));
        let deadline = Instant::now() + REPORT_PATIENCE;
        let mut reported = false;
        while let Some(watcher) = &self.watcher {
            let pid = watcher.pid;
            match watcher.link.receive(Duration::ZERO) {
                Ok(Some(progress)) => reported |= matches!(progress, Progress::Reported),
                Ok(None) if !self.is_past(Some(deadline)) => self.wait_until(Some(deadline)),
                Ok(None) | Err(_) => {
                    sys::send(pid, SIGKILL);
                    self.watcher = None;
                    bury(pid);
                }
            }
        }
        if let Some(relay) = self.relay.take_if(|_| self.streams.iter().all(Option::is_none)) {
            drop(relay.link);
            bury(relay.pid);
        }
        reported
    }

    /// Sleeps until something happens or until `deadline`, and takes note of what did.
    fn wait_until(&mut self, deadline: Option<Instant>) {
        self.replace_relay();
        let retry = self.relay.is_none().then(|| Instant::now() + LOOK_INTERVAL);
        let deadline = [deadline, retry, self.leave_by].into_iter().flatten().min();
        let mut sources = vec![self.signals.as_fd()];
        sources.extend(self.relay.as_ref().map(|relay| relay.link.as_fd()));
        if self.exit.is_some() && self.unflushed.is_empty() {
            sources.extend(self.watcher.as_ref().map(|watcher| watcher.link.as_fd()));
        }
        wait_for(&sources, deadline.map(|deadline| deadline - Instant::now()));
        while let Some(arrival) = self.signals.next() {
            self.hold(arrival);
        }
        while self.hear_relay(Duration::ZERO).is_some() {}
    }

    fn is_past(&self, deadline: Option<Instant>) -> bool {
        [deadline, self.leave_by].into_iter().flatten().any(|deadline| deadline <= Instant::now())
    }

    fn hold(&mut self, arrival: Arrival) {
        let wakes_us =
            arrival.signal == SIGCONT && self.relay.as_ref().is_some_and(|r| r.pid.as_raw() == arrival.sender);
        if self.exit.is_some() {
            if matches!(arrival.signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) {
                // Not at once: this may be our copy of the signal that ended the job.
                self.leave_by.get_or_insert(Instant::now() + PATIENCE);
            }
        } else if arrival.signal != SIGCHLD && !wakes_us {
            let delay = if arrival.is_from_terminal() { Duration::ZERO } else { SIGNAL_DELAY };
            self.held.push_back((arrival, Instant::now() + delay));
        }
    }

    fn pass_signals_on(&mut self, job: Pid) {
        while let Some((arrival, _)) = self.held.pop_front_if(|(_, due)| *due <= Instant::now()) {
            let went_to_group = arrival.is_from_terminal() || self.relay_got(arrival);
            if let Some(target) = arrival.owed_to(job, went_to_group) {
                sys::send(target, arrival.signal);
            }
        }
    }

    /// Collects every child that has ended, as a container's first process must.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let pid = Pid::from_raw(pid.as_raw_pid());
            if let Some(signal) = status.stopping_signal() {
                if Some(pid) == self.job {
                    self.stop_with_job(pid, signal);
                }
            } else if Some(pid) == self.job {
                let code = Exit::Code(status.exit_status().unwrap_or(0) as u8);
                self.exit = Some(status.terminating_signal().map_or(code, Exit::Signal));
            } else if self.watcher.take_if(|watcher| watcher.pid == pid).is_some()
                && (self.watchers_started >= MOST_WATCHERS || self.start_watcher().is_err())
            {
                // Without a reader, the relay stops keeping a copy.
                self.taps.clear();
            }
        }
    }

    /// A shell takes the terminal back only when its own child stops.
    fn stop_with_job(&mut self, job: Pid, signal: i32) {
        if self.hand_terminal_over(job) {
            return;
        }
        self.flush(Some(Instant::now() + PATIENCE));
        // Passed on later, a stop would undo the `fg` that ends this one.
        self.held.retain(|(arrival, _)| arrival.signal != signal);
        if self.relay.is_some() {
            self.tell_relay(Request::Stopping);
            sys::suffer(signal);
            self.tell_relay(Request::Continued);
        }
    }

    /// Gives the terminal to a job that has left for a group of its own. Returns whether it did.
    fn hand_terminal_over(&self, job: Pid) -> bool {
        let Some((terminal, group)) = self.terminal.as_ref().zip(own_group_of(job)) else { return false };
        let handed = tcgetpgrp(terminal) == Ok(getpgrp()) && tcsetpgrp(terminal, group).is_ok();
        if handed {
            // Any of it that touched the terminal meanwhile was stopped for that.
            sys::send(Pid::from_raw(-group.as_raw()), SIGCONT);
        }
        handed
    }

    fn take_terminal_back(&self, job: Pid) {
        if let Some(terminal) = self.terminal.as_ref().filter(|terminal| tcgetpgrp(terminal) == Ok(job)) {
            let _ = tcsetpgrp(terminal, getpgrp());
        }
    }

    fn flush(&mut self, deadline: Option<Instant>) {
        self.unflushed = (0..self.streams.len()).filter(|&index| self.streams[index].is_some()).collect();
        if self.exit.is_some() {
            self.unflushed.extend(&self.lingering);
        }
        self.ask_for_flush();
        while !self.unflushed.is_empty() && !self.is_past(deadline) {
            self.wait_until(deadline);
        }
        self.unflushed.clear();
    }

    fn ask_for_flush(&self) {
        self.tell_relay(if self.exit.is_some() { Request::Finish } else { Request::Flush });
    }

    /// Without an answer it did not: a signal twice is better than none.
    fn relay_got(&mut self, arrival: Arrival) -> bool {
        self.tell_relay(Request::DidYouGet(arrival));
        while let Some(notice) = self.hear_relay(PATIENCE) {
            match notice {
                Notice::Got(asked, got) if asked == arrival => return got,
                _ => {}
            }
        }
        false
    }

    fn hear_relay(&mut self, patience: Duration) -> Option<Notice> {
        let heard = self.relay.as_ref()?.link.receive(patience);
        let notice = heard.inspect_err(|_| self.relay = None).ok()??;
        match notice {
            Notice::Closed(index) => {
                self.streams[index] = None;
                self.lingering.push(index);
            }
            Notice::Flushed(index) | Notice::Ended(index) => {
                self.unflushed.retain(|&other| other != index);
                self.lingering.retain(|&other| other != index);
            }
            _ => {}
        }
        Some(notice)
    }

    fn replace_relay(&mut self) {
        if self.relay.is_some() || self.relay_started.elapsed() < LOOK_INTERVAL {
            return;
        }
        self.relay_started = Instant::now();
        self.relay = relay::start(&mut self.streams).ok();
        if let Some(job) = self.job {
            self.tell_relay(Request::JobIs(job.as_raw()));
        }
        self.lingering.clear();
        self.unflushed.retain(|&index| self.streams[index].is_some());
        if !self.unflushed.is_empty() {
            self.ask_for_flush();
        }
    }

    fn start_watcher(&mut self) -> io::Result<&Helper<Event, Progress>> {
        let (taps, is_replacement) = (&self.taps, self.watchers_started > 0);
        self.watchers_started += 1;
        let keep: Vec<_> =
            taps.iter().map(|tap| tap.file.as_raw_fd()).chain(self.plan.watchers_files.iter().copied()).collect();
        let watcher =
            Helper::start(WATCHER_NAME, &keep, |link| (self.plan.watch)(Post { link, taps, is_replacement }))?;
        Ok(self.watcher.insert(watcher))
    }

    fn tell_relay(&self, request: Request) {
        if let Some(relay) = &self.relay {
            relay.link.send(request);
        }
    }

    fn tell_watcher(&self, event: Event) {
        if let Some(watcher) = &self.watcher {
            watcher.link.send(event);
        }
    }
}

/// Collects a helper that is ending, so that a container without an init gains no zombie.
fn bury(helper: Pid) {
    use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
    let deadline = Instant::now() + PATIENCE;
    while waitpid(helper, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}
