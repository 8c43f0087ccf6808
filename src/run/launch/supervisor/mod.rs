//! The supervisor: the process that the launcher started, and that the launcher regards as the job.
//!
//! While the job runs, the supervisor writes no output and never waits for a helper without a deadline. So it can
//! always forward signals.

mod finish;
mod forward_signals;
mod job_control;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::libc::{SIGCHLD, SIGCONT};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};
use rustix::process::WaitOptions;

use super::helper_process::{HELPER_TIMEOUT, HelperProcess};
use super::job::Job;
use super::job_group::{self, JobGroup};
use super::job_parent::{self, ForkedJob, JobParent, ParentMessage};
use super::link::Link;
use super::output::Streams;
use super::poll::wait_for;
use super::process_limit::RaisedProcessLimit;
use super::relay::{self, Relay};
use super::sigkill::KillOnClose;
use super::signal_monitor::SignalMonitor;
use super::signals::SignalReader;
use super::{Event, Exit, Plan, Progress, WATCHER_NAME, WatcherContext, descriptors, inherited, sys};
use crate::probe::proc::ProcessFolder;
use crate::run::MemoryRecord;
use forward_signals::DelayedSignal;

/// The kernel has no event for a signal's sender that goes to sleep, so the supervisor polls.
const SENDER_CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// How long the supervisor waits for a stalled reader. The relay delivers the rest later.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Many programs close their standard error just before they exit. The delay keeps it open for the watcher's report.
const STDERR_CLOSE_DELAY: Duration = Duration::from_secs(1);
/// The kernel has no event for a running job that is moved to the foreground, so the supervisor polls.
const FOREGROUND_CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Supervisor {
    signals: SignalReader,
    delayed: VecDeque<DelayedSignal>,
    /// When the latest signal arrived that may have been meant to end the job.
    signalled_at: Option<Instant>,
    launcher: Pid,
    job: Pid,
    start: Link<bool, i32>,
    has_started: bool,
    /// The signal that has stopped the job. Cleared when the supervisor stops too.
    job_stop: Option<i32>,
    exit: Option<Exit>,
    parent: Option<JobParent>,
    monitor: SignalMonitor,
    relay: Relay,
    watcher: Option<HelperProcess<Event, Progress>>,
    reported: bool,
    memory: Option<MemoryRecord>,
    /// Set once the job leads a process group.
    group: Option<JobGroup>,
    _kill_job: KillOnClose,
    _process_limit: RaisedProcessLimit,
}

impl Supervisor {
    /// Forks the helpers and the job's process, which waits for `start_job`. A failure leaves this process unchanged.
    pub fn prepare(job: &Job, inherited_fds: &[RawFd], plan: &Plan) -> io::Result<Self> {
        let launcher = getppid();
        if std::fs::read_link("/proc/self").ok() != Some(Pid::this().to_string().into()) {
            return Err(io::Error::other("/proc is not mounted, or belongs to another PID namespace"));
        }
        // Some emulators have no subreapers. Check now, before there are helpers to clean up.
        prctl::get_child_subreaper()?;
        inherited::check_children()?;
        let process_limit = RaisedProcessLimit::raise()?;
        let leads_group = job_group::job_starts_as_leader();
        let Streams { for_job, relayed, taps, unread } = Streams::intercept(inherited_fds, plan.read_output)?;
        let signals = SignalReader::new()?;
        let mut keep = plan.watcher_fds.clone();
        keep.extend(taps.iter().map(|tap| tap.file.as_raw_fd()));
        let watch = |link| (plan.watch)(WatcherContext { link, taps: &taps, unread_output: unread });
        let watcher = HelperProcess::start(WATCHER_NAME, &keep, watch)?;
        drop(taps);
        let memory = match watcher.link.receive(HELPER_TIMEOUT) {
            Ok(Some(Progress::Measured(memory))) => Some(memory),
            _ => None,
        };
        let ForkedJob { job, start, parent, monitor } = job_parent::fork(job, for_job, leads_group)?;
        let relay = Relay::start(relayed, job)?;
        let kill_job = KillOnClose::new(job)?;
        let group = leads_group.then(|| JobGroup::start(job, &monitor, [])).transpose()?;
        // As a subreaper, this process adopts the job when `job-parent` exits, and keeps orphans in the watched tree.
        prctl::set_child_subreaper(true)?;
        if prctl::get_pdeathsig() == Ok(None) {
            // Wakes the supervisor when the launcher exits. A parent-death signal that is already set does that too.
            let _ = prctl::set_pdeathsig(Signal::SIGCHLD);
        }
        Ok(Self {
            signals,
            delayed: VecDeque::new(),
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
            memory,
            group,
            _kill_job: kill_job,
            _process_limit: process_limit,
        })
    }

    /// Tells the job's process to execute the command.
    pub fn start_job(&mut self) -> io::Result<()> {
        // The job's process still blocks every signal, so a forwarded duplicate merges with the pending signal.
        while let Some(received) = self.signals.next() {
            if received.is_stop() {
                // Forwarded now, the signal would stop the process before the `exec` that is awaited below.
                self.queue_signal(received);
            } else if received.signal != SIGCHLD {
                // The answer is not needed, but asking makes the monitors forget the signal.
                self.forwarding_target(received);
                sys::send_signal(self.job, received.signal);
            }
        }
        self.group.iter().for_each(|group| _ = group.give_terminal_to_job());
        self.start.send(true);
        if let Some(errno) = self.start.wait() {
            return Err(io::Error::from_raw_os_error(errno));
        }
        self.has_started = true;
        self.send_to_watcher(Event::Started(self.job.as_raw() as u32));
        Ok(())
    }

