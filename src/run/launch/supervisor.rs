//! The process that the launcher knows as the job. It writes nothing and waits for nobody without a
//! deadline while the job runs, so that signals always get through.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGWINCH};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};
use rustix::process::WaitOptions;

use super::group::{self, Group};
use super::helper::{HELPER_TIMEOUT, Helper, Link, is_hung_up, wait_for};
use super::job::{self, Job};
use super::kill::KillOnClose;
use super::parent::{self, Forked, Notice, Parent};
use super::process_limit::Room;
use super::relay::{self, Flush, Relay};
use super::signals::{Arrival, Held, Monitor, Signals};
use super::stop::is_stopped;
use super::streams::Streams;
use super::{Event, Exit, Plan, Progress, WATCHER_NAME, WatcherContext, inherited, sys};
use crate::probe::proc::ProcessFolder;

/// Nothing announces that a signal's sender has gone to sleep.
const SENDER_INTERVAL: Duration = Duration::from_millis(1);
/// For a reader that has stalled. The relay delivers the rest later.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// As a container's first process, whose end kills the relay.
const INIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
/// For the report, once the launcher has asked for the end with a signal.
const SIGNALLED_REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// Many programs close their standard error just before they exit.
const STDERR_CLOSE_DELAY: Duration = Duration::from_secs(1);
/// Nothing announces that a running job was put in the foreground.
const FOREGROUND_INTERVAL: Duration = Duration::from_millis(200);

