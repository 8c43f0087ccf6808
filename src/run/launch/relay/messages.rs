//! The messages between the supervisor and the relay process.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flush {
    /// The job has ended, and the watcher must get all of its output too.
    pub is_last: bool,
    /// The flush gives up on a reader that reads nothing for this long.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The relay answers with [`StreamEvent::Flushed`] or [`StreamEvent::Ended`] for each stream.
    Flush(Flush),
    /// The supervisor is stopping because the job has stopped.
    Stopping,
    /// The supervisor runs again. The relay must send SIGCONT to this process or group.
    Continued(Option<i32>),
    /// Answers [`Message::JobLeadsGroup`] with the pid of the group monitor.
    GroupMonitorStarted(Option<i32>),
    JobEnded,
}

/// `has_skipped` means that the watcher's copy of the stream has a gap.
#[derive(Serialize, Deserialize)]
pub enum StreamEvent {
    Flushed {
        has_skipped: bool,
        /// Some output is still waiting for the reader.
        is_stalled: bool,
    },
    /// The job or its reader has closed the stream. The supervisor must close its copies at once.
    Closed,
    /// Follows `Closed`, once the watcher has the whole stream.
    Ended { has_skipped: bool },
    /// The job's pseudo-terminal has a new size.
    Resized,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Ready,
    JobLeadsGroup,
    Stream(usize, StreamEvent),
}
