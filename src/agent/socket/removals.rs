//! Sends a client the removals of its own objects from the audit log, which only the agent's user may read.

use std::io;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;

use crate::agent::protocol::RemovalItem;
use crate::export::visibility::ROOT;
use crate::gc::AuditReader;
use crate::model::Uid;
use crate::paths;

/// Clients take turns to read one chunk each. So together they use one thread, even if the disk hangs.
static DISK: Semaphore = Semaphore::const_new(1);

pub async fn send(viewer: Uid, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let owner = Some(viewer).filter(|&viewer| viewer != ROOT);
    let mut reader = match on_disk(move || AuditReader::open(&paths::state_folder(), owner)).await? {
        Ok(reader) => reader,
        Err(error) => return write(out, RemovalItem::Error(error.to_string())).await,
    };
    loop {
        let chunk;
        (chunk, reader) = on_disk(move || (reader.next(), reader)).await?;
        match chunk {
            None => return Ok(()),
            Some(Err(error)) => return write(out, RemovalItem::Error(error.to_string())).await,
            Some(Ok(removals)) => {
                for removal in removals {
                    write(out, RemovalItem::Removal(removal.into())).await?;
                }
            }
        }
    }
}

/// Runs `read` on another thread, so that other requests do not wait for the disk.
async fn on_disk<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let turn = DISK.acquire().await.map_err(io::Error::other)?;
    let read = move || {
        let _turn = turn;
        read()
    };
    Ok(tokio::task::spawn_blocking(read).await?)
}

async fn write(out: &mut (impl AsyncWrite + Unpin), item: RemovalItem) -> io::Result<()> {
    out.write_all(format!("{}\n", serde_json::to_string(&item)?).as_bytes()).await
}
