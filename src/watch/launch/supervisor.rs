//! The process that the launcher knows as the job. It writes nothing and waits for nobody without a
//! deadline while the job runs, so that signals always get through.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCHLD, SIGCONT, SIGKILL, SIGWINCH};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgrp, getppid, tcgetpgrp, tcsetpgrp};
use rustix::process::WaitOptions;

use super::helper::{HELPER_TIMEOUT, Helper, Link, is_hung_up, wait_for};
use super::job::{self, Job};
use super::parent::{self, Forked, Notice, Parent};
use super::relay::{self, Flush, Relay};
use super::signals::{Arrival, Monitor, Signals, own_group_of};
use super::stop_and_kill::is_stopped;
use super::streams::Streams;
use super::{Event, Exit, Plan, Progress, WATCHER_NAME, WatcherContext, process_limit, sys};
use crate::probe::proc::ProcessFolder;

/// systemd and Slurm signal a job's processes one by one. This is their time to reach the monitor.
const SIGNAL_DELAY: Duration = Duration::from_millis(50);
/// For a reader that has stalled, where the job would not have waited for it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
/// For the report, once the launcher has asked for the end with a signal.
const SIGNALLED_REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// Many programs close their standard error just before they exit.
const STDERR_CLOSE_DELAY: Duration = Duration::from_secs(1);
/// Nothing announces that the job has left the process group.
const GROUP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Supervisor {
    signals: Signals,
    /// Signals that wait for [`SIGNAL_DELAY`] to pass.
    held: VecDeque<(Arrival, Instant)>,
    /// When the latest signal came that may have been meant to end the job.
    signalled_at: Option<Instant>,
    launcher: Pid,
    job: Pid,
    start: Link<bool, i32>,
    has_started: bool,
    /// The signal that has stopped the job, until the supervisor has stopped too.
    job_stop: Option<i32>,
    exit: Option<Exit>,
    parent: Option<Parent>,
    monitor: Monitor,
    relay: Relay,
    watcher: Option<Helper<Event, Progress>>,
    reported: bool,
    /// The controlling terminal, if the supervisor leads a process group on it.
    terminal: Option<File>,
}

impl Supervisor {
    /// Starts the helpers and the job's process. If it fails, this process is as it was.
    pub fn prepare(job: &Job, callers_descriptors: &[RawFd], plan: &Plan) -> io::Result<Self> {
        let launcher = getppid();
        if std::fs::read_link("/proc/self").ok() != Some(Pid::this().to_string().into()) {
            return Err(io::Error::other("/proc is not mounted, or is that of another PID namespace"));
        }
        // Some emulators lack subreapers. Found out here, that leaves no helper to be ended.
        prctl::get_child_subreaper()?;
        process_limit::check()?;
        let Streams { for_job, relayed, taps } =
            if plan.read_output { Streams::intercept(callers_descriptors)? } else { Streams::default() };
        let signals = Signals::new()?;
        let mut keep = plan.watchers_files.clone();
        keep.extend(taps.iter().map(|tap| tap.file.as_raw_fd()));
        let watcher = Helper::start(WATCHER_NAME, &keep, |link| (plan.watch)(WatcherContext { link, taps: &taps }))?;
        drop(taps);
        let _ = watcher.link.receive(HELPER_TIMEOUT);
        let Forked { job, start, stop_and_kill, parent, monitor } = parent::fork(job, for_job)?;
        let relay = Relay::start(relayed, job, stop_and_kill)?;
        // Adopts the job when its parent exits, and keeps its orphans in the tree that is watched.
        prctl::set_child_subreaper(true)?;
        if prctl::get_pdeathsig() == Ok(None) {
            // Ends a wait when the launcher exits. A signal that the launcher has set does that too.
            let _ = prctl::set_pdeathsig(Signal::SIGCHLD);
        }
        Ok(Self {
            signals,
            held: VecDeque::new(),
            signalled_at: None,
            launcher,
            job,
            start,
            has_started: false,
            job_stop: None,
            exit: None,
            parent: Some(parent),
            monitor,
            relay,
            watcher: Some(watcher),
            reported: false,
            terminal: File::open("/dev/tty").ok().filter(|_| getpgrp() == Pid::this()),
        })
    }

    /// Has the job's process execute the command.
    pub fn start_job(&mut self) -> io::Result<()> {
        // The process still blocks every signal, so one that it has had already is not doubled.
        while let Some(arrival) = self.signals.next() {
            if arrival.is_stop() {
                // It would stop the process before its `exec`, which is waited for below.
                self.hold(arrival);
            } else if arrival.signal != SIGCHLD {
                arrival.reached(&self.monitor);
                sys::send(self.job, arrival.signal);
            }
        }
        self.start.send(true);
        if let Some(errno) = self.start.wait() {
            return Err(io::Error::from_raw_os_error(errno));
        }
        self.has_started = true;
        self.tell_watcher(Event::Started(self.job.as_raw() as u32));
        Ok(())
    }

