//! Which signals the job still needs to be sent.
//!
//! A launcher may signal the supervisor alone, its process group, or each process of a cgroup or
//! tree in turn. A second SIGINT or SIGTERM often means "skip the checkpoint", so only what missed the
//! job is passed on. Monitors tell which that is. The signal monitor has the job's cgroup and parent,
//! and the supervisor's group only while the job has that too: it gets what the job gets.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::libc::{SI_KERNEL, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, setpgid};
use serde::{Deserialize, Serialize};

use super::helper::{HELPER_TIMEOUT, Helper, Link, wait_for};
use super::stop::is_stopped;
use crate::probe::sys::process_cpu;

pub const MONITOR_NAME: &str = "signal-monitor";
/// A signal that the supervisor has not asked about by then did not go to the supervisor.
const MAX_SIGNAL_AGE: Duration = Duration::from_secs(5);
const MAX_SIGNALS: usize = 1024;
/// How long a sender that goes on running is given to reach the monitor. It is CPU time if that can
/// be read, since the supervisor's waking may well have preempted the sender.
const SENDER_TIMEOUT: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub signal: i32,
    /// 0 for the kernel, and for a process outside this PID namespace.
    pub sender: i32,
    pub from_kernel: bool,
}

impl Arrival {
    /// Then it went to the whole group.
    pub fn is_from_terminal(self) -> bool {
        self.from_kernel && matches!(self.signal, SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH)
    }

    pub fn is_stop(self) -> bool {
        matches!(self.signal, SIGTSTP | SIGTTIN | SIGTTOU)
    }

    /// Whether the monitor has had this signal too. It says so once for each that it had.
    pub fn reached(self, monitor: &Monitor) -> Option<bool> {
        monitor.link.send(MonitorRequest::HasHad(self));
        // A late answer to an earlier question may come first.
        std::iter::from_fn(|| monitor.link.receive(HELPER_TIMEOUT).ok()?)
            .find_map(|(asked, reached)| (asked == self).then_some(reached))
    }

    fn senders_cpu(self) -> Option<Duration> {
        (self.sender > 0).then(|| process_cpu(self.sender as u32))?
    }
}

/// A signal whose sender may still be going through the job's processes, as systemd and Slurm do.
pub struct Held {
    pub arrival: Arrival,
    since: Instant,
    senders_cpu: Option<Duration>,
}

impl Held {
    pub fn new(arrival: Arrival) -> Self {
        Self { arrival, since: Instant::now(), senders_cpu: arrival.senders_cpu() }
    }

    /// Whether the sender has gone to sleep, has ended, or has had its time.
    pub fn is_due(&self) -> bool {
        let Some((before, now)) = self.senders_cpu.zip(self.arrival.senders_cpu()) else {
            return self.arrival.from_kernel || self.arrival.sender > 0 || self.since.elapsed() >= SENDER_TIMEOUT;
        };
        match procfs::process::Process::new(self.arrival.sender).and_then(|sender| sender.tasks()) {
            Ok(threads) => {
                let mut states = threads.filter_map(|thread| Some(thread.ok()?.stat().ok()?.state));
                now.saturating_sub(before) >= SENDER_TIMEOUT
                    || self.since.elapsed() >= MAX_DELAY
                    || !states.any(|state| matches!(state, 'R' | 'D'))
            }
            Err(_) => self.since.elapsed() >= SENDER_TIMEOUT,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum MonitorRequest {
    HasHad(Arrival),
    /// The job has left the supervisor's process group.
    LeaveGroup,
}

pub type Monitor = Helper<MonitorRequest, (Arrival, bool)>;

impl Monitor {
    /// Returns once it has, since the answer to a later request shows that.
    pub fn leave_group(&self) {
        self.link.send(MonitorRequest::LeaveGroup);
        Arrival { signal: 0, sender: 0, from_kernel: false }.reached(self);
    }
}

/// The work of a monitor, until the supervisor is gone.
pub fn monitor(link: &Link<(Arrival, bool), MonitorRequest>, supervisor: Pid) {
    let Ok(mut signals) = Signals::new() else { return };
    let mut received: Vec<(Arrival, Instant)> = Vec::new();
    loop {
        wait_for(&[link.as_fd(), signals.as_fd()], (!received.is_empty()).then_some(MAX_SIGNAL_AGE / 5));
        let Ok(request) = link.receive(Duration::ZERO) else { return };
        let now = Instant::now();
        if is_stopped(supervisor) {
            // It cannot ask.
            received.iter_mut().for_each(|(_, time)| *time = now);
        }
        received.retain(|(_, time)| now - *time < MAX_SIGNAL_AGE);
        received.extend(signals.by_ref().map(|arrival| (arrival, now)));
        received.drain(..received.len().saturating_sub(MAX_SIGNALS));
        match request {
            Some(MonitorRequest::HasHad(asked)) => {
                let found = received.iter().position(|(arrival, _)| *arrival == asked);
                link.send((asked, found.map(|index| received.remove(index)).is_some()));
            }
            Some(MonitorRequest::LeaveGroup) => _ = setpgid(Pid::this(), Pid::this()),
            None => {}
        }
    }
}

/// The signals that have arrived and were not read yet. All must be blocked.
pub struct Signals(SignalFd);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self(SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }
}

impl Iterator for Signals {
    type Item = Arrival;

    fn next(&mut self) -> Option<Arrival> {
        let info = self.0.read_signal().ok()??;
        Some(Arrival {
            signal: info.ssi_signo as i32,
            sender: info.ssi_pid as i32,
            from_kernel: info.ssi_code == SI_KERNEL,
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
