//! A hook's report, `struct hit` in `bpf/hooks.c`, and which limit it shows.

use std::time::Duration;

use super::records::{Fields, process_id, until_zero};
use crate::model::{Cause, Device, Pid, ProcessId, Uid, Usage};
use crate::text;

const FD_LIMIT: u32 = 0;
const SYSTEM_FDS: u32 = 1;
const MAPPING: u32 = 2;
const TMPFS_FULL: u32 = 3;
const TMPFS_INODES: u32 = 4;
const CGROUP_OOM: u32 = 5;
const NODE_OOM: u32 = 6;

#[derive(Clone, Debug, Default)]
pub struct Hit {
    pub uptime: Duration,
    pub process: ProcessId,
    pub command: String,
    pub uid: Uid,
    pub pid_namespace: u32,
    pub own_pid: Pid,
    /// From the hierarchy's true root, whatever cgroup namespace shmwarden is in.
    pub cgroup: String,
    pub device: Option<Device>,
    /// The full tmpfs is mounted on a folder called `shm`.
    pub mounted_as_shm: bool,
    kind: u32,
    amount: u64,
    wanted_bytes: u64,
    virtual_pages: u64,
    address_space_limit: u64,
}

impl Hit {
    pub(super) fn read(report: &[u8]) -> Option<Self> {
        let mut fields = Fields(report);
        let (time_ns, start_ns, amount, wanted_bytes) = (fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?);
        let (virtual_pages, address_space_limit) = (fields.u64()?, fields.u64()?);
        let (kind, pid, uid, device) = (fields.u32()?, fields.u32()?, fields.u32()?, fields.u32()?);
        let (command, pid_namespace, own_pid) = (fields.bytes(16)?, fields.u32()?, fields.u32()?);
        let (mounted_as_shm, cgroup_length) = (fields.u16()? != 0, fields.u16()?);
        let names = fields.bytes(cgroup_length as usize)?.rsplit(|&byte| byte == 0).skip(1);
        Some(Self {
            uptime: Duration::from_nanos(time_ns),
            process: process_id(pid, start_ns),
            command: text::from_bytes(until_zero(command)).into_owned(),
            uid,
            pid_namespace,
            own_pid,
            cgroup: format!("/{}", names.map(text::from_bytes).collect::<Vec<_>>().join("/")),
            device: (device != 0).then_some(Device(device)),
            mounted_as_shm,
            kind,
            amount,
            wanted_bytes,
            virtual_pages,
            address_space_limit,
        })
    }

    /// `None` for a mapping that was refused for a reason that is no limit of ours, as when a
    /// program tries how much address space there is. Also for a limit that only a sandbox sets.
    pub fn limit(&self, max_map_count: Option<u64>) -> Option<(Cause, Option<Usage>)> {
        let page = rustix::param::page_size() as u64;
        let full = |limit| Some(Usage { used: limit, limit });
        Some(match self.kind {
            FD_LIMIT if self.amount >= Usage::MIN_USABLE_FDS => (Cause::FdLimit, full(self.amount)),
            SYSTEM_FDS => (Cause::SystemFdLimit, None),
            MAPPING => {
                let space = Usage { used: self.virtual_pages * page, limit: self.address_space_limit };
                match max_map_count {
                    Some(limit) if self.amount >= limit => (Cause::MapCount, Some(Usage { used: self.amount, limit })),
                    _ if ![0, u64::MAX].contains(&space.limit) && self.wanted_bytes > space.free() => {
                        (Cause::AddressSpace, Some(space))
                    }
                    _ => return None,
                }
            }
            // A request larger than the whole mount says nothing of how full that is.
            TMPFS_FULL => (Cause::ShmFull, full(self.amount * page).filter(|mount| self.wanted_bytes <= mount.limit)),
            TMPFS_INODES => (Cause::ShmInodes, Some(full(self.amount).filter(|inodes| !inodes.allows_no_files())?)),
            CGROUP_OOM => (Cause::MemoryLimit, None),
            NODE_OOM => (Cause::NodeMemory, None),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_mapping_counts_only_at_a_limit() {
        let cause = |amount, wanted_bytes, address_space_limit| {
            let hit = Hit { kind: MAPPING, amount, wanted_bytes, address_space_limit, ..Hit::default() };
            hit.limit(Some(65_530)).map(|(cause, _)| cause)
        };
        assert_eq!(cause(65_530, 0, u64::MAX), Some(Cause::MapCount));
        assert_eq!(cause(100, 2 << 30, 1 << 30), Some(Cause::AddressSpace));
        assert_eq!(cause(65_529, 4096, 1 << 30), None);
        assert_eq!(cause(100, u64::MAX, u64::MAX), None);
    }

    #[test]
    fn a_refusal_in_a_sandbox_is_no_limit_hit() {
        let counts = |kind, amount| Hit { kind, amount, wanted_bytes: 1, ..Hit::default() }.limit(None).is_some();
        for (kind, amount) in [(FD_LIMIT, 0), (FD_LIMIT, 1), (FD_LIMIT, 4), (TMPFS_INODES, 1), (MAPPING, 100)] {
            assert!(!counts(kind, amount), "{kind}, {amount}");
        }
        assert!(counts(FD_LIMIT, 32) && counts(FD_LIMIT, 37) && counts(TMPFS_INODES, 5));
    }
}
