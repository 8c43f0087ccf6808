//! Asks a running agent. Each function gives `None` if there is none, or it does not answer.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use serde::de::DeserializeOwned;

use super::protocol::{self, Condition, Request};
use crate::analysis::verdicts::Sightings;
use crate::forecast::{LimitHistory, Outlook};
use crate::incidents::Incident;
use crate::{paths, probe};

/// Every command works without the agent, so none waits long for one that has been stopped.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// An agent kept this command waiting, and is not asked again.
static GIVEN_UP: AtomicBool = AtomicBool::new(false);

pub fn condition() -> Option<Condition> {
    ask(Request::Condition)?.pop()
}

pub fn outlooks() -> Option<Vec<Outlook>> {
    ask(Request::Outlooks)
}

pub fn histories() -> Option<Vec<LimitHistory>> {
    ask(Request::Histories)
}

/// Oldest first.
pub fn incidents() -> Option<Vec<Incident>> {
    ask(Request::Incidents)
}

pub fn sightings() -> Option<Sightings> {
    ask(Request::Sightings { pid_namespace: probe::own_pid_namespace()? }).map(Sightings::told)
}

/// The user's own agent, or else the system's.
fn ask<T: DeserializeOwned>(request: Request) -> Option<Vec<T>> {
    let folders = [paths::runtime_folder(), PathBuf::from(paths::SYSTEM_RUNTIME_FOLDER)];
    folders.iter().take_while(|_| !GIVEN_UP.load(Ordering::Relaxed)).find_map(|folder| ask_at(folder, request))
}

fn ask_at<T: DeserializeOwned>(folder: &Path, request: Request) -> Option<Vec<T>> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        match connect(folder).and_then(|stream| converse(stream, request)).map_err(|error| error.kind()) {
            // The agent hangs up while it starts, and on a user who has many commands asking at once.
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                std::thread::sleep(RETRY_AFTER);
            }
            Err(ErrorKind::WouldBlock) => break,
            answer => return answer.ok(),
        }
    }
    GIVEN_UP.store(true, Ordering::Relaxed);
    None
}

fn connect(folder: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // Set first, since connecting waits too while the agent's backlog is full.
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    protocol::at_socket(folder, |path| {
        Ok(socket::connect(std::os::fd::AsRawFd::as_raw_fd(&stream), &UnixAddr::new(path)?)?)
    })?;
    // What the agent says can decide a removal. Only root can give away a folder in /run.
    let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?.uid();
    let is_the_systems = folder == Path::new(paths::SYSTEM_RUNTIME_FOLDER) && folder.metadata()?.uid() == peer;
    if is_the_systems || [0, rustix::process::geteuid().as_raw()].contains(&peer) {
        Ok(stream)
    } else {
        Err(ErrorKind::PermissionDenied.into())
    }
}

fn converse<T: DeserializeOwned>(mut stream: UnixStream, request: Request) -> io::Result<Vec<T>> {
    stream.write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes())?;
    let mut items = Vec::new();
    for line in BufReader::with_capacity(1 << 16, stream).lines() {
        match line?.as_str() {
            "" => return Ok(items),
            item => items.push(serde_json::from_str(item)?),
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}
