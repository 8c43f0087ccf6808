//! Lists System V segments. Each IPC namespace has its own table of them.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::CWD;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::model::{Device, FileFacts, Kind, Name, Pid, Segment, SegmentId, SysvFacts, WallTime};
use crate::probe::{namespaces, sys};

/// Runs `work` in an IPC namespace, entered through the process `member`.
///
/// The calling thread stays in the namespace, and would keep a dead container's segments alive. So call
/// this only on a thread that is about to end, such as a worker of a
/// [`TimeoutRunner`](crate::probe::timeout_runner::TimeoutRunner).
pub fn in_ipc_namespace<T>(namespace: u32, member: Pid, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if namespaces::id(CWD, c"/proc/thread-self/ns/ipc") != Some(namespace) {
        let link = sys::open_file(CWD, format!("/proc/{member}/ns/ipc"))?;
        if sys::FileStatus::of_open(&link)?.id().inode != u64::from(namespace) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        move_into_link_name_space(link.as_fd(), Some(LinkNameSpaceType::InterProcessCommunication))?;
    }
    work()
}

/// `device` is the kernel's internal tmpfs, on which mappings show these segments.
pub fn list(namespace: u32, member: Pid, device: Device) -> io::Result<Vec<Segment>> {
    let table = in_ipc_namespace(namespace, member, || std::fs::read_to_string("/proc/sysvipc/shm"))?;
    Ok(table.lines().filter_map(|line| parse(line, namespace, device)).collect())
}

/// Parsed by hand, because the procfs crate rejects a user id above 65,535.
fn parse(line: &str, ipc_namespace: u32, device: Device) -> Option<Segment> {
    let numbers: Vec<i64> = line.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
    let [
        key,
        id,
        mode,
        size,
        creator,
        _,
        attachments,
        uid,
        _,
        _,
        _,
        attached,
        detached,
        changed,
        resident,
        swapped,
        ..,
    ] = numbers[..]
    else {
        return None;
    };
    Some(Segment {
        id: SegmentId { device, ipc_namespace, inode: id as u64 },
        kind: Kind::Sysv,
        name: Name::new(format!("SYSV{:08x}", key as u32)),
        facts: Some(FileFacts {
            size_bytes: size as u64,
            allocated_bytes: (resident + swapped) as u64,
            uid: uid as u32,
            mode: u16::from_str_radix(&mode.to_string(), 8).ok()? & 0o777,
            links: 1,
            // The times are whole seconds. Rounding up makes the segment look younger, which errs toward keeping it.
            born: WallTime::new(changed, 999_999_999),
            touched: WallTime::new(changed.max(attached).max(detached), 999_999_999),
        }),
        sysv: Some(SysvFacts { attachments: attachments as u32, creator: creator as Pid }),
        holders: Default::default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_user_ids_and_negative_keys_are_read() {
        let segment = parse("-1 3 1600 8192 70 71 2 1500000 5 1500000 5 30 0 20 4096 4096", 9, Device(1)).unwrap();
        let facts = segment.facts.unwrap();
        assert_eq!((segment.name.text().as_ref(), segment.id.inode), ("SYSVffffffff", 3));
        assert_eq!((facts.uid, facts.mode, facts.allocated_bytes), (1_500_000, 0o600, 8192));
        assert_eq!(parse("key shmid perms", 9, Device(1)), None);
    }
}
