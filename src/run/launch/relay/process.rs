//! The main loop of the relay process.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{Pid, getpgid};

use super::messages::{Message, Request};
use super::stream::RelayedStream;
use crate::run::launch::descriptors;
use crate::run::launch::helper_process::HELPER_TIMEOUT;
use crate::run::launch::link::Link;
use crate::run::launch::output::StreamEnds;
use crate::run::launch::poll::{poll_timeout, wait_for};
use crate::run::launch::sigstop::SigstopForwarder;

/// The kernel has no event for the supervisor's stop or the job's new process group, so the relay polls. Jobs mostly
/// create their group as they start, so the interval grows: 1% of the relay's age, up to this maximum.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns when the supervisor has exited and every stream has ended.
pub fn serve(
    link: &Link<Message, Request>,
    streams: Vec<Option<StreamEnds>>,
    mut sigstop: Option<SigstopForwarder>,
    supervisor_and_job: [Pid; 2],
) {
    // The relay may outlive `run`, so it must not keep the launcher's files or working directory open.
    descriptors::close_stderr();
    let _ = std::env::set_current_dir("/");
    let _ = nix::unistd::setsid();
    let streams = streams.into_iter().enumerate();
    let mut streams: Vec<_> =
        streams.filter_map(|(index, stream)| Some((index, RelayedStream::new(stream?, supervisor_and_job)))).collect();
    let notify = |index| move |event| link.send(Message::Stream(index, event));
    let ([_, job], started) = (supervisor_and_job, Instant::now());
    let (mut has_supervisor, mut has_reported_group, mut next_poll) = (true, false, started);
    link.send(Message::Ready);
    while has_supervisor || !streams.is_empty() {
        let mut polled = Vec::from_iter(has_supervisor.then(|| PollFd::new(link.as_fd(), PollFlags::POLLIN)));
        let timeouts = streams.iter().filter_map(|(_, stream)| stream.prepare_wait(&mut polled));
        let timeout = timeouts.fold(next_poll - Instant::now(), Duration::min);
        let _ = poll(&mut polled, poll_timeout(Some(timeout)));
        let is_poll_due = next_poll <= Instant::now();
        match (link.receive(Duration::ZERO), &mut sigstop) {
            (Err(_), _) => (has_supervisor, sigstop) = (false, None),
            (Ok(Some(Request::Flush(flush))), _) => {
                streams.iter_mut().for_each(|(_, stream)| stream.start_flush(flush))
            }
            (Ok(Some(Request::JobEnded)), _) => sigstop = None,
            (Ok(Some(Request::Stopping)), Some(sigstop)) => sigstop.supervisor_is_stopping(),
            (Ok(Some(Request::Continued(target))), Some(sigstop)) => sigstop.forward_sigcont(target.map(Pid::from_raw)),
            (Ok(Some(Request::GroupMonitorStarted(monitor))), Some(sigstop)) => {
                sigstop.group_monitor = monitor.map(Pid::from_raw)
            }
            (Ok(None), Some(sigstop)) if is_poll_due => sigstop.poll(),
            _ => {}
        }
        if is_poll_due {
            next_poll = Instant::now() + (started.elapsed() / 100).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL);
        }
        streams.iter_mut().for_each(|(index, stream)| stream.read_available(notify(*index)));
        // Checked before the output is delivered, since the reader may signal the group as soon as it sees that output.
        if sigstop.is_some() && !has_reported_group && getpgid(Some(job)) == Ok(job) {
            has_reported_group = true;
            link.send(Message::JobLeadsGroup);
            wait_for(&[link.as_fd()], Some(HELPER_TIMEOUT));
        }
        streams.retain_mut(|(index, stream)| stream.deliver(notify(*index)));
    }
}