    /// The supervisor's main loop. Returns when the job has exited.
    pub fn wait_for_job(&mut self) -> Exit {
        loop {
            self.reap();
            if let Some(exit) = self.exit {
                self.relay.announce_job_exit();
                self.read_parent_messages();
                self.group.iter().for_each(|group| _ = group.take_terminal_back());
                return exit;
            }
            if getppid() != self.launcher {
                // The launcher has exited. Dropping `job-parent` makes it exit too.
                self.parent = None;
            }
            self.give_terminal_to_job();
            if self.stop_with_job() {
                continue;
            }
            if self.relay.stderr_closed.take_if(|closed| closed.elapsed() >= STDERR_CLOSE_DELAY).is_some() {
                self.close_stderr_with_job();
            }
            let has_terminal = self.group.as_ref().is_some_and(JobGroup::has_terminal);
            let next_foreground = has_terminal.then(|| Instant::now() + FOREGROUND_CHECK_INTERVAL);
            let next_close = self.relay.stderr_closed.map(|closed| closed + STDERR_CLOSE_DELAY);
            self.wait_until(next_foreground.into_iter().chain(next_close).min());
        }
    }

    fn wait_while(&mut self, condition: impl Fn(&Self) -> bool, deadline: impl Fn(&Self) -> Instant) {
        while condition(self) && Instant::now() < deadline(self) {
            self.wait_until(Some(deadline(self)));
        }
    }

    /// Sleeps until a signal or message arrives or until `deadline`, and handles all that has arrived.
    fn wait_until(&mut self, deadline: Option<Instant>) {
        let restart = self.relay.link().is_none().then_some(relay::RESTART_INTERVAL);
        let sender = (!self.delayed.is_empty()).then_some(SENDER_CHECK_INTERVAL);
        let mut sources = vec![self.signals.as_fd()];
        sources.extend(self.relay.link());
        sources.extend(self.parent.as_ref().map(|parent| parent.link.as_fd()));
        sources.extend(self.watcher.as_ref().map(|watcher| watcher.link.as_fd()));
        let left = deadline.map(|deadline| deadline - Instant::now());
        wait_for(&sources, [left, restart, sender].into_iter().flatten().min());
        while let Some(received) = self.signals.next() {
            self.queue_signal(received);
        }
        self.relay.update();
        if self.relay.job_has_new_group {
            self.handle_new_job_group();
        }
        self.read_parent_messages();
        self.read_watcher_messages();
        self.forward_due_signals();
    }

    /// The pids of the helpers that the supervisor has forked into its own group.
    fn parent_and_watcher(&self) -> impl Iterator<Item = Pid> {
        self.parent.iter().map(|parent| parent.pid).chain(self.watcher.iter().map(|watcher| watcher.pid))
    }

    fn read_parent_messages(&mut self) {
        while let Some(parent) = &self.parent {
            match parent.link.receive(Duration::ZERO) {
                Ok(Some(ParentMessage::JobStopped(signal))) => self.job_stop = Some(signal),
                Ok(Some(ParentMessage::SignalFromJob(received))) => {
                    if self.monitor.has_received(received) == Some(false) && getppid().as_raw() > 1 {
                        sys::send_signal(getppid(), received.signal);
                    }
                }
                Ok(_) => return,
                Err(_) => self.parent = None,
            }
        }
    }

    fn read_watcher_messages(&mut self) {
        while let Some(watcher) = &self.watcher {
            match watcher.link.receive(Duration::ZERO) {
                Ok(Some(Progress::Measured(memory))) => self.memory = Some(memory),
                Ok(Some(Progress::Reported)) => self.reported = true,
                Ok(None) => return,
                Err(_) => self.watcher = None,
            }
        }
    }

    /// Reaps every child that has exited, as a container's first process must.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let pid = Pid::from_raw(pid.as_raw_pid());
            if pid == self.job && status.stopped() {
                self.job_stop = status.stopping_signal();
            } else if pid == self.job {
                let code = Exit::Code(status.exit_status().unwrap_or(0) as u8);
                self.exit = Some(status.terminating_signal().map_or(code, Exit::Signal));
            } else if status.stopped() && self.parent.as_ref().is_some_and(|parent| parent.pid == pid) {
                // `job-parent` must keep running, since the job can be reaped only after its parent exits.
                sys::send_signal(pid, SIGCONT);
            }
        }
    }

    /// Closes standard error if the job has closed its own and still runs, since the launcher may wait for end of file.
    /// A job that only redirected the stream still has descriptor 2. An exiting job has a virtual size of 0.
    fn close_stderr_with_job(&mut self) {
        let Ok(folder) = ProcessFolder::open(self.job.as_raw() as u32) else { return };
        let is_closed = rustix::fs::readlinkat(&folder, c"fd/2", Vec::new()) == Err(rustix::io::Errno::NOENT);
        if is_closed && folder.stat.virtual_bytes > 0 {
            self.send_to_watcher(Event::StderrClosed);
            descriptors::close_stderr();
        }
    }

    fn send_to_watcher(&self, event: Event) {
        if let Some(watcher) = &self.watcher {
            watcher.link.send(event);
        }
    }
}
