//! The Unix socket that commands connect to. It has its own thread, so requests cannot delay a scrape.

mod answers;
mod removals;

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::protocol::{self, Request, SOCKET_NAME};
use super::shared::Shared;
use crate::export::visibility::ROOT;
use crate::model::Uid;
use crate::paths;

/// Every local user can connect, so these limit the memory, time and descriptors that clients can use. A real
/// request is one short line, and a command opens one connection at a time.
const MAX_REQUEST_BYTES: u64 = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;
const MAX_CONNECTIONS_PER_USER: usize = 8;

/// The listening socket, and a lock that keeps a second agent out of the folder. Dropping it removes the socket.
pub struct Socket {
    path: PathBuf,
    _lock: File,
}

impl Socket {
    /// Fails only if another agent uses the folder. After any other error, the agent serves metrics without a socket.
    pub fn start(folder: &Path, shared: &Arc<Shared>) -> Result<Option<Self>, String> {
        match Self::open(folder, shared.clone()) {
            Ok(socket) => Ok(Some(socket)),
            Err(TryLockError::WouldBlock) => Err(format!(
                "another agent is already running, with its socket in {}; to run a second one, give it a \
                 RUNTIME_DIRECTORY and a STATE_DIRECTORY of its own",
                folder.display()
            )),
            Err(TryLockError::Error(error)) => {
                shared.health().errors.socket += 1;
                tracing::warn!(
                    "commands cannot reach the agent: cannot make a socket in {}: {error}",
                    folder.display()
                );
                Ok(None)
            }
        }
    }

    fn open(folder: &Path, shared: Arc<Shared>) -> Result<Self, TryLockError> {
        let open_lock = || File::options().append(true).create(true).mode(0o600).open(folder.join("agent.lock"));
        let lock = paths::create(folder, 0o755).and_then(|()| open_lock()).map_err(TryLockError::Error)?;
        lock.try_lock()?;
        let socket = Self { path: folder.join(SOCKET_NAME), _lock: lock };
        let _ = fs::remove_file(&socket.path);
        socket.listen(folder, shared).map_err(TryLockError::Error)?;
        Ok(socket)
    }

    fn listen(&self, folder: &Path, shared: Arc<Shared>) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _inside = runtime.enter();
            protocol::with_socket_path(folder, |path| UnixListener::bind(path))
        };
        // Every user may connect. The peer's uid decides what the answer contains.
        match listener
            .and_then(|listener| fs::set_permissions(&self.path, Permissions::from_mode(0o666)).map(|()| listener))
        {
            Ok(listener) => std::thread::Builder::new()
                .name("socket".into())
                .spawn(move || runtime.block_on(accept(listener, shared)))
                .map(drop),
            Err(error) => {
                runtime.shutdown_background();
                Err(error)
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn accept(listener: UnixListener, shared: Arc<Shared>) {
    let mut connections: Vec<(Uid, JoinHandle<_>)> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the agent is out of descriptors. Retrying at once would spin.
            shared.health().errors.socket += 1;
            tokio::time::sleep(Duration::from_millis(500)).await;
            continue;
        };
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
        connections.retain(|(_, task)| !task.is_finished());
        let count = |user: Uid| connections.iter().filter(|(uid, _)| *uid == user).count();
        // Close the connection at once. Answering a flood would keep other users waiting in the backlog.
        if count(uid) >= MAX_CONNECTIONS_PER_USER {
            continue;
        }
        if connections.len() >= MAX_CONNECTIONS {
            let oldest_of_busiest_user = (0..connections.len()).rev().max_by_key(|&index| count(connections[index].0));
            let (_, task) = connections.remove(oldest_of_busiest_user.unwrap_or(0));
            task.abort();
            // The task's descriptor is closed only once the task has ended.
            let _ = task.await;
        }
        connections.push((uid, tokio::spawn(serve_connection(stream, uid, shared.clone()))));
    }
}

async fn serve_connection(mut stream: UnixStream, peer: Uid, shared: Arc<Shared>) -> io::Result<()> {
    // The agent's own user sees what root sees, since that user can read the agent's memory and state folder anyway.
    let viewer = if peer == rustix::process::geteuid().as_raw() { ROOT } else { peer };
    let mut line = Vec::new();
    timeout(REQUEST_TIMEOUT, BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line))
        .await??;
    let request: Request = serde_json::from_slice(&line)?;
    let Some(report) = shared.report() else { return Ok(()) };
    tracing::debug!("uid {peer} asks for {request:?}");
    let write = async {
        let mut out = BufWriter::with_capacity(1 << 16, stream);
        if matches!(request, Request::Removals) {
            removals::send(viewer, &mut out).await?;
        }
        for item in answers::items(request, viewer, &report, &shared) {
            tokio::task::coop::consume_budget().await;
            out.write_all(&item).await?;
            out.write_all(b"\n").await?;
        }
        out.write_all(b"\n").await?;
        out.flush().await
    };
    timeout(ANSWER_TIMEOUT, write).await?
}
