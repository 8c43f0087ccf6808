//! The protocol between commands and the agent on the local socket.
//!
//! A request is one line of JSON. The answer is one line of JSON for each item, followed by an empty line. The
//! empty line shows that the answer is complete.

use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::model::Removal;
use crate::probe::sys;

pub const SOCKET_NAME: &str = "agent.sock";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    AgentStatus,
    LimitStatuses,
    Histories,
    Incidents,
    /// The records identify processes by pid and start time, so they are valid only in the agent's own namespaces.
    ObjectHistory {
        pid_namespace: u32,
        time_namespace: Option<u32>,
    },
    /// The part of the agent's config that decides what is removed or enlarged, as TOML.
    Policy,
    /// The removals in the agent's audit log, oldest first.
    Removals,
}

/// An item of the answer to [`Request::Removals`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalItem {
    Removal(Box<Removal>),
    /// Why the rest of the log could not be read.
    Error(String),
}

/// Calls `open` with a short path to the socket in `folder`. The real path may be too long for a socket address.
pub fn with_socket_path<T>(folder: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    open(&Path::new(&sys::path_of(&folder)).join(SOCKET_NAME))
}
