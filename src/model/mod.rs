//! Plain data about a node. Nothing here touches the kernel or the clock.

mod agent;
mod blind_spot;
mod cause;
mod connections;
mod contents;
mod host;
mod limit;
mod memory;
mod mount;
mod process;
mod quota;
mod relief;
mod removal;
mod resource_user;
pub mod rfc3339;
mod segment;
mod snapshot;
mod time;
mod token_bucket;
mod workload;

pub use agent::{AgentStatus, DryRunStatus, GcStage, ScanCost};
pub use blind_spot::{BlindSpot, BlindSpots};
pub use cause::{Cause, LimitHit};
pub use connections::{Connections, Descriptors, Termination};
pub use contents::{Contents, ContentsByOwner};
pub use host::{FileLookup, HostFacts, MissingFeature, Place, ProcessLimits, SharedUsage, ShmFile};
pub use limit::{Limit, Resource, Scope, Usage};
pub use memory::{CgroupMemory, Node};
pub use mount::{Device, Mount, MountOrigin, MountPath, MountSplit};
pub use process::{Holder, Pid, Process, ProcessId, RESCUE_SERVER, ShmMount, Uid};
pub use quota::Quota;
pub use relief::{Relief, ReliefOutcome};
pub use removal::Removal;
pub use resource_user::ResourceUser;
pub use segment::{FileFacts, HolderSet, Kind, Name, Segment, SegmentId, SysvFacts};
pub use snapshot::{Exit, Folder, Inventory, Listing, ProbeInUse, ProbeKind, SET_ASIDE_PREFIX, Snapshot, View};
pub use time::{Moment, Uptime, WallTime};
pub use token_bucket::TokenBucket;
pub use workload::{Workload, WorkloadId, WorkloadKind};

// Seeded per process, since users choose many of the keys.
pub use foldhash::{HashMap, HashSet};
