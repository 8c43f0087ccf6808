//! A helper that records its signals, so that the supervisor can find out whether the job has received a signal.
//!
//! A launcher may signal the supervisor alone, its process group, or each process of a cgroup or tree in turn. A second
//! SIGINT or SIGTERM often means "skip the checkpoint", so the supervisor must forward only the signals that missed the
//! job.
//!
//! `signal-monitor` has the job's cgroup and parent. It stays in the supervisor's process group for as long as the job
//! does. So it receives the same signals as the job. `group-monitor` runs the same code.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, setpgid};
use serde::{Deserialize, Serialize};

use super::helper_process::{HELPER_TIMEOUT, HelperProcess};
use super::link::Link;
use super::poll::wait_for;
use super::signals::{ReceivedSignal, SignalReader};
use super::sigstop::is_stopped;

pub const NAME: &str = "signal-monitor";
/// If the supervisor has not asked about a signal by this age, the supervisor did not receive that signal.
const MAX_SIGNAL_AGE: Duration = Duration::from_secs(5);
/// Bounds the monitor's memory under a flood of signals.
const MAX_SIGNALS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub enum MonitorRequest {
    HasReceived(ReceivedSignal),
    /// The job has left the supervisor's process group.
    LeaveGroup,
}

pub type SignalMonitor = HelperProcess<MonitorRequest, (ReceivedSignal, bool)>;

impl SignalMonitor {
    /// Whether the monitor has received `signal` too. Each signal counts once. `None` if the monitor does not answer.
    pub fn has_received(&self, signal: ReceivedSignal) -> Option<bool> {
        self.link.send(MonitorRequest::HasReceived(signal));
        // A late answer to an earlier question may come first.
        std::iter::from_fn(|| self.link.receive(HELPER_TIMEOUT).ok()?)
            .find_map(|(asked, answer)| (asked == signal).then_some(answer))
    }

    /// Moves the monitor to a process group of its own. A dummy query then waits until the monitor has moved.
    pub fn leave_group(&self) {
        self.link.send(MonitorRequest::LeaveGroup);
        self.has_received(ReceivedSignal { signal: 0, sender: 0, from_kernel: false });
    }
}

/// The main loop of a monitor. Returns when the supervisor closes the link.
pub fn serve(link: &Link<(ReceivedSignal, bool), MonitorRequest>, supervisor: Pid) {
    let Ok(mut signals) = SignalReader::new() else { return };
    let mut recent: Vec<(ReceivedSignal, Instant)> = Vec::new();
    loop {
        wait_for(&[link.as_fd(), signals.as_fd()], (!recent.is_empty()).then_some(MAX_SIGNAL_AGE / 5));
        let Ok(request) = link.receive(Duration::ZERO) else { return };
        let now = Instant::now();
        if is_stopped(supervisor) {
            // A stopped supervisor cannot ask, so the signals must not expire.
            recent.iter_mut().for_each(|(_, time)| *time = now);
        }
        recent.retain(|(_, time)| now - *time < MAX_SIGNAL_AGE);
        recent.extend(signals.by_ref().map(|received| (received, now)));
        recent.drain(..recent.len().saturating_sub(MAX_SIGNALS));
        match request {
            Some(MonitorRequest::HasReceived(asked)) => {
                let found = recent.iter().position(|(received, _)| *received == asked);
                link.send((asked, found.map(|index| recent.remove(index)).is_some()));
            }
            Some(MonitorRequest::LeaveGroup) => _ = setpgid(Pid::this(), Pid::this()),
            None => {}
        }
    }
}
