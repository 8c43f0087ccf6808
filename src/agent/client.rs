//! Asks a running agent. A function gives `None` if there is none and, unless it can fail, if
//! that does not answer.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use serde::de::DeserializeOwned;

use super::protocol::{self, Request};
use crate::analysis::verdicts::ObjectHistory;
use crate::config::Config;
use crate::forecast::{LimitHistory, LimitStatus};
use crate::incidents::Incident;
use crate::model::AgentStatus;
use crate::{paths, probe};

/// Every command works without the agent, so none waits long for one that has been stopped.
const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// A command asks several questions, and should not wait for each. `top` lives long enough to try again.
const SILENCE_REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// The agents that kept this command waiting, and when.
static TIMED_OUT: Mutex<Vec<(PathBuf, Instant)>> = Mutex::new(Vec::new());

#[derive(Debug, thiserror::Error)]
#[error("the agent with its socket in {} does not answer", .0.display())]
pub struct NoAnswer(PathBuf);

/// Whether an agent runs that has just failed to answer.
pub fn is_silent() -> bool {
    !probe::lock(&TIMED_OUT).is_empty()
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

/// Of the user's own agent and of the system's, as far as they run.
pub fn policies() -> Vec<Result<Config, NoAnswer>> {
    let policy_at = |folder: PathBuf| {
        let answer = ask_at::<String>(&folder, Request::Policy).transpose()?;
        Some(answer.and_then(|texts| texts.first().and_then(|text| Config::parse(text).ok()).ok_or(NoAnswer(folder))))
    };
    folders().filter_map(policy_at).collect()
}

/// The user's own agent, or else the system's.
fn ask<T: DeserializeOwned>(request: Request) -> Option<Vec<T>> {
    folders().find_map(|folder| ask_at(&folder, request).ok().flatten())
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let (own, system) = (paths::runtime_folder(), PathBuf::from(paths::SYSTEM_RUNTIME_FOLDER));
    (own != system).then_some(own).into_iter().chain([system])
}

/// `None` if no agent that this user can trust listens there.
fn ask_at<T: DeserializeOwned>(folder: &Path, request: Request) -> Result<Option<Vec<T>>, NoAnswer> {
    let mut timed_out = probe::lock(&TIMED_OUT);
    timed_out.retain(|(_, at)| at.elapsed() < SILENCE_REMEMBERED_FOR);
    if timed_out.iter().any(|(silent, _)| silent == folder) {
        return Err(NoAnswer(folder.into()));
    }
    let began = Instant::now();
    while began.elapsed() < TIMEOUT {
        match connect(folder).and_then(|stream| converse(stream, request)).map_err(|error| error.kind()) {
            Ok(answer) => return Ok(Some(answer)),
            Err(
                ErrorKind::NotFound
                | ErrorKind::NotADirectory
                | ErrorKind::ConnectionRefused
                | ErrorKind::PermissionDenied,
            ) => {
                return Ok(None);
            }
            // The agent hangs up while it starts, and on a user who has many commands asking at once.
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                std::thread::sleep(RETRY_AFTER);
            }
            Err(_) => break,
        }
    }
    timed_out.push((folder.into(), Instant::now()));
    Err(NoAnswer(folder.into()))
}

fn connect(folder: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // Set first, since connecting waits too while the agent's backlog is full.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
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
        probe::lock(&TIMED_OUT).iter_mut().for_each(|(_, at)| *at -= SILENCE_REMEMBERED_FOR);
        assert_eq!(ask().unwrap(), Some(vec![7]));
    }
}
