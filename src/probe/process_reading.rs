//! Reads one process, as far as the table of processes asks for.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::CWD;

use super::bpf::Task;
use super::proc::{ProcessFolder, Stat, is_fd_open};
use super::route::OpenTmpfs;
use super::sys::FileStatus;
use super::tasks::{Details, Marks};
use crate::model::{Pid, Process, ShmMount};

pub struct Job {
    pub pid: Pid,
    pub cpu: Option<Duration>,
    pub known: Option<Arc<Process>>,
    pub with_details: bool,
    pub task: Option<Box<Task>>,
}

pub enum Reading {
    Process(Read),
    KernelThread,
}

pub struct Read {
    pub process: Arc<Process>,
    pub thread: Pid,
    pub with_details: bool,
    pub marks: Option<Marks>,
}

pub fn read(job: Job, details: Option<&Details>) -> io::Result<Reading> {
    if let Some(read) = read_counts_only(&job) {
        return Ok(Reading::Process(read));
    }
    let folder = ProcessFolder::open(job.pid)?;
    if folder.stat.kernel_thread {
        return Ok(Reading::KernelThread);
    }
    let mut process = match job.known {
        Some(known) if known.id == folder.id => Arc::unwrap_or_clone(known),
        _ => Process { id: folder.id, ..Process::default() },
    };
    if let Some((task, details)) =
        job.task.zip(details).filter(|(task, _)| task.id() == folder.id && folder.thread == task.pid)
    {
        details.read(&task, &folder, &mut process)?;
        let marks = Some(task.marks());
        return Ok(Reading::Process(Read { process: process.into(), thread: task.pid, with_details: true, marks }));
    }
    let renamed = *process.command != folder.stat.command;
    let with_details = job.with_details || renamed || process.cgroup.is_empty();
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
    Ok(Reading::Process(Read { process: process.into(), thread: folder.thread, with_details, marks: None }))
}

/// The usual second of a busy process, in half of the system calls. `None` if more has changed.
fn read_counts_only(job: &Job) -> Option<Read> {
    let known = job.known.as_ref().filter(|known| !job.with_details && !known.cgroup.is_empty())?;
    let open_fds = FileStatus::of_entry(CWD, format!("/proc/{}/fd", job.pid)).ok()?.facts().size_bytes;
    if open_fds == 0 || known.open_fds != Some(open_fds) {
        return None;
    }
    // Read last, since its start time shows that both reads were of this process.
    let stat = Stat::read(CWD, format!("/proc/{}/stat", job.pid)).ok()?;
    let same = stat.start_ticks == known.id.start_ticks && !stat.is_dead() && *known.command == stat.command;
    let Stat { parent, virtual_bytes, resident_bytes, .. } = stat;
    let process = match (known.parent, known.virtual_bytes, known.resident_bytes) {
        before if before == (parent, virtual_bytes, resident_bytes) => known.clone(),
        _ => Process { parent, virtual_bytes, resident_bytes, ..Process::clone(known) }.into(),
    };
    same.then_some(Read { process, thread: job.pid, with_details: false, marks: None })
}

fn read_details(folder: &ProcessFolder, process: &mut Process) -> io::Result<()> {
    let status = folder.status()?;
    (process.uid, process.own_pid) = (status.uid, status.own_pid);
    process.cgroup = folder.cgroup()?.into();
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
