//! Sends requests to a running agent. A function returns `None` if no agent runs. If the agent does not answer,
//! functions that return a `Result` fail, and the others return `None`.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::protocol::{self, RemovalItem, Request};
use crate::analysis::verdicts::ObjectHistory;
use crate::config::Config;
use crate::forecast::{LimitHistory, LimitStatus};
use crate::incidents::Incident;
use crate::model::{AgentStatus, Removal};
use crate::{paths, probe};

/// Short, because every command also works without the agent.
const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// After a timeout, further requests fail at once for this long, so that a command waits only once. `top` runs long
/// enough to try again.
const SKIP_AFTER_TIMEOUT: Duration = Duration::from_secs(10);
/// An agent that closes a request this often, and each time answers another, does not know that request.
const MAX_REFUSALS: u32 = 3;

static FOUND_OTHER_VERSION: AtomicBool = AtomicBool::new(false);
/// The runtime folder of each agent that timed out, and when.
static TIMED_OUT: Mutex<Vec<(PathBuf, Instant)>> = Mutex::new(Vec::new());

#[derive(Debug, thiserror::Error)]
#[error("the agent with its socket in {} does not answer", .0.display())]
pub struct NoAnswer(PathBuf);

/// Whether an agent is running but did not answer a recent request.
pub fn is_agent_silent() -> bool {
    !probe::lock(&TIMED_OUT).is_empty() || found_other_version()
}

/// Whether an agent did not know a request, or gave an answer that this version cannot read.
pub fn found_other_version() -> bool {
    FOUND_OTHER_VERSION.load(Relaxed)
}

fn other_version(folder: &Path) -> NoAnswer {
    FOUND_OTHER_VERSION.store(true, Relaxed);
    NoAnswer(folder.into())
}

pub fn agent_status() -> Option<AgentStatus> {
    ask(Request::AgentStatus)?.pop()
}

pub fn limit_statuses() -> Option<Vec<LimitStatus>> {
    ask(Request::LimitStatuses)
}

pub fn histories() -> Option<Vec<LimitHistory>> {
    ask(Request::Histories)
}

/// Oldest first.
pub fn incidents() -> Option<Vec<Incident>> {
    ask(Request::Incidents)
}

pub fn object_history() -> Result<Option<ObjectHistory>, NoAnswer> {
    let Some(pid_namespace) = probe::own_pid_namespace() else { return Ok(None) };
    let request = Request::ObjectHistory { pid_namespace, time_namespace: probe::own_time_namespace() };
    let records = folders().find_map(|folder| ask_at(&folder, request).transpose());
    Ok(records.transpose()?.map(ObjectHistory::from_agent))
}

/// The policies of the user's own agent and of the system's agent, if they run.
pub fn policies() -> Vec<Result<Config, NoAnswer>> {
    let policy_at = |folder: PathBuf| {
        let answer = ask_at::<String>(&folder, Request::Policy).transpose()?;
        let parse = |texts: Vec<String>| Config::parse(texts.first()?).ok();
        Some(answer.and_then(|texts| parse(texts).ok_or_else(|| other_version(&folder))))
    };
    folders().filter_map(policy_at).collect()
}

/// The removals that this user may see, from each agent that runs. An error is a sentence.
pub fn removals() -> Vec<Result<Vec<Removal>, String>> {
    let unpack = |item| match item {
        RemovalItem::Removal(removal) => Ok(*removal),
        RemovalItem::Error(error) => Err(format!("the agent cannot read its audit log: {error}")),
    };
    let answers = folders().filter_map(|folder| ask_at(&folder, Request::Removals).transpose());
    answers.map(|items| items.map_err(|error| error.to_string())?.into_iter().map(unpack).collect()).collect()
}

/// Asks the user's own agent, or else the system's agent.
fn ask<T: DeserializeOwned>(request: Request) -> Option<Vec<T>> {
    folders().find_map(|folder| ask_at(&folder, request).ok().flatten())
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let (own, system) = (paths::runtime_folder(), PathBuf::from(paths::SYSTEM_RUNTIME_FOLDER));
    (own != system).then_some(own).into_iter().chain([system])
}

/// `None` if no trusted agent listens in `folder`.
fn ask_at<T: DeserializeOwned>(folder: &Path, request: Request) -> Result<Option<Vec<T>>, NoAnswer> {
    let mut timed_out = probe::lock(&TIMED_OUT);
    timed_out.retain(|(_, at)| at.elapsed() < SKIP_AFTER_TIMEOUT);
    if timed_out.iter().any(|(silent, _)| silent == folder) {
        return Err(NoAnswer(folder.into()));
    }
    let (began, mut refusals) = (Instant::now(), 0);
    while began.elapsed() < TIMEOUT {
        match connect(folder).and_then(|stream| exchange(stream, request)).map_err(|error| error.kind()) {
            Ok(answer) => return Ok(Some(answer)),
            Err(
                ErrorKind::NotFound
                | ErrorKind::NotADirectory
                | ErrorKind::ConnectionRefused
                | ErrorKind::PermissionDenied,
            ) => {
                return Ok(None);
            }
            Err(ErrorKind::InvalidData) => return Err(other_version(folder)),
            // The agent closes the connection while it starts, when one user has too many connections, and when it
            // does not know the request. Only in the last case does it answer `Incidents`, which every version knows.
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                let other_answer =
                    connect(folder).and_then(|stream| exchange::<IgnoredAny>(stream, Request::Incidents));
                refusals += u32::from(other_answer.is_ok());
                if refusals == MAX_REFUSALS {
                    return Err(other_version(folder));
                }
                std::thread::sleep(RETRY_DELAY);
            }
            Err(_) => break,
        }
    }
    timed_out.push((folder.into(), Instant::now()));
    Err(NoAnswer(folder.into()))
}

fn connect(folder: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // Set the timeouts first, since `connect` also blocks while the agent's backlog is full.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    protocol::with_socket_path(folder, |path| Ok(socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?))?;
    // The answer can decide a removal, so check the peer's uid. Only root can set the owner of a folder in /run.
    let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?.uid();
    let is_system_agent = folder == Path::new(paths::SYSTEM_RUNTIME_FOLDER) && folder.metadata()?.uid() == peer;
    if is_system_agent || [0, rustix::process::geteuid().as_raw()].contains(&peer) {
        Ok(stream)
    } else {
        Err(ErrorKind::PermissionDenied.into())
    }
}

fn exchange<T: DeserializeOwned>(mut stream: UnixStream, request: Request) -> io::Result<Vec<T>> {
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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn an_agent_that_timed_out_is_asked_again_later() {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join(protocol::SOCKET_NAME)).unwrap();
        let ask = || ask_at::<u32>(folder.path(), Request::LimitStatuses);
        assert!(ask().is_err());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ = BufReader::new(&stream).read_line(&mut String::new());
                let _ = stream.write_all(b"7\n\n");
            }
        });
        probe::lock(&TIMED_OUT).iter_mut().for_each(|(_, at)| *at -= SKIP_AFTER_TIMEOUT);
        assert_eq!(ask().unwrap(), Some(vec![7]));
    }
}
