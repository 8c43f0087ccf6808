//! Reads one process's usage, limits and details from /proc.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::CWD;

use super::bpf::Task;
use super::proc::{ProcessFolder, Stat, is_fd_open};
use super::sys::FileStatus;
use super::task_details::{DetailsReader, Fingerprint};
use super::tmpfs::OpenTmpfs;
use crate::model::{Pid, Process, ShmMount};

pub struct ReadRequest {
    pub pid: Pid,
    pub cpu: Option<Duration>,
    pub known: Option<Arc<Process>>,
    /// Also read what seldom changes: the user, cgroup, command line, namespaces and /dev/shm.
    pub with_details: bool,
    pub task: Option<Box<Task>>,
}

pub enum ReadOutcome {
    Process(ProcessReading),
    KernelThread,
}

pub struct ProcessReading {
    pub process: Arc<Process>,
    pub thread: Pid,
    pub with_details: bool,
    pub fingerprint: Option<Fingerprint>,
}

pub fn read(request: ReadRequest, details: Option<&DetailsReader>) -> io::Result<ReadOutcome> {
    if let Some(read) = read_counts_only(&request) {
        return Ok(ReadOutcome::Process(read));
    }
    let folder = ProcessFolder::open(request.pid)?;
    if folder.stat.kernel_thread {
        return Ok(ReadOutcome::KernelThread);
    }
    let mut process = match request.known {
        Some(known) if known.id == folder.id => Arc::unwrap_or_clone(known),
        _ => Process { id: folder.id, ..Process::default() },
    };
    if let Some((task, details)) =
        request.task.zip(details).filter(|(task, _)| task.id() == folder.id && folder.thread == task.pid)
    {
        details.read(&task, &folder, &mut process)?;
        let fingerprint = Some(task.fingerprint());
        return Ok(ReadOutcome::Process(ProcessReading {
            process: process.into(),
            thread: task.pid,
            with_details: true,
            fingerprint,
        }));
    }
    let renamed = *process.command != folder.stat.command;
    let with_details = request.with_details || renamed || process.cgroup.is_empty();
    if renamed {
        process.command = folder.stat.command.as_str().into();
    }
    process.parent = folder.stat.parent;
    process.virtual_bytes = folder.stat.virtual_bytes;
    process.resident_bytes = folder.stat.resident_bytes;

    let open_fds = unless_denied(folder.open_fds())?;
    if with_details || open_fds != process.open_fds {
        let limits = folder.limits()?;
        process.set_fds(open_fds, limits.open_fds, |fd| is_fd_open(folder.thread, fd));
        process.open_fds_hard_limit = limits.open_fds_hard;
        process.address_space_limit = limits.address_space;
    }
    if with_details {
        read_details(&folder, &mut process)?;
    }
    Ok(ReadOutcome::Process(ProcessReading {
        process: process.into(),
        thread: folder.thread,
        with_details,
        fingerprint: None,
    }))
}

/// The fast path for a busy process, with half of the system calls. `None` if more than its memory has changed.
fn read_counts_only(request: &ReadRequest) -> Option<ProcessReading> {
    let known = request.known.as_ref().filter(|known| !request.with_details && !known.cgroup.is_empty())?;
    let open_fds = FileStatus::of_entry(CWD, format!("/proc/{}/fd", request.pid)).ok()?.facts().size_bytes;
    if open_fds == 0 || known.open_fds != Some(open_fds) {
        return None;
    }
    // Read `stat` last, since its start time proves that both reads were of this process.
    let stat = Stat::read(CWD, format!("/proc/{}/stat", request.pid)).ok()?;
    let same = stat.start_ticks == known.id.start_ticks && !stat.is_dead() && *known.command == stat.command;
    let Stat { parent, virtual_bytes, resident_bytes, .. } = stat;
    let process = match (known.parent, known.virtual_bytes, known.resident_bytes) {
        before if before == (parent, virtual_bytes, resident_bytes) => known.clone(),
        _ => Process { parent, virtual_bytes, resident_bytes, ..Process::clone(known) }.into(),
    };
    same.then_some(ProcessReading { process, thread: request.pid, with_details: false, fingerprint: None })
}

fn read_details(folder: &ProcessFolder, process: &mut Process) -> io::Result<()> {
    let status = folder.status()?;
    (process.uid, process.own_pid) = (status.uid, status.own_pid);
    (process.cgroup, process.freezer_cgroup) = folder.cgroups()?;
    process.command_line = folder.command_line()?.into();
    process.pid_namespace = folder.namespace(c"ns/pid");
    process.ipc_namespace = folder.namespace(c"ns/ipc");
    process.shm = OpenTmpfs::shm_of(folder).unwrap_or(ShmMount::Unknown);
    Ok(())
}

fn unless_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
        result => result.map(Some),
    }
}
