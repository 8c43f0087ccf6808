//! An incident, as it is stored, served and printed with `--json`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::forecast::{History, amount_text, resource_of};
use crate::model::{Cause, Device, Mount, ResourceUser, Uid, Usage, WallTime};
use crate::text;

/// Goes up only when a field changes its meaning. Readers ignore fields that they do not know.
pub const VERSION: u32 = 1;
/// Enough to show who used the resource, while a record stays small.
pub const MAX_HOLDERS: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub version: u32,
    #[serde(with = "crate::model::rfc3339")]
    pub time: WallTime,
    pub cause: Cause,
    /// The process that was refused or killed. For a full mount without a refusal, the one that filled it.
    #[serde(flatten)]
    pub resource_user: ResourceUser,
    pub source: Source,
    /// The id of the mount that was full.
    pub mount: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_owner: Option<MountOwner>,
    /// Unlike the id, the device is the same in every container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_device: Option<Device>,
    /// The resource's usage at the event, or at the last reading before the event.
    pub usage: Option<Usage>,
    pub oom: Option<Oom>,
    /// Largest first.
    pub holders: Vec<Holding>,
    pub history: Option<History>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountOwner {
    Host,
    Workload,
}

/// The evidence for an incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The kernel reported the refusal or the kill as it happened.
    Hook,
    /// A reading showed the limit reached.
    Reading,
    /// The kernel's count of OOM kills went up. The victim is the largest process that exited at that time.
    Counter,
    /// Growth ended near the limit, which proves nothing. Only records of release 0.1.0 have this source.
    Inferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Oom {
    /// More than one if the kernel killed a whole cgroup.
    pub kills: u64,
    /// The part of the used memory that was shared memory.
    pub shared_bytes: Option<u64>,
    pub reason: OomReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OomReason {
    /// Shared memory was most of what was used, or most of what grew.
    SharedMemory,
    /// Private memory was most of what was used.
    PrivateMemory,
    /// The memory was allocated between two readings.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    #[serde(flatten)]
    pub resource_user: ResourceUser,
    /// In the unit of the incident's `usage`.
    pub amount: u64,
}

impl Incident {
    /// The causes that an incident can have.
    pub const CAUSES: [Cause; 8] = [
        Cause::ShmFull,
        Cause::ShmInodes,
        Cause::FdLimit,
        Cause::SystemFdLimit,
        Cause::MapCount,
        Cause::AddressSpace,
        Cause::MemoryLimit,
        Cause::NodeMemory,
    ];

    pub fn new(time: WallTime, cause: Cause, resource_user: ResourceUser, source: Source) -> Self {
        Self {
            version: VERSION,
            time,
            cause,
            resource_user,
            source,
            mount: None,
            mount_owner: None,
            mount_device: None,
            usage: None,
            oom: None,
            holders: Vec::new(),
            history: None,
        }
    }

    pub fn set_mount(&mut self, mount: &Mount) {
        let owner = if mount.workload.is_some() { MountOwner::Workload } else { MountOwner::Host };
        (self.mount, self.mount_owner, self.mount_device) = (Some(mount.id.clone()), Some(owner), Some(mount.device));
    }

    fn is_in_host_mount(&self) -> bool {
        // Older records have only the id: a path for the host, and `NAME:/dev/shm` or `POD:VOLUME` for a workload.
        let by_id = || self.mount.as_ref().is_some_and(|id| id.starts_with('/') && !id.contains(":/dev/shm"));
        self.mount_owner.map_or_else(by_id, |owner| owner == MountOwner::Host)
    }

    /// The incident as the user `viewer` may see it. A full node or host mount affects every user, so
    /// other users see that incident too, but without the process and workload.
    pub fn seen_by(&self, viewer: Uid) -> Option<Self> {
        let own = self.resource_user.is_visible_to(viewer);
        let affects_everybody =
            self.is_in_host_mount() || matches!(self.cause, Cause::NodeMemory | Cause::SystemFdLimit);
        (own || affects_everybody).then(|| Self {
            resource_user: if own { self.resource_user.clone() } else { ResourceUser::default() },
            holders: self.holders.iter().filter(|holder| holder.resource_user.is_visible_to(viewer)).cloned().collect(),
            ..self.clone()
        })
    }

    /// An amount of the resource that ran out: `147 MiB` or `1,024`.
    pub fn amount_text(&self, amount: u64) -> String {
        resource_of(self.cause).map_or_else(|| text::bytes(amount), |resource| amount_text(resource, amount))
    }

    /// The event, without the process: `/dev/shm ran out of space (64 MiB of 64 MiB)`. Names are not escaped.
    pub fn what_happened(&self) -> String {
        let mount = self.mount.as_deref().unwrap_or("a tmpfs");
        let probably = if self.source == Source::Inferred { "probably " } else { "" };
        let mut sentence = match self.cause {
            Cause::ShmFull => format!("{mount} {probably}ran out of space"),
            Cause::ShmInodes => format!("{mount} {probably}ran out of inodes"),
            Cause::FdLimit => format!("{probably}ran out of descriptors"),
            Cause::SystemFdLimit => format!("the node {probably}ran out of descriptors"),
            Cause::MapCount => format!("{probably}ran out of mappings"),
            Cause::AddressSpace => "ran out of address space".into(),
            Cause::MemoryLimit => "OOM kill at the memory limit".into(),
            Cause::NodeMemory => "OOM kill with the node out of memory".into(),
            other => other.as_str().into(),
        };
        if let Some(Usage { used, limit }) = self.usage {
            let when = if matches!(self.source, Source::Inferred | Source::Counter) { "last seen at " } else { "" };
            sentence += &format!(" ({when}{} of {})", self.amount_text(used), self.amount_text(limit));
        }
        if let Some(Oom { kills, shared_bytes, reason }) = self.oom {
            match (reason, shared_bytes.map(text::bytes)) {
                (OomReason::SharedMemory, Some(shared)) => {
                    sentence += &format!("; the reason is shared memory ({shared})")
                }
                (OomReason::PrivateMemory, Some(shared)) => {
                    sentence += &format!("; the reason is private memory (shared memory was {shared})");
                }
                _ => {}
            }
            if kills > 1 {
                sentence += &format!("; {} killed", text::counted(kills, "process"));
            }
        }
        sentence
    }

    /// The process and the event, in one line. Names are not escaped.
    pub fn summary(&self) -> String {
        match self.resource_user == ResourceUser::default() {
            true => self.what_happened(),
            false => format!("{}: {}", self.resource_user, self.what_happened()),
        }
    }
}
