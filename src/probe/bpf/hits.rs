//! Parses a hook's report, and finds which limit was hit.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use zerocopy::FromBytes;

use super::records::{process_id, take, until_zero};
use crate::model::{Cause, Device, Pid, ProcessId, Uid, Usage};
use crate::text;

const FD_LIMIT: u32 = 0;
const SYSTEM_FDS: u32 = 1;
const MAPPING: u32 = 2;
const TMPFS_FULL: u32 = 3;
const TMPFS_INODES: u32 = 4;
const CGROUP_OOM: u32 = 5;
const NODE_OOM: u32 = 6;

/// Each CPU keeps up to one batch of a mount's count of pages to itself.
static MAX_COUNTER_ERROR: LazyLock<i64> =
    LazyLock::new(|| aya::util::nr_cpus().map_or(i64::MAX, |cpus| (cpus * (2 * cpus).max(32)) as i64));

/// `struct hit` in `bpf/hooks.c`, up to the cgroup's path.
#[derive(Default, FromBytes)]
#[repr(C, packed(4))]
pub struct Hit {
    time_ns: u64,
    start_ns: u64,
    amount: u64,
    wanted_bytes: u64,
    free_pages: i64,
    virtual_pages: u64,
    address_space_limit: u64,
    kind: u32,
    pid: Pid,
    pub uid: Uid,
    device: u32,
    command: [u8; 16],
    pub pid_namespace: u32,
    pub own_pid: Pid,
    mounted_as_shm: u16,
    cgroup_length: u16,
}

impl Hit {
    /// Returns the hit and its cgroup's path. The path starts at the host's root cgroup, even in a cgroup namespace.
    pub(super) fn read(mut report: &[u8]) -> Option<(Self, String)> {
        let hit: Self = take(&mut report)?;
        let names = report.get(..hit.cgroup_length.into())?.rsplit(|&byte| byte == 0).skip(1);
        Some((hit, format!("/{}", names.map(text::from_bytes).collect::<Vec<_>>().join("/"))))
    }

    pub fn uptime(&self) -> Duration {
        Duration::from_nanos(self.time_ns)
    }

    pub fn process(&self) -> ProcessId {
        process_id(self.pid, self.start_ns)
    }

    pub fn command(&self) -> Arc<str> {
        text::from_bytes(until_zero(&self.command)).into()
    }

    /// The tmpfs that was full.
    pub fn device(&self) -> Option<Device> {
        (self.device != 0).then_some(Device(self.device))
    }

    /// Whether the full tmpfs is mounted on a folder named `shm`.
    pub fn is_mounted_as_shm(&self) -> bool {
        self.mounted_as_shm != 0
    }

    /// The limit that was hit. `None` for a mapping that failed for another reason, as when a program probes the
    /// size of the address space. Also `None` for a limit so low that only a sandbox would set it.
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
            TMPFS_FULL => (Cause::ShmFull, full(self.amount * page).filter(|mount| self.shows_full(mount.limit))),
            TMPFS_INODES => (Cause::ShmInodes, Some(full(self.amount).filter(|inodes| !inodes.allows_no_files())?)),
            CGROUP_OOM => (Cause::MemoryLimit, None),
            NODE_OOM => (Cause::NodeMemory, None),
            _ => return None,
        })
    }

    /// A request larger than the whole mount does not show how full the mount is. Nor does a page that was refused
    /// while others were free, as at a user's quota.
    fn shows_full(&self, mount_bytes: u64) -> bool {
        self.wanted_bytes <= mount_bytes && self.free_pages <= *MAX_COUNTER_ERROR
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
    fn a_page_refused_while_many_are_free_does_not_show_a_full_mount() {
        let usage = |free_pages| Hit { kind: TMPFS_FULL, amount: 1 << 30, free_pages, ..Hit::default() }.limit(None);
        assert!(matches!(usage(20), Some((Cause::ShmFull, Some(mount))) if mount.free() == 0));
        assert!(matches!(usage(1 << 29), Some((Cause::ShmFull, None))));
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
