//! The limits that `run` watches and warns of.

use crate::model::{Cause, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobLimit {
    ShmBytes,
    ShmInodes,
    ShmQuota,
    OpenFds,
    Mappings,
    CgroupMemory,
    NodeMemory,
    SystemFds,
}

impl JobLimit {
    /// The cause of a failure at this limit.
    pub(super) fn cause(self) -> Cause {
        match self {
            Self::ShmBytes => Cause::ShmFull,
            Self::ShmInodes => Cause::ShmInodes,
            Self::ShmQuota => Cause::ShmQuota,
            Self::OpenFds => Cause::FdLimit,
            Self::Mappings => Cause::MapCount,
            Self::CgroupMemory => Cause::MemoryLimit,
            Self::NodeMemory => Cause::NodeMemory,
            Self::SystemFds => Cause::SystemFdLimit,
        }
    }

    /// What the limit applies to.
    pub fn resource(self) -> Resource {
        match self {
            Self::ShmBytes | Self::ShmQuota => Resource::ShmBytes,
            Self::ShmInodes => Resource::ShmInodes,
            Self::OpenFds => Resource::OpenFds,
            Self::Mappings => Resource::Mappings,
            Self::CgroupMemory => Resource::CgroupMemory,
            Self::NodeMemory => Resource::NodeMemory,
            Self::SystemFds => Resource::SystemFds,
        }
    }

    pub(super) fn warning(self) -> &'static str {
        match self {
            Self::ShmBytes => "/dev/shm is running out of space.",
            Self::ShmInodes => "/dev/shm is running out of inodes.",
            Self::OpenFds => "A process is nearing its limit on open files.",
            Self::Mappings => "A process is nearing the limit on memory mappings.",
            Self::CgroupMemory => "The job is nearing its memory limit.",
            Self::NodeMemory => "The node is running out of memory.",
            Self::SystemFds => "The node is nearing its limit on open files.",
            Self::ShmQuota => "The user is nearing their quota on /dev/shm.",
        }
    }
}
