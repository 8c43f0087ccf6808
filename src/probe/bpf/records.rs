//! What the iterators write. Fields are read in the order of the structs in `bpf/records.h`.

use crate::model::{Device, FileFacts, Pid, ProcessId, SegmentId, Uid, WallTime};

const END: u16 = 0;
const PROCESS: u16 = 1;
const THREAD: u16 = 2;
const SEGMENT: u16 = 3;
const FOLDER: u16 = 4;
const OTHER_FILE: u16 = 5;
const OPEN: u16 = 6;
const MAPPED: u16 = 7;
const GLANCE_END: u16 = 8;
const UNIX_SOCKET: u16 = 9;

const KERNEL_THREAD: u32 = 1;
const COMPLETE: u32 = 2;

/// A cursor over a C struct without padding. Each read gives `None` past the end.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_ne_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_ne_bytes)
    }
}

pub(super) enum Record<'a> {
    End,
    Process(Task),
    Thread {
        pid: Pid,
        cpu_ns: u64,
    },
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
    GlanceEnd(GlanceEnd),
    UnixSocket {
        inode: u64,
        peer: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Descriptor,
    Mapping,
}

/// How one run of a glance ended.
pub(super) struct GlanceEnd {
    pub outcome: u32,
    /// The descriptor and the address at which to go on.
    pub next: [u64; 2],
    pub state: MemoryState,
    pub mappings_seen: u32,
}

impl GlanceEnd {
    pub const DONE: u32 = 0;
    pub const MORE: u32 = 1;
}

/// While this stays the same, so do a process's mappings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MemoryState {
    pub start_ns: u64,
    execs: u64,
    version: u32,
    pub mappings: u32,
}

/// A process as the kernel has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Task {
    pub pid: Pid,
    /// Its CPU clock: that of all its threads, living and ended.
    pub cpu_ns: u64,
    pub start_ns: u64,
    pub execs: u64,
    /// Meaningless by itself, but equal for processes in the same cgroups.
    pub cgroups: u64,
    /// Likewise for processes with the same root, until something is mounted there.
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
    pub(super) fn unseen(pid: Pid) -> Self {
        Self { pid, ..Self::default() }
    }

    pub fn id(&self) -> ProcessId {
        process_id(self.pid, self.start_ns)
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags & KERNEL_THREAD != 0
    }

    /// Whether its main thread lives. If not, its memory, descriptors and namespaces were not seen.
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

impl<'a> Record<'a> {
    pub fn read(fields: &mut Fields<'a>) -> Option<Self> {
        let (tag, name_length) = (fields.u16()?, usize::from(fields.u16()?));
        Some(match tag {
            END => Self::End,
            PROCESS => Self::Process(read_task(fields)?),
            THREAD => Self::Thread { pid: fields.u32()?, cpu_ns: fields.u64()? },
            SEGMENT => read_segment(fields, name_length)?,
            FOLDER => Self::Folder(fields.bytes(name_length)?),
            OTHER_FILE => {
                let _unused = fields.u32()?;
                Self::OtherFile { position: fields.u64()?, name: fields.bytes(name_length)? }
            }
            OPEN | MAPPED => {
                let (device, inode, ipc_namespace) = (Device(fields.u32()?), fields.u64()?, fields.u32()?);
                let how = if tag == OPEN { Hold::Descriptor } else { Hold::Mapping };
                Self::Held { how, id: SegmentId { device, ipc_namespace, inode }, unlinked: fields.u32()? == 0 }
            }
            GLANCE_END => Self::GlanceEnd(read_glance_end(fields)?),
            UNIX_SOCKET => {
                let _descriptor = fields.u32()?;
                Self::UnixSocket { inode: fields.u64()?, peer: fields.u64()? }
            }
            _ => return None,
        })
    }
}

fn read_task(fields: &mut Fields) -> Option<Task> {
    Some(Task {
        pid: fields.u32()?,
        cpu_ns: fields.u64()?,
        start_ns: fields.u64()?,
        execs: fields.u64()?,
        cgroups: fields.u64()?,
        root: [fields.u64()?, fields.u64()?, fields.u64()?],
        virtual_pages: fields.u64()?,
        resident_pages: fields.u64()?,
        address_space_limit: fields.u64()?,
        fd_limit: fields.u64()?,
        fd_hard_limit: fields.u64()?,
        flags: fields.u32()?,
        parent: fields.u32()?,
        own_pid: fields.u32()?,
        uid: fields.u32()?,
        pid_namespace: fields.u32()?,
        ipc_namespace: fields.u32()?,
        open_fds: fields.u32()?,
        mappings: fields.u32()?,
        command: fields.array()?,
    })
}

fn read_segment<'a>(fields: &mut Fields<'a>, name_length: usize) -> Option<Record<'a>> {
    let (device, position, inode) = (Device(fields.u32()?), fields.u64()?, fields.u64()?);
    let (size_bytes, allocated_bytes) = (fields.u64()?, fields.u64()? * 512);
    let (born, touched) = (WallTime(fields.u64()? as i64), WallTime(fields.u64()? as i64));
    let (uid, ipc_namespace) = (fields.u32()?, fields.u32()?);
    let (links, mode) = (u16::try_from(fields.u32()?).unwrap_or(u16::MAX), fields.u32()? as u16);
    Some(Record::Segment {
        position,
        id: SegmentId { device, ipc_namespace, inode },
        facts: FileFacts { size_bytes, allocated_bytes, uid, mode, links, born, touched },
        name: fields.bytes(name_length)?,
    })
}

fn read_glance_end(fields: &mut Fields) -> Option<GlanceEnd> {
    let (outcome, next) = (fields.u32()?, [fields.u64()?, fields.u64()?]);
    let state =
        MemoryState { start_ns: fields.u64()?, execs: fields.u64()?, version: fields.u32()?, mappings: fields.u32()? };
    let (mappings_seen, _unused) = (fields.u32()?, fields.u32()?);
    Some(GlanceEnd { outcome, next, state, mappings_seen })
}