    /// Stands in for the job until it ends.
    pub fn wait_for_job(&mut self) -> Exit {
        loop {
            self.reap();
            if let Some(exit) = self.exit {
                self.relay.announce_end_of_job();
                self.hear_parent();
                self.take_terminal_back();
                return exit;
            }
            if getppid() != self.launcher {
                self.parent = None;
            }
            self.hand_terminal_over();
            self.pass_signals_on();
            if self.stop_with_job() {
                continue;
            }
            if self.relay.stderr_closed.take_if(|closed| closed.elapsed() >= STDERR_CLOSE_DELAY).is_some() {
                self.close_stderr_with_job();
            }
            let next_signal = self.held.front().map(|(_, due)| *due);
            let next_group = self.terminal.as_ref().map(|_| Instant::now() + GROUP_INTERVAL);
            let next_close = self.relay.stderr_closed.map(|closed| closed + STDERR_CLOSE_DELAY);
            self.wait_until([next_signal, next_group, next_close].into_iter().flatten().min());
        }
    }

    /// Sees the job's last output delivered, then lets the watcher report. Returns whether it did.
    pub fn finish(mut self, exit: Exit) -> bool {
        let ended_at = Instant::now();
        self.tell_watcher(Event::Ending);
        self.relay.flush(Flush::ToWatcherToo);
        // A job that ends by itself would have waited for its reader, and one that is signalled would not.
        self.wait_while(
            |this| !this.relay.is_flushed(),
            |this| {
                let signalled_at = this.signalled_at.or(matches!(exit, Exit::Signal(_)).then_some(ended_at))?;
                Some(signalled_at.max(ended_at) + FLUSH_TIMEOUT)
            },
        );
        if self.has_started {
            if self.relay.has_skipped {
                self.tell_watcher(Event::OutputSkipped);
            }
            if self.relay.is_stderr_unflushed() {
                self.tell_watcher(Event::StderrStalled);
            }
            self.tell_watcher(Event::Ended(exit));
            let deadline = Instant::now() + REPORT_TIMEOUT;
            self.wait_while(
                |this| this.watcher.is_some(),
                |this| {
                    let signalled_at = this.signalled_at.filter(|&time| time > ended_at);
                    Some(signalled_at.map_or(deadline, |time| deadline.min(time + SIGNALLED_REPORT_TIMEOUT)))
                },
            );
        }
        if let Some(watcher) = &self.watcher {
            sys::send(watcher.pid, SIGKILL);
        }
        self.relay.finish();
        self.reported
    }

    fn wait_while(&mut self, condition: impl Fn(&Self) -> bool, deadline: impl Fn(&Self) -> Option<Instant>) {
        while condition(self) && deadline(self).is_none_or(|deadline| Instant::now() < deadline) {
            self.wait_until(deadline(self));
        }
    }

    /// Sleeps until something happens or until `deadline`, and takes note of what did.
    fn wait_until(&mut self, deadline: Option<Instant>) {
        let restart = self.relay.link().is_none().then(|| Instant::now() + relay::RESTART_INTERVAL);
        let mut sources = vec![self.signals.as_fd()];
        sources.extend(self.relay.link());
        sources.extend(self.parent.as_ref().map(|parent| parent.link.as_fd()));
        sources.extend(self.watcher.as_ref().map(|watcher| watcher.link.as_fd()));
        wait_for(&sources, deadline.into_iter().chain(restart).min().map(|deadline| deadline - Instant::now()));
        while let Some(arrival) = self.signals.next() {
            self.hold(arrival);
        }
        self.relay.update();
        self.hear_parent();
        self.hear_watcher();
    }

    fn hold(&mut self, arrival: Arrival) {
        // What the job sends to its group needs no passing on, and its parent reports the rest.
        if arrival.signal == SIGCHLD || arrival.sender == self.job.as_raw() {
            return;
        }
        let mut delay = if arrival.is_from_terminal() { Duration::ZERO } else { SIGNAL_DELAY };
        if arrival.signal == SIGCONT {
            // They may have been stopped with the group.
            let helpers = [self.parent.as_ref().map(|one| one.pid), self.watcher.as_ref().map(|one| one.pid)];
            let helpers = helpers.into_iter().chain([self.monitor_pid(), self.relay.pid()]).flatten();
            helpers.for_each(|helper| sys::send(helper, SIGCONT));
            // As the kernel does with pending ones.
            self.held.retain(|(held, _)| !held.is_stop());
            if self.relay.pid() == Some(Pid::from_raw(arrival.sender)) {
                return self.relay.announce_continue(None);
            }
            delay = Duration::ZERO;
        } else if !arrival.is_stop() && arrival.signal != SIGWINCH {
            self.signalled_at = Some(Instant::now());
        }
        self.held.push_back((arrival, Instant::now() + delay));
    }

