//! The process through which the job reaches the library and the names of its tensors.
//!
//! Both the library and the socket are `/proc/SERVER/fd/N`, which only the job's user may open. Nothing has a name in a
//! file system, so nothing remains after SIGKILL. The server is no child of `run` and has its own session, since a
//! process of the job may outlive `run` and its group.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use rustix::fs::{Mode, OFlags};
use rustix::io::fcntl_dupfd_cloexec;

use super::library;
use super::names::{Names, QUIT};
use crate::model::{Pid, ProcessId, RESCUE_SERVER};
use crate::probe::proc::ProcessFolder;
use crate::probe::{self, sys};
use crate::run::launch;

/// The job may pass `LD_PRELOAD` to another machine, where the pid is another process's. Few have this descriptor open.
const LIBRARY_FD: u64 = 9_990;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A process does not have the library loaded during `exec`. So the server exits only after this many checks in a row.
const UNUSED_CHECKS: u32 = 8;
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Server {
    id: ProcessId,
    pub library_path: String,
    socket_path: String,
}

impl Server {
    pub fn start() -> io::Result<Self> {
        let run = ProcessFolder::open(std::process::id()).map_err(failed("cannot read /proc"))?.id;
        let (fd_limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let renumber = |fd: OwnedFd| fcntl_dupfd_cloexec(fd, LIBRARY_FD.min(fd_limit.saturating_sub(2)) as i32);
        let memfd = library::create_empty().map_err(failed("cannot create a memfd"))?;
        let library = renumber(File::open(sys::path_of(&memfd))?.into())?;
        let (socket, socket_file) = bind().map_err(failed("cannot create a socket in /dev/shm or TMPDIR"))?;
        let socket_file = renumber(socket_file)?;

        let fds = [&library, &socket_file, &socket].map(AsRawFd::as_raw_fd);
        let pid = detach(&fds, || serve(&socket, &library, run, fd_limit)).map_err(failed("cannot fork"))?;
        let [library_path, socket_path, _] = fds.map(|fd| format!("/proc/{pid}/fd/{fd}"));
        let server = Self { id: ProcessFolder::open(pid)?.id, library_path, socket_path };
        library::write(memfd, &server.socket_path)?;
        library::check(&server.library_path).map_err(failed("the job could not load a library from a memfd"))?;
        UnixDatagram::unbound()?.connect(&server.socket_path).map_err(failed("cannot connect through /proc"))?;
        Ok(server)
    }

    /// `run` adopts the job's orphans, so without a child the job has no process. Otherwise the server decides.
    pub fn stop_if_job_is_gone(self) {
        let any_child = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT);
        if any_child != Err(Errno::ECHILD) || !is_running(self.id) {
            return;
        }
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let _ = UnixDatagram::unbound().and_then(|socket| {
            socket.set_nonblocking(true)?;
            socket.send_to(&[QUIT], &self.socket_path)
        });
        while is_running(self.id) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn failed(what: &'static str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{what}: {error}"))
}

fn is_running(id: ProcessId) -> bool {
    ProcessFolder::open_exactly(id).map_or_else(|error| !sys::is_gone(&error), |folder| !folder.stat.is_dead())
}

/// Returns a socket, and an `O_PATH` descriptor of its unlinked file. An abstract address would be open to every user.
fn bind() -> io::Result<(OwnedFd, OwnedFd)> {
    let name = format!(".shmwarden-rescue-{}-{}", std::process::id(), probe::now().uptime.as_nanos());
    let bind_in = |folder: PathBuf| -> io::Result<_> {
        let (path, socket) = (folder.join(&name), UnixDatagram::unbound()?);
        // The file gets the socket's mode.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        nix::sys::socket::bind(socket.as_raw_fd(), &nix::sys::socket::UnixAddr::new(&path)?)?;
        let file = rustix::fs::open(&path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        std::fs::remove_file(path)?;
        Ok((socket.into(), file?))
    };
    bind_in("/dev/shm".into()).or_else(|_| bind_in(std::env::temp_dir()))
}

/// Runs `work` in an orphaned process that has only the descriptors `keep` and blocks every signal. Returns its pid.
fn detach(keep: &[i32], work: impl FnOnce()) -> io::Result<Pid> {
    let (mut reader, mut writer) = io::pipe()?;
    let blocked = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let parent = launch::fork(move || {
        let _ = launch::fork(move || {
            let _ = (nix::unistd::setsid(), std::env::set_current_dir("/"));
            launch::become_helper(RESCUE_SERVER, &[keep, &[writer.as_raw_fd()]].concat());
            launch::close([], &[2]);
            // SAFETY: ignoring a signal installs no handler. The kernel then reaps the children.
            let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) };
            let _ = writer.write_all(&std::process::id().to_ne_bytes());
            drop(writer);
            work();
        });
    });
    blocked.thread_set_mask()?;
    let _ = waitpid(parent?, None);
    let mut pid = [0; 4];
    reader.read_exact(&mut pid)?;
    Ok(Pid::from_ne_bytes(pid))
}

/// Serves until `run` has exited and no process has the library loaded.
fn serve(socket: &OwnedFd, library: &OwnedFd, run: ProcessId, fd_limit: u64) {
    let (mut names, mut unused_checks) = (Names::new(fd_limit), 0);
    while unused_checks < UNUSED_CHECKS {
        let has_request = launch::wait_for(&[socket.as_fd()], Some(CHECK_INTERVAL));
        if has_request && !names.serve(socket) {
            return;
        }
        let is_used = has_request || is_running(run) || library::is_loaded(library).unwrap_or(!names.is_empty());
        unused_checks = if is_used { 0 } else { unused_checks + 1 };
    }
}
