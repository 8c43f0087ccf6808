//! What the supervisor does after the job has exited: flush the output, wait for the report, end the helpers.

use std::time::{Duration, Instant};

use nix::libc::SIGKILL;
use nix::unistd::Pid;

use super::{FLUSH_TIMEOUT, Supervisor};
use crate::run::launch::helper_process::HELPER_TIMEOUT;
use crate::run::launch::job_group::JobGroup;
use crate::run::launch::relay::Flush;
use crate::run::launch::{Event, Exit, Finished, sys};

/// Replaces [`FLUSH_TIMEOUT`] in a container's first process, whose exit kills the relay.
const INIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// A stuck watcher delays the exit of `run` by at most this long.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
/// Replaces [`REPORT_TIMEOUT`] once the launcher has sent a signal, since the launcher then wants a prompt exit.
const SIGNALLED_REPORT_TIMEOUT: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Waits for the job's last output to be delivered, and then for the watcher.
    pub fn finish(mut self, exit: Exit) -> Finished {
        let ended_at = Instant::now();
        self.send_to_watcher(Event::JobExited);
        let timeout = if Pid::this().as_raw() == 1 { INIT_FLUSH_TIMEOUT } else { FLUSH_TIMEOUT };
        self.relay.flush(Flush { is_last: true, timeout });
        // Wait for a slow reader, as the job would without `run`. After a signal, wait only briefly.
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
                self.send_to_watcher(Event::OutputSkipped);
            }
            if self.relay.is_stderr_stalled() {
                self.send_to_watcher(Event::StderrStalled);
            }
            self.send_to_watcher(Event::Ended(exit));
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
            sys::send_signal(watcher.pid, SIGKILL);
        }
        let deadline = Instant::now() + HELPER_TIMEOUT;
        self.wait_while(|this| !this.delayed.is_empty(), |_| deadline);
        self.group.into_iter().for_each(JobGroup::finish);
        self.relay.finish();
        Finished { exit, reported: self.reported, memory: self.memory }
    }
}
