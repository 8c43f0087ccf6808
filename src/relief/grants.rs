//! Remembers which mounts were enlarged. The agent and `grow` share the file, so neither grants the same memory twice.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::{Deserialize, Serialize};

use super::decision::memory_for;
use crate::model::{Device, Mount, Resource, Snapshot, WallTime};
use crate::rotating_log::open_for_append;

pub const FILE_NAME: &str = "grants.jsonl";
const FORMAT_VERSION: u32 = 1;
/// The kernel reuses device numbers, and a grant replaces the earlier one for its device. So the file stays far smaller.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A snapshot that was taken this soon after a grant may still have the old limit.
const SNAPSHOT_LAG: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Grant {
    version: u32,
    pub device: Device,
    pub born: Option<WallTime>,
    pub resource: Resource,
    pub limit: u64,
    pub time: WallTime,
}

impl Grant {
    pub fn new(mount: &Mount, resource: Resource, limit: u64, time: WallTime) -> Self {
        Self { version: FORMAT_VERSION, device: mount.device, born: mount.born, resource, limit, time }
    }

    pub fn is_for(&self, device: Device, resource: Resource) -> bool {
        (self.device, self.resource) == (device, resource)
    }

    /// The memory that the mount may still take. `None` if the mount is gone, or someone else has resized it.
    pub fn unused_bytes(&self, snapshot: &Snapshot) -> Option<u64> {
        let usage = snapshot.mount(self.device).filter(|mount| mount.born == self.born)?.usage(self.resource)?;
        let is_in_force = usage.limit == self.limit || snapshot.time.wall.since(self.time) < SNAPSHOT_LAG;
        is_in_force.then(|| memory_for(self.resource, self.limit.saturating_sub(usage.used)))
    }
}

pub fn read(folder: &Path) -> io::Result<Vec<Grant>> {
    let mut bytes = Vec::new();
    // The agent's user owns the folder, and must not be able to make root read another file or wait on a FIFO.
    match File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(folder.join(FILE_NAME)) {
        Ok(file) => drop(file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
}

/// Replaces the file in one step. The caller holds the audit log's lock.
pub fn write(folder: &Path, grants: &[Grant]) -> io::Result<()> {
    let new = folder.join(FILE_NAME).with_extension("new");
    let mut file = open_for_append(&new)?;
    file.set_len(0)?;
    file.write_all(
        grants.iter().map(|grant| format!("{}\n", serde_json::json!(grant))).collect::<String>().as_bytes(),
    )?;
    std::fs::rename(new, folder.join(FILE_NAME))
}
