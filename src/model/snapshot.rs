//! Everything that the probe read of a node at one time.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::{
    BlindSpot, BlindSpots, Connections, Device, FileFacts, HashMap, Holder, LimitHit, Moment, Mount, Name, Node, Pid,
    Process, ProcessId, Segment, SegmentId, Uid, Workload, WorkloadId,
};

/// The node at one time: limits that were just read, and the latest inventory.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub time: Moment,
    pub node: Node,
    /// In order of id.
    pub mounts: Vec<Mount>,
    /// In order of pid.
    pub processes: Vec<Arc<Process>>,
    /// The uptime of the oldest count of mappings that may have changed since. `None` if all are current.
    pub mappings_counted_at: Option<Duration>,
    /// The uptime of the oldest reading of a process's limits and cgroup. `None` if all are current.
    pub details_read_at: Option<Duration>,
    /// The processes that were seen alive and have ended since the uptime `watched_since`.
    pub exited: Vec<Exit>,
    pub watched_since: Duration,
    /// In order of id.
    pub workloads: Vec<Workload>,
    pub inventory: Arc<Inventory>,
    /// What the kernel reported since the previous snapshot.
    pub limit_hits: Vec<LimitHit>,
    pub users: Arc<HashMap<Uid, Arc<str>>>,
    pub view: View,
    pub blind_spots: BlindSpots,
    pub probe: ProbeInUse,
}

impl Snapshot {
    pub fn with_inventory(mut self, inventory: Arc<Inventory>) -> Self {
        let is_read = |id| inventory.holder_index(id).is_some() || inventory.denied.binary_search(&id).is_ok();
        let pending = self.processes.iter().filter(|process| !is_read(process.id)).count();
        self.blind_spots.add(BlindSpot::PendingProcesses, pending as u64);
        self.blind_spots.merge(&inventory.blind_spots);
        Self { inventory, ..self }
    }

    pub fn mount(&self, device: Device) -> Option<&Mount> {
        self.mounts.iter().find(|mount| mount.device == device)
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process> {
        self.process_with_pid(id.pid).filter(|process| process.id == id)
    }

    pub fn process_with_pid(&self, pid: Pid) -> Option<&Process> {
        let index = self.processes.binary_search_by_key(&pid, |process| process.id.pid).ok()?;
        Some(&self.processes[index])
    }

    pub fn workload(&self, id: &WorkloadId) -> Option<&Workload> {
        let index = self.workloads.binary_search_by(|workload| workload.id.as_ref().cmp(id)).ok()?;
        Some(&self.workloads[index])
    }

    /// The user's name, or the uid if the user has no name.
    pub fn user(&self, uid: Uid) -> Arc<str> {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string().into())
    }
}

#[derive(Clone, Debug)]
pub struct Exit {
    pub process: Arc<Process>,
    /// The uptime at which the process was first found gone.
    pub noticed: Duration,
}

/// Which segments exist and who holds them.
#[derive(Debug, Default)]
pub struct Inventory {
    /// When the listing of the mounts began. Processes in the same snapshot were read after it.
    pub listed: Moment,
    /// In order of id.
    pub segments: Vec<Segment>,
    /// In order of pid.
    pub holders: Vec<Holder>,
    /// The processes that could not be read for lack of permission, in order of pid.
    pub denied: Vec<ProcessId>,
    /// The uptime of the oldest data: a holder's segments, or the size of a segment without a name.
    pub holders_read_at: Duration,
    /// Includes processes that have just ended.
    pub connections: HashMap<ProcessId, Connections>,
    pub listings: HashMap<Device, Arc<Listing>>,
    pub blind_spots: BlindSpots,
}

impl Inventory {
    pub fn holders_of<'a>(&'a self, segment: &'a Segment) -> impl Iterator<Item = &'a Holder> + Clone {
        segment.holders.iter().map(|&index| &self.holders[index as usize])
    }

    pub fn segment(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.binary_search_by_key(&id, |segment| segment.id).ok().map(|index| &self.segments[index])
    }

    pub fn holder_index(&self, id: ProcessId) -> Option<usize> {
        self.holders.binary_search_by_key(&id, |holder| holder.id).ok()
    }

    pub fn holder(&self, id: ProcessId) -> Option<&Holder> {
        self.holder_index(id).map(|index| &self.holders[index])
    }

    /// The uptime at which the oldest listing began.
    pub fn oldest_listing(&self) -> Duration {
        self.listings.values().map(|listing| listing.read_at).fold(self.listed.uptime, Ord::min)
    }
}

/// Just before removing an object, the collector adds this prefix to the object's name.
pub const SET_ASIDE_PREFIX: &[u8] = b".shmwarden-removing.";

/// What the listing of a mount found besides its segments.
#[derive(Debug, Default)]
pub struct Listing {
    /// The uptime at which the listing began.
    pub read_at: Duration,
    /// The CPU time that the listing used.
    pub cost: Duration,
    /// How many entries at the mount's root have a producer's name.
    pub producer_entries: usize,
    /// The bytes of the named files that exceeded the quota, and so are not among the segments.
    pub unlisted_bytes: u64,
    /// The folders at the mount's root that have a producer's name, hold only regular files, and were listed in full.
    pub plain_folders: HashMap<Name, Folder>,
    /// Some entry at the root has a name that starts with [`SET_ASIDE_PREFIX`].
    pub has_set_aside: bool,
    /// Nothing with a producer's name was left out.
    pub complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Folder {
    pub inode: u64,
    pub facts: FileFacts,
}

/// Which of the node's processes are visible to shmwarden.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// shmwarden runs in the initial PID namespace, which contains all others.
    pub whole_node: bool,
    /// shmwarden's own /dev/shm, if it was mounted inside this PID namespace, so that no process outside uses it.
    pub private_shm: Option<Device>,
    /// /proc is mounted with `hidepid`, and shmwarden is not exempt.
    pub processes_hidden: bool,
    /// Processes that exist but could not be read, each with its user.
    pub unread_processes: Vec<(Pid, Uid)>,
    pub uid: Uid,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProbeKind {
    #[default]
    Procfs,
    Bpf,
}

impl ProbeKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Which probe reads the processes, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ProbeInUse {
    pub kind: ProbeKind,
    /// A sentence, which may quote the kernel's verifier.
    pub reason: Arc<str>,
    /// The reason as one of a few fixed codes, such as `no_btf`, for a metric's label.
    pub reason_code: &'static str,
    /// Each hook that reports limit hits, and whether it is attached.
    pub hooks: Vec<(&'static str, bool)>,
}
