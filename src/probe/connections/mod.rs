//! Reads how the processes of jobs are connected to their custodians.
//!
//! Connections are read after the segments. A process connects before it maps a segment, and stays
//! connected. So the connections found here cover every mapping that was found.

mod peers;
mod status;

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use peers::Peers;
use status::Status;

use super::bpf::Iterators;
use super::proc::{self, ProcessFolder};
use super::sys::{self, FileStatus};
use super::timeout_runner::TimeoutRunner;
use super::tmpfs::OpenTmpfs;
use super::{NameTest, lock, mount_table};
use crate::model::{Connections, Descriptors, Device, HashMap, ProcessId, SegmentId, ShmMount};

/// A process to read.
pub struct Request {
    pub id: ProcessId,
    /// The process listens on a Unix socket, and its clients are to be found.
    pub is_server: bool,
    pub with_mounts: bool,
    /// Skip the process, unless one of its threads has a mount namespace of its own.
    pub only_if_threads_differ: bool,
    /// The descriptors from the last read, if the process has not run since.
    pub unchanged: Option<Arc<Descriptors>>,
}

/// The tmpfs devices of each mount namespace and root.
type MountTables = Mutex<HashMap<(u32, SegmentId), Arc<[Device]>>>;

/// What a process has open.
#[derive(Default)]
struct OpenFiles {
    /// The descriptor number and inode of each socket.
    sockets: Vec<(u32, u64)>,
    descriptors: Descriptors,
}

/// Processes that have ended, timed out or been skipped are left out of the result.
pub fn read(
    requests: Vec<Request>,
    iterators: Option<Arc<Iterators>>,
    is_producer_name: &NameTest,
    runner: &mut TimeoutRunner<ProcessId>,
) -> Vec<(ProcessId, Connections)> {
    let read_at = sys::now().uptime;
    // Read servers first. A client that is alive after its own read was still connected when the servers were read.
    let servers = requests.iter().filter(|request| request.is_server).map(|request| (request.id, request.id));
    let sockets_of = |id| list_open(&ProcessFolder::open_exactly(id)?, &|_| false).map(|open| open.sockets);
    let servers = runner.run(servers, sockets_of).into_iter().filter_map(|(id, sockets)| match sockets {
        Some(Ok(sockets)) => Some((id, Some(sockets.into_iter().map(|(_, inode)| inode).collect()))),
        Some(Err(error)) if sys::is_gone(&error) => None,
        _ => Some((id, None)),
    });
    let (peers, is_producer_name) = (Peers::new(servers.collect(), iterators), is_producer_name.clone());
    let mount_tables = Mutex::default();
    let reads = requests.into_iter().map(|request| (request.id, request));
    let results =
        runner.run(reads, move |request| read_one(request, read_at, &peers, &mount_tables, &*is_producer_name));
    results.into_iter().filter_map(|(id, result)| Some((id, result?.ok()??))).collect()
}

fn read_one(
    request: Request,
    read_at: Duration,
    peers: &Peers,
    mount_tables: &MountTables,
    is_producer_name: &dyn Fn(&[u8]) -> bool,
) -> io::Result<Option<Connections>> {
    let process = ProcessFolder::open_exactly(request.id)?;
    let has_one_namespace = !process.has_thread_with_other_mounts();
    if request.only_if_threads_differ && has_one_namespace {
        return Ok(None);
    }
    let descriptors = match request.unchanged {
        None => match list_open(&process, is_producer_name) {
            Ok(open) if request.is_server => Some(open.descriptors.into()),
            Ok(open) => {
                Some(Descriptors { servers: peers.servers_of(&process, &open.sockets), ..open.descriptors }.into())
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            Err(error) => return Err(error),
        },
        unchanged => unchanged,
    };
    let shm = has_one_namespace.then(|| OpenTmpfs::shm_of(&process).ok()).flatten().unwrap_or(ShmMount::Unknown);
    let mounts = (request.with_mounts && has_one_namespace).then(|| tmpfs_devices(&process, mount_tables)).flatten();
    // Read the status last: it fails for an exiting process, which may already have closed descriptors.
    let Status { uids, is_asleep, termination, code_bytes } = Status::read(&process)?;
    let idle_since = is_asleep.then_some(read_at);
    let valid_at = read_at;
    Ok(Some(Connections { read_at, valid_at, idle_since, uids, shm, mounts, termination, code_bytes, descriptors }))
}

fn tmpfs_devices(process: &ProcessFolder, known: &MountTables) -> Option<Arc<[Device]>> {
    // The root is part of the key, because a mount table shows only what is beneath the process's root.
    let key = process.namespace(c"ns/mnt").zip(FileStatus::behind_link(process, c"root").ok().map(|root| root.id()));
    key.and_then(|key| lock(known).get(&key).cloned()).or_else(|| {
        let table = mount_table::parse(&sys::read_all(process, c"mountinfo").ok()?, &["tmpfs"]);
        let devices: Arc<[_]> = table.iter().filter_map(mount_table::device_of).collect();
        lock(known).extend(key.map(|key| (key, devices.clone())));
        Some(devices)
    })
}

fn list_open(process: &ProcessFolder, is_producer_name: &dyn Fn(&[u8]) -> bool) -> io::Result<OpenFiles> {
    let folder = sys::open_folder(process, c"fd")?;
    let (mut open, mut failure) = (OpenFiles::default(), None);
    let mut buffer = [0; 1024];
    proc::each_descriptor(&folder, |number, name| {
        let noted = rustix::fs::readlinkat_raw(&folder, name, &mut buffer[..]).map_err(io::Error::from);
        let noted = noted.and_then(|length| {
            let target = &buffer[..length];
            let inode_after = |prefix: &[u8]| sys::leading_number(target.strip_prefix(prefix)?);
            if let Some(inode) = inode_after(b"socket:[") {
                open.sockets.push((number, inode));
            } else if let Some(inode) = inode_after(b"pipe:[").filter(|_| number > 2) {
                // The link's own mode is the descriptor's access mode.
                let can_read = FileStatus::of_entry(&folder, name)?.facts().mode & 0o400 != 0;
                let Descriptors { read_pipes, write_pipes, .. } = &mut open.descriptors;
                if can_read { read_pipes } else { write_pipes }.push(inode);
            } else {
                open.descriptors.files.extend(producer_file_id(&folder, name, target, is_producer_name)?);
            }
            Ok(())
        });
        noted.map_err(|error| failure = failure.take().or((!sys::is_gone(&error)).then_some(error))).is_ok()
    })?;
    open.descriptors.files.sort_unstable();
    failure.map_or(Ok(open), Err)
}

fn producer_file_id(
    folder: impl AsFd,
    link: &std::ffi::CStr,
    path: &[u8],
    is_producer_name: &dyn Fn(&[u8]) -> bool,
) -> io::Result<Option<SegmentId>> {
    let is_producers = memchr::memrchr(b'/', path).is_some_and(|slash| is_producer_name(&path[slash + 1..]));
    is_producers.then(|| Ok(FileStatus::behind_link(folder, link)?.id())).transpose()
}
