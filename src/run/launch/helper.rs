//! A process that works for the supervisor, and the link between the two.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{job, sys};

/// How long a helper may take to answer or to exit.
pub const HELPER_TIMEOUT: Duration = Duration::from_secs(2);

/// One end of a link that sends `Out` and receives `In`.
pub struct Link<Out, In> {
    socket: OwnedFd,
    messages: PhantomData<fn(Out) -> In>,
}

/// The other end of a link has gone.
pub struct Closed;

impl<Out: Serialize, In: DeserializeOwned> Link<Out, In> {
    pub fn pair() -> io::Result<(Self, Link<In, Out>)> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self { socket: ours, messages: PhantomData }, Link { socket: theirs, messages: PhantomData }))
    }

    /// Never blocks: a peer that is gone or stuck misses the message.
    pub fn send(&self, message: Out) {
        if let Ok(bytes) = serde_json::to_vec(&message) {
            let _ = send(self.socket.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// The next message, if one comes within `timeout`.
    pub fn receive(&self, timeout: Duration) -> Result<Option<In>, Closed> {
        if !timeout.is_zero() {
            wait_for(&[self.as_fd()], Some(timeout));
        }
        let mut bytes = [0; 256];
        match recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            // The peer left a message unread. What it sent is still to be read.
            Err(Errno::ECONNRESET) => self.receive(Duration::ZERO),
            Ok(0) | Err(_) => Err(Closed),
            Ok(length) => Ok(serde_json::from_slice(&bytes[..length]).ok()),
        }
    }

    /// Waits for the next message. `None` if the other end has gone.
    pub fn wait(&self) -> Option<In> {
        loop {
            if let Some(message) = self.receive(Duration::MAX).ok()? {
                return Some(message);
            }
        }
    }
}

impl<Out, In> Link<Out, In> {
    /// Also if another process has a copy of this end.
    pub fn close(&self) {
        let _ = nix::sys::socket::shutdown(self.as_raw_fd(), nix::sys::socket::Shutdown::Both);
    }
}

impl<Out, In> AsFd for Link<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<Out, In> AsRawFd for Link<Out, In> {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// Sleeps until one of `sources` can be read, or for `timeout`.
pub fn wait_for(sources: &[BorrowedFd], timeout: Option<Duration>) {
    let mut polled: Vec<_> = sources.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = poll(&mut polled, poll_timeout(timeout));
}

/// Sleeps until `file` takes more or has no reader. Returns false if `timeout` ran out first.
pub fn wait_to_write(file: impl AsFd, timeout: Option<Duration>) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], poll_timeout(timeout)) != Ok(0)
}

/// Whether the other end of a pipe, socket or terminal is closed.
pub fn is_hung_up(file: impl AsFd) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Rounded up, since a wait of zero milliseconds would spin.
pub fn poll_timeout(timeout: Option<Duration>) -> PollTimeout {
    timeout.map(|timeout| u16::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u16::MAX)).into()
}

/// Dropping it closes the link, which tells the process to exit, and collects the process.
pub struct Helper<Out, In> {
    pub pid: Pid,
    pub link: Link<Out, In>,
}

impl<Out: Serialize + DeserializeOwned, In: Serialize + DeserializeOwned> Helper<Out, In> {
    /// Forks a process that [becomes a helper](become_helper), runs `work` and exits.
    pub fn start(name: &str, keep: &[RawFd], work: impl FnOnce(Link<In, Out>)) -> io::Result<Self> {
        let (link, theirs) = Link::pair()?;
        let pid = fork(|| {
            become_helper(name, &[keep, &[theirs.as_raw_fd()]].concat());
            work(theirs);
        })?;
        Ok(Self { pid, link })
    }
}

impl<Out, In> Drop for Helper<Out, In> {
    /// A container without an init would keep a zombie for ever.
    fn drop(&mut self) {
        self.link.close();
        let deadline = Instant::now() + HELPER_TIMEOUT;
        while waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Forks a process that runs `work` and exits. It drops nothing that `work` does not own.
pub fn fork(work: impl FnOnce()) -> io::Result<Pid> {
    match sys::fork()? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
    }
}

/// Gives a forked process its name, and closes all its descriptors but `keep` and standard error.
/// Every signal stays blocked in it.
pub fn become_helper(name: &str, keep: &[RawFd]) {
    job::close(job::open_descriptors().into_iter().filter(|fd| !keep.contains(fd)), &[0, 1]);
    let _ = rename(name);
    // A stopped helper would never notice that its link has closed.
    let _ = prctl::set_pdeathsig(Signal::SIGCONT);
    // A core file of ours would replace the job's.
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
}

/// Replaces the name and the command line, so that `ps` tells the parts apart and a `pkill` aimed at
/// the job or at shmwarden does not take a helper for either.
fn rename(name: &str) -> Result<(), Box<dyn std::error::Error>> {
    prctl::set_name(&std::ffi::CString::new(name)?)?;
    let stat = procfs::process::Process::myself()?.stat()?;
    let (start, end) = stat.arg_start.zip(stat.arg_end).ok_or("no arguments")?;
    let mut title = name.as_bytes().to_vec();
    title.resize((end - start).saturating_sub(1) as usize, 0);
    Ok(std::fs::File::options().write(true).open("/proc/self/mem")?.write_all_at(&title, start)?)
}
