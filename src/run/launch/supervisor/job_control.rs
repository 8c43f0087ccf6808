//! Job control: the supervisor stops when the job stops, and gives the terminal to the job's process group.

use std::time::Instant;

use nix::libc::{SIGCONT, SIGSTOP, SIGTSTP};
use nix::unistd::Pid;

use super::{FLUSH_TIMEOUT, Supervisor};
use crate::run::launch::job_group::JobGroup;
use crate::run::launch::relay::Flush;
use crate::run::launch::sigstop::is_stopped;
use crate::run::launch::sys;

impl Supervisor {
    pub(super) fn handle_new_job_group(&mut self) {
        if self.group.is_none() && self.exit.is_none() {
            self.group = JobGroup::start(self.job, &self.monitor, self.parent_and_watcher()).ok();
        }
        self.relay.announce_group(self.group.as_ref().map(|group| group.monitor.pid));
    }

    /// Stops the supervisor if the job has stopped, since a shell takes the terminal back only when its own child
    /// stops. Returns whether the job had stopped.
    pub(super) fn stop_with_job(&mut self) -> bool {
        if self.job_stop.is_none() || self.is_continuing() {
            return false;
        }
        self.relay.flush(Flush { is_last: false, timeout: FLUSH_TIMEOUT });
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        self.wait_while(|this| !this.relay.is_flushed(), |_| deadline);
        if !self.is_continuing()
            && let Some(signal) = self.job_stop.take()
            && !self.give_terminal_to_job()
            && is_stopped(self.job)
        {
            // If this stop signal were forwarded later, it would undo the next `fg`.
            self.delayed.retain(|delayed| delayed.received.signal != signal);
            self.relay.announce_stop();
            if signal == SIGTSTP && self.group.as_ref().is_some_and(JobGroup::take_terminal_back) {
                // Ctrl-Z reached only the job's group, but the shell waits until the whole pipeline stops.
                sys::send_signal(Pid::from_raw(0), signal);
            }
            sys::raise(signal);
            // If no SIGCONT is pending, the supervisor never stopped: the kernel discards Ctrl-Z in an orphaned group.
            // Without `run`, the job would be in that group and would not stop either, so continue the job.
            let is_discarded = signal != SIGSTOP && !sys::is_pending(SIGCONT) && self.group.is_some();
            self.relay.announce_continue(is_discarded.then(|| sys::process_group(self.job)));
        }
        true
    }

    fn is_continuing(&self) -> bool {
        self.delayed.iter().any(|delayed| delayed.received.signal == SIGCONT)
    }

    /// Gives the terminal to a job that leads a group. Returns whether it did.
    pub(super) fn give_terminal_to_job(&self) -> bool {
        let was_given = !self.is_continuing() && self.group.as_ref().is_some_and(JobGroup::give_terminal_to_job);
        if was_given {
            // The kernel may have stopped a process that used the terminal from the background.
            sys::send_signal(sys::process_group(self.job), SIGCONT);
        }
        was_given
    }
}