pub struct Supervisor {
    signals: Signals,
    held: VecDeque<Held>,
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
    /// Once the job leads a process group.
    group: Option<Group>,
    _kill: KillOnClose,
    _room: Room,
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
        inherited::check_children()?;
        let room = Room::make()?;
        let leads_group = group::is_needed_from_start();
        let Streams { for_job, relayed, taps, unread } = Streams::intercept(callers_descriptors, plan.read_output)?;
        let signals = Signals::new()?;
        let mut keep = plan.watchers_files.clone();
        keep.extend(taps.iter().map(|tap| tap.file.as_raw_fd()));
        let watch = |link| (plan.watch)(WatcherContext { link, taps: &taps, unread_output: unread });
        let watcher = Helper::start(WATCHER_NAME, &keep, watch)?;
        drop(taps);
        let _ = watcher.link.receive(HELPER_TIMEOUT);
        let Forked { job, start, parent, monitor } = parent::fork(job, for_job, leads_group)?;
        let relay = Relay::start(relayed, job)?;
        let kill = KillOnClose::new(job)?;
        let group = leads_group.then(|| Group::follow(job, &monitor, [])).transpose()?;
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
            group,
            _kill: kill,
            _room: room,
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
                self.owed_to(arrival);
                sys::send(self.job, arrival.signal);
            }
        }
        self.group.iter().for_each(|group| _ = group.hand_terminal_over());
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
                self.group.iter().for_each(|group| _ = group.take_terminal_back());
                return exit;
            }
            if getppid() != self.launcher {
                self.parent = None;
            }
            self.hand_terminal_over();
            if self.stop_with_job() {
                continue;
            }
            if self.relay.stderr_closed.take_if(|closed| closed.elapsed() >= STDERR_CLOSE_DELAY).is_some() {
                self.close_stderr_with_job();
            }
            let has_terminal = self.group.as_ref().is_some_and(Group::has_terminal);
            let next_foreground = has_terminal.then(|| Instant::now() + FOREGROUND_INTERVAL);
            let next_close = self.relay.stderr_closed.map(|closed| closed + STDERR_CLOSE_DELAY);
            self.wait_until(next_foreground.into_iter().chain(next_close).min());
        }
    }

    /// Sees the job's last output delivered, then lets the watcher report. Returns whether it did.
    pub fn finish(mut self, exit: Exit) -> bool {
        let ended_at = Instant::now();
        self.tell_watcher(Event::JobStatus);
        let timeout = if Pid::this().as_raw() == 1 { INIT_FLUSH_TIMEOUT } else { FLUSH_TIMEOUT };
        self.relay.flush(Flush { is_last: true, timeout });
        // A job that ends by itself would have waited for a slow reader, and one that is signalled would not.
        let deadline = ended_at + timeout + REPORT_TIMEOUT;
        self.wait_while(
            |this| !this.relay.is_flushed(),
            |this| {
                let signalled_at = this.signalled_at.or(matches!(exit, Exit::Signal(_)).then_some(ended_at));
                signalled_at.map_or(deadline, |time| deadline.min(time.max(ended_at) + FLUSH_TIMEOUT))
            },
        );
        if self.has_started {
            if self.relay.has_skipped {
                self.tell_watcher(Event::OutputSkipped);
            }
            if self.relay.is_stderr_stalled() {
                self.tell_watcher(Event::StderrStalled);
            }
            self.tell_watcher(Event::Ended(exit));
            let deadline = Instant::now() + REPORT_TIMEOUT;
            self.wait_while(
                |this| this.watcher.is_some(),
                |this| {
                    let signalled_at = this.signalled_at.filter(|&time| time > ended_at);
                    signalled_at.map_or(deadline, |time| deadline.min(time + SIGNALLED_REPORT_TIMEOUT))
                },
            );
        }
        if let Some(watcher) = &self.watcher {
            sys::send(watcher.pid, SIGKILL);
        }
        let deadline = Instant::now() + HELPER_TIMEOUT;
        self.wait_while(|this| !this.held.is_empty(), |_| deadline);
        self.group.into_iter().for_each(Group::finish);
        self.relay.finish();
        self.reported
    }

    fn wait_while(&mut self, condition: impl Fn(&Self) -> bool, deadline: impl Fn(&Self) -> Instant) {
        while condition(self) && Instant::now() < deadline(self) {
            self.wait_until(Some(deadline(self)));
        }
    }

    /// Sleeps until something happens or until `deadline`, and deals with what did.
    fn wait_until(&mut self, deadline: Option<Instant>) {
        let restart = self.relay.link().is_none().then_some(relay::RESTART_INTERVAL);
        let sender = (!self.held.is_empty()).then_some(SENDER_INTERVAL);
        let mut sources = vec![self.signals.as_fd()];
        sources.extend(self.relay.link());
        sources.extend(self.parent.as_ref().map(|parent| parent.link.as_fd()));
        sources.extend(self.watcher.as_ref().map(|watcher| watcher.link.as_fd()));
        let left = deadline.map(|deadline| deadline - Instant::now());
        wait_for(&sources, [left, restart, sender].into_iter().flatten().min());
        while let Some(arrival) = self.signals.next() {
            self.hold(arrival);
        }
        self.relay.update();
        if self.relay.job_has_new_group {
            self.follow_job();
        }
        self.hear_parent();
        self.hear_watcher();
        self.pass_signals_on();
    }

    /// The pids of the helpers that the supervisor has forked into its own group.
    fn parent_and_watcher(&self) -> impl Iterator<Item = Pid> {
        self.parent.iter().map(|parent| parent.pid).chain(self.watcher.iter().map(|watcher| watcher.pid))
    }

    fn follow_job(&mut self) {
        if self.group.is_none() && self.exit.is_none() {
            self.group = Group::follow(self.job, &self.monitor, self.parent_and_watcher()).ok();
        }
        self.relay.announce_group(self.group.as_ref().map(|group| group.monitor.pid));
    }

    fn hold(&mut self, arrival: Arrival) {
        // What the job sends to its group needs no passing on, and its parent reports the rest.
        if arrival.signal == SIGCHLD || arrival.sender == self.job.as_raw() {
            return;
        }
        if arrival.signal == SIGCONT {
            // They may have been stopped with the group. The pid of a dead monitor may be another process's.
            let monitors = self.group.iter().map(|group| &group.monitor).chain([&self.monitor]);
            let monitors = monitors.filter(|monitor| !is_hung_up(&monitor.link)).map(|monitor| monitor.pid);
            self.parent_and_watcher().chain(monitors).chain(self.relay.pid()).for_each(|pid| sys::send(pid, SIGCONT));
            // As the kernel does with pending ones.
            self.held.retain(|held| !held.arrival.is_stop());
            if self.relay.pid() == Some(Pid::from_raw(arrival.sender)) {
                return self.relay.announce_continue(None);
            }
        } else if !arrival.is_stop() && arrival.signal != SIGWINCH {
            self.signalled_at = Some(Instant::now());
        }
        self.held.push_back(Held::new(arrival));
    }

    fn pass_signals_on(&mut self) {
        while let Some(Held { arrival, .. }) = self.held.pop_front_if(|held| held.is_due()) {
            // After the job's end its pid may be another process's.
            let target = self.owed_to(arrival).filter(|&target| self.exit.is_none() || target != self.job);
            if arrival.signal == SIGCONT && self.exit.is_none() {
                self.group.iter().for_each(|group| _ = group.hand_terminal_over());
                self.job_stop.take_if(|_| target.is_some());
                self.relay.announce_continue(target);
            } else if let Some(target) = target {
                sys::send(target, arrival.signal);
            }
        }
    }

    /// Who would have had this signal without shmwarden, and has not: the job, or its group. If a
    /// monitor does not answer, a signal twice is better than none.
    fn owed_to(&self, arrival: Arrival) -> Option<Pid> {
        let group = self.group.as_ref();
        if arrival.is_from_terminal() {
            return group.map(|_| sys::group(self.job));
        }
        // Both are asked, so that neither keeps the signal for a later question.
        match (arrival.reached(&self.monitor), group.and_then(|group| arrival.reached(&group.monitor))) {
            (Some(true), _) => None,
            (_, Some(true)) => Some(sys::group(self.job)),
            _ => Some(self.job),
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
        if self.job_stop.is_none() || self.is_continuing() {
            return false;
        }
        self.relay.flush(Flush { is_last: false, timeout: FLUSH_TIMEOUT });
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        self.wait_while(|this| !this.relay.is_flushed(), |_| deadline);
        if !self.is_continuing()
            && let Some(signal) = self.job_stop.take()
            && !self.hand_terminal_over()
            && is_stopped(self.job)
        {
            // Passed on later, a stop would undo the `fg` that ends this one.
            self.held.retain(|held| held.arrival.signal != signal);
            self.relay.announce_stop();
            if signal == SIGTSTP && self.group.as_ref().is_some_and(Group::take_terminal_back) {
                // Ctrl-Z has missed the rest of the pipeline, and the shell waits for all of it.
                sys::send(Pid::from_raw(0), signal);
            }
            sys::raise(signal);
            // The kernel discards Ctrl-Z in an orphaned group, which the job's would have been too.
            let is_discarded = signal != SIGSTOP && !sys::is_pending(SIGCONT) && self.group.is_some();
            self.relay.announce_continue(is_discarded.then(|| sys::group(self.job)));
        }
        true
    }

    fn is_continuing(&self) -> bool {
        self.held.iter().any(|held| held.arrival.signal == SIGCONT)
    }

    /// Gives the terminal to a job that leads a group. Returns whether it did.
    fn hand_terminal_over(&self) -> bool {
        let handed = !self.is_continuing() && self.group.as_ref().is_some_and(Group::hand_terminal_over);
        if handed {
            // Any of it that touched the terminal meanwhile was stopped for that.
            sys::send(sys::group(self.job), SIGCONT);
        }
        handed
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
