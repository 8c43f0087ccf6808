//! What commands and the agent say to each other over the local socket.
//!
//! A request is one line of JSON. The answer is a line of JSON for each item, and then an empty
//! line, by which a whole answer is told from one that was cut off.

use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::probe::sys;

pub const SOCKET_NAME: &str = "agent.sock";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    AgentStatus,
    LimitStatuses,
    Histories,
    Incidents,
    /// Records name processes by pid and start time, so they mean something only in the agent's own namespaces.
    ObjectHistory {
        pid_namespace: u32,
        time_namespace: Option<u32>,
    },
    /// The part of its config that decides what is removed, as TOML.
    Policy,
}

/// Binds or connects to the socket in `folder`, whose path may be too long for a socket's address.
pub fn at_socket<T>(folder: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    open(&Path::new(&sys::path_of(&folder)).join(SOCKET_NAME))
}
