//! Parses the records that the iterators write. The `repr(C)` structs mirror those in `bpf/records.h`.

use zerocopy::FromBytes;

use crate::model::{Device, FileFacts, Pid, ProcessId, SegmentId, Uid, WallTime};

const END: u16 = 0;
const PROCESS: u16 = 1;
const THREAD: u16 = 2;
const SEGMENT: u16 = 3;
const FOLDER: u16 = 4;
const OTHER_FILE: u16 = 5;
const OPEN: u16 = 6;
const MAPPED: u16 = 7;
const WALK_END: u16 = 8;
const UNIX_SOCKET: u16 = 9;
const MAPPED_AGAIN: u16 = 10;

const KERNEL_THREAD: u32 = 1;
const COMPLETE: u32 = 2;

pub(super) enum Record<'a> {
    End,
    Process(Task),
    Thread(Thread),
    Segment {
        position: u64,
        id: SegmentId,
        facts: FileFacts,
        name: &'a [u8],
    },
    /// The folder that the preceding segment or folder is in.
    Folder(&'a [u8]),
    OtherFile {
        position: u64,
        name: &'a [u8],
    },
    Held {
        how: Hold,
        id: SegmentId,
        unlinked: bool,
    },
    /// Mappings of segments that the walk has already reported for a descriptor.
    MappedAgain {
        device: Device,
        count: u32,
    },
    WalkEnd(WalkEnd),
    UnixSocket(UnixSocket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Descriptor,
    Mapping,
}

#[derive(FromBytes)]
#[repr(C)]
struct Head {
    tag: u16,
    name_length: u16,
}

// The following structs start after the head. They are packed because the head is only four bytes long.

#[derive(FromBytes)]
#[repr(C, packed(4))]
pub(super) struct Thread {
    pub pid: Pid,
    pub cpu_ns: u64,
}

#[derive(FromBytes)]
#[repr(C, packed(4))]
struct Segment {
    device: u32,
    position: u64,
    inode: u64,
    size: u64,
    blocks: u64,
    born_ns: i64,
    touched_ns: i64,
    uid: Uid,
    ipc_namespace: u32,
    links: u32,
    mode: u32,
}

#[derive(FromBytes)]
#[repr(C, packed(4))]
struct OtherFile {
    _unused: u32,
    position: u64,
}

#[derive(FromBytes)]
#[repr(C, packed(4))]
struct Held {
    device: u32,
    inode: u64,
    ipc_namespace: u32,
    links: u32,
}

#[derive(FromBytes)]
#[repr(C, packed(4))]
pub(super) struct UnixSocket {
    _descriptor: u32,
    pub inode: u64,
    pub peer_inode: u64,
}

/// How one run of the walk in `bpf/lockless_walk.h` ended.
#[derive(FromBytes)]
#[repr(C, packed(4))]
pub(super) struct WalkEnd {
    pub outcome: u32,
    /// The descriptor and the address at which to continue.
    pub next: [u64; 2],
    pub state: MemoryState,
    pub mappings_seen: u32,
    _unused: u32,
}

impl WalkEnd {
    pub const DONE: u32 = 0;
    pub const MORE: u32 = 1;
}

/// While this stays the same, so do a process's mappings.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(C, packed(4))]
pub(super) struct MemoryState {
    pub start_ns: u64,
    execs: u64,
    version: u32,
    pub mappings: u32,
}

/// One process, as `struct process` in `bpf/records.h` describes it.
#[derive(Clone, Default, FromBytes)]
#[repr(C, packed(4))]
pub struct Task {
    pub pid: Pid,
    /// The CPU time of all threads, living and exited.
    pub cpu_ns: u64,
    pub start_ns: u64,
    pub execs: u64,
    /// An opaque value that is equal for processes in the same cgroups.
    pub cgroups: u64,
    /// An opaque value that is equal for processes with the same root, until their mounts change.
    pub root: [u64; 3],
    pub virtual_pages: u64,
    pub resident_pages: u64,
    pub address_space_limit: u64,
    pub fd_limit: u64,
    pub fd_hard_limit: u64,
    flags: u32,
    pub parent: Pid,
    pub own_pid: Pid,
    pub uid: Uid,
    pub pid_namespace: u32,
    pub ipc_namespace: u32,
    pub open_fds: u32,
    pub mappings: u32,
    command: [u8; 16],
}

impl Task {
    /// A process of which only the pid is known.
    pub(super) fn with_pid_only(pid: Pid) -> Self {
        Self { pid, ..Self::default() }
    }

    pub fn id(&self) -> ProcessId {
        process_id(self.pid, self.start_ns)
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags & KERNEL_THREAD != 0
    }

    /// Whether the fields for memory, descriptors and namespaces are valid. They are not if the main thread has exited,
    /// or if the table of descriptors is too large to count.
    pub fn is_complete(&self) -> bool {
        self.flags & COMPLETE != 0
    }

    pub fn command(&self) -> &[u8] {
        until_zero(&self.command)
    }
}

pub(super) fn process_id(pid: Pid, start_ns: u64) -> ProcessId {
    ProcessId { pid, start_ticks: start_ns / 10_000_000 }
}

pub(super) fn until_zero(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// Reads a struct from the start of `bytes`, and advances `bytes` past it. `None` if `bytes` is too short.
pub(super) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    T::read_from_bytes(bytes.split_off(..size_of::<T>())?).ok()
}

impl<'a> Record<'a> {
    /// Reads the next record, and advances `bytes`. `None` if the record is incomplete.
    #[inline]
    pub fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let Head { tag, name_length } = take(bytes)?;
        let name = ..usize::from(name_length);
        Some(match tag {
            END => Self::End,
            PROCESS => Self::Process(take(bytes)?),
            THREAD => Self::Thread(take(bytes)?),
            SEGMENT => {
                let segment: Segment = take(bytes)?;
                let Segment { device, position, inode, ipc_namespace, .. } = segment;
                let facts = FileFacts {
                    size_bytes: segment.size,
                    allocated_bytes: segment.blocks * 512,
                    uid: segment.uid,
                    mode: segment.mode as u16,
                    links: segment.links.try_into().unwrap_or(u16::MAX),
                    born: WallTime(segment.born_ns),
                    touched: WallTime(segment.touched_ns),
                };
                let id = SegmentId { device: Device(device), ipc_namespace, inode };
                Self::Segment { position, id, facts, name: bytes.split_off(name)? }
            }
            FOLDER => Self::Folder(bytes.split_off(name)?),
            OTHER_FILE => {
                Self::OtherFile { position: take::<OtherFile>(bytes)?.position, name: bytes.split_off(name)? }
            }
            OPEN | MAPPED => {
                let Held { device, inode, ipc_namespace, links } = take(bytes)?;
                let how = if tag == OPEN { Hold::Descriptor } else { Hold::Mapping };
                Self::Held { how, id: SegmentId { device: Device(device), ipc_namespace, inode }, unlinked: links == 0 }
            }
            MAPPED_AGAIN => Self::MappedAgain { device: Device(take(bytes)?), count: take(bytes)? },
            WALK_END => Self::WalkEnd(take(bytes)?),
            UNIX_SOCKET => Self::UnixSocket(take(bytes)?),
            _ => return None,
        })
    }
}
