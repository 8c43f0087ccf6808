//! Forwards the supervisor's signals to the job, except those that the job has received too.

use std::time::{Duration, Instant};

use nix::libc::{SIGCHLD, SIGCONT, SIGWINCH};
use nix::unistd::Pid;

use super::Supervisor;
use crate::probe::sys::process_cpu;
use crate::run::launch::poll::is_hung_up;
use crate::run::launch::signals::ReceivedSignal;
use crate::run::launch::sys;

/// How long to wait for a running sender to signal the monitor too. Measured in the sender's CPU time if that can be
/// read, since waking the supervisor may have preempted the sender.
const SENDER_TIMEOUT: Duration = Duration::from_millis(10);
/// The longest delay in real time, for a sender that is runnable but gets no CPU.
const MAX_DELAY: Duration = Duration::from_millis(250);

impl Supervisor {
    pub(super) fn queue_signal(&mut self, received: ReceivedSignal) {
        // A signal from the job to its group needs no forwarding. `job-parent` reports signals to the job's parent.
        if received.signal == SIGCHLD || received.sender == self.job.as_raw() {
            return;
        }
        if received.signal == SIGCONT {
            // The helpers may have been stopped with the group. A dead monitor is skipped: its pid may be reused.
            let monitors = self.group.iter().map(|group| &group.monitor).chain([&self.monitor]);
            let monitors = monitors.filter(|monitor| !is_hung_up(&monitor.link)).map(|monitor| monitor.pid);
            self.parent_and_watcher()
                .chain(monitors)
                .chain(self.relay.pid())
                .for_each(|pid| sys::send_signal(pid, SIGCONT));
            // The kernel, too, discards pending stop signals on SIGCONT.
            self.delayed.retain(|delayed| !delayed.received.is_stop());
            if self.relay.pid() == Some(Pid::from_raw(received.sender)) {
                return self.relay.announce_continue(None);
            }
        } else if !received.is_stop() && received.signal != SIGWINCH {
            self.signalled_at = Some(Instant::now());
        }
        self.delayed.push_back(DelayedSignal::new(received));
    }

    pub(super) fn forward_due_signals(&mut self) {
        while let Some(DelayedSignal { received, .. }) = self.delayed.pop_front_if(|delayed| delayed.is_due()) {
            // After the job has exited, its pid may be reused.
            let target = self.forwarding_target(received).filter(|&target| self.exit.is_none() || target != self.job);
            if received.signal == SIGCONT && self.exit.is_none() {
                self.group.iter().for_each(|group| _ = group.give_terminal_to_job());
                self.job_stop.take_if(|_| target.is_some());
                self.relay.announce_continue(target);
            } else if let Some(target) = target {
                sys::send_signal(target, received.signal);
            }
        }
    }

    /// Where to forward the signal: to the job, to its group, or nowhere if the job has received it already. If a
    /// monitor does not answer, the signal is forwarded, since a duplicate is better than a loss.
    pub(super) fn forwarding_target(&self, received: ReceivedSignal) -> Option<Pid> {
        let group = self.group.as_ref();
        if received.is_from_terminal() {
            return group.map(|_| sys::process_group(self.job));
        }
        // Both monitors are asked, so that neither keeps the signal for a later question.
        match (self.monitor.has_received(received), group.and_then(|group| group.monitor.has_received(received))) {
            (Some(true), _) => None,
            (_, Some(true)) => Some(sys::process_group(self.job)),
            _ => Some(self.job),
        }
    }
}

/// A signal that is not forwarded yet, since its sender may be signalling each process in turn. systemd and Slurm do.
pub struct DelayedSignal {
    pub received: ReceivedSignal,
    since: Instant,
    sender_cpu: Option<Duration>,
}

impl DelayedSignal {
    fn new(received: ReceivedSignal) -> Self {
        Self { received, since: Instant::now(), sender_cpu: sender_cpu(received) }
    }

    /// Whether the sender has gone to sleep, has exited, or has run for [`SENDER_TIMEOUT`].
    fn is_due(&self) -> bool {
        let Some((before, now)) = self.sender_cpu.zip(sender_cpu(self.received)) else {
            return self.received.from_kernel || self.received.sender > 0 || self.since.elapsed() >= SENDER_TIMEOUT;
        };
        match procfs::process::Process::new(self.received.sender).and_then(|sender| sender.tasks()) {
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

fn sender_cpu(received: ReceivedSignal) -> Option<Duration> {
    (received.sender > 0).then(|| process_cpu(received.sender as u32))?
}