    /// `None` once it has died, when its pid may be another process's.
    fn monitor_pid(&self) -> Option<Pid> {
        (!is_hung_up(&self.monitor.link)).then_some(self.monitor.pid)
    }

    fn pass_signals_on(&mut self) {
        while let Some((arrival, _)) = self.held.pop_front_if(|(_, due)| *due <= Instant::now()) {
            let target = arrival.owed_to(self.job, &self.monitor);
            if arrival.signal == SIGCONT {
                self.job_stop.take_if(|_| target.is_some());
                self.relay.announce_continue(target);
            } else if let Some(target) = target {
                sys::send(target, arrival.signal);
            }
        }
    }

    fn hear_parent(&mut self) {
        while let Some(parent) = &self.parent {
            match parent.link.receive(Duration::ZERO) {
                Ok(Some(Notice::JobStopped(signal))) => self.job_stop = Some(signal),
                Ok(Some(Notice::SignalFromJob(arrival))) => {
                    if arrival.reached(&self.monitor) == Some(false) && getppid().as_raw() > 1 {
                        sys::send(getppid(), arrival.signal);
                    }
                }
                Ok(_) => return,
                Err(_) => self.parent = None,
            }
        }
    }

    fn hear_watcher(&mut self) {
        while let Some(watcher) = &self.watcher {
            match watcher.link.receive(Duration::ZERO) {
                Ok(Some(progress)) => self.reported |= matches!(progress, Progress::Reported),
                Ok(None) => return,
                Err(_) => self.watcher = None,
            }
        }
    }

    /// Collects every child that has ended, as a container's first process must.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let pid = Pid::from_raw(pid.as_raw_pid());
            if pid == self.job && status.stopped() {
                self.job_stop = status.stopping_signal();
            } else if pid == self.job {
                let code = Exit::Code(status.exit_status().unwrap_or(0) as u8);
                self.exit = Some(status.terminating_signal().map_or(code, Exit::Signal));
            } else if status.stopped() && self.parent.as_ref().is_some_and(|parent| parent.pid == pid) {
                // It would keep the job's status to itself.
                sys::send(pid, SIGCONT);
            }
        }
    }

    /// A shell takes the terminal back only when its own child stops. Returns whether it waited.
    fn stop_with_job(&mut self) -> bool {
        let is_continuing = |this: &Self| this.held.iter().any(|(arrival, _)| arrival.signal == SIGCONT);
        if self.job_stop.is_none() || is_continuing(self) {
            return false;
        }
        self.relay.flush(Flush::ToReader);
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        self.wait_while(|this| !this.relay.is_flushed(), |_| Some(deadline));
        if !is_continuing(self)
            && let Some(signal) = self.job_stop.take()
            && !self.hand_terminal_over()
            && is_stopped(self.job)
        {
            // Passed on later, a stop would undo the `fg` that ends this one.
            self.held.retain(|(arrival, _)| arrival.signal != signal);
            self.relay.announce_stop();
            sys::raise(signal);
            self.relay.announce_continue(None);
        }
        true
    }

    /// Gives the terminal to a job that has left for a group of its own. Returns whether it did.
    fn hand_terminal_over(&self) -> bool {
        let Some((terminal, group)) = self.terminal.as_ref().zip(own_group_of(self.job)) else { return false };
        let handed = tcgetpgrp(terminal) == Ok(getpgrp()) && tcsetpgrp(terminal, group).is_ok();
        if handed {
            // Any of it that touched the terminal meanwhile was stopped for that.
            sys::send(Pid::from_raw(-group.as_raw()), SIGCONT);
        }
        handed
    }

    fn take_terminal_back(&self) {
        if let Some(terminal) = self.terminal.as_ref().filter(|terminal| tcgetpgrp(terminal) == Ok(self.job)) {
            let _ = tcsetpgrp(terminal, getpgrp());
        }
    }

    /// A job that closes its standard error and runs on may be telling its launcher something. One
    /// that only redirects it has descriptor 2 still, and one that is exiting has no memory.
    fn close_stderr_with_job(&mut self) {
        let Ok(folder) = ProcessFolder::open(self.job.as_raw() as u32) else { return };
        let is_closed = rustix::fs::readlinkat(&folder, c"fd/2", Vec::new()) == Err(rustix::io::Errno::NOENT);
        if is_closed && folder.stat.virtual_bytes > 0 {
            self.tell_watcher(Event::StderrClosed);
            job::close([], &[2]);
        }
    }

    fn tell_watcher(&self, event: Event) {
        if let Some(watcher) = &self.watcher {
            watcher.link.send(event);
        }
    }
}
