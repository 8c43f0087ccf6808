//! A process that works for the supervisor, and the link between the two.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use nix::unistd::{ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{job, sys};

/// One end of a link that sends `Out` and receives `In`. Neither ever blocks.
pub struct Link<Out, In> {
    socket: OwnedFd,
    messages: PhantomData<fn(Out) -> In>,
}

/// The other end of a link has gone.
pub struct Closed;

impl<Out: Serialize, In: DeserializeOwned> Link<Out, In> {
    fn new(socket: OwnedFd) -> Self {
        Self { socket, messages: PhantomData }
    }

    /// A peer that is gone or stuck misses the message; no sender depends on an answer.
    pub fn send(&self, message: Out) {
        if let Ok(bytes) = serde_json::to_vec(&message) {
            let _ = send(self.socket.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// The next message, if one comes within `patience`.
    pub fn receive(&self, patience: Duration) -> Result<Option<In>, Closed> {
        if !patience.is_zero() {
            wait_for(&[self.as_fd()], Some(patience));
        }
        let mut bytes = [0; 256];
        match recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Ok(0) | Err(_) => Err(Closed),
            Ok(length) => Ok(serde_json::from_slice(&bytes[..length]).ok()),
        }
    }
}

impl<Out, In> AsFd for Link<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sleeps until one of `sources` can be read, or for `patience`.
pub fn wait_for(sources: &[BorrowedFd], patience: Option<Duration>) {
    let mut polled: Vec<_> = sources.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = poll(&mut polled, timeout(patience));
}

/// Sleeps until `file` takes more or has no reader. Returns false if `patience` ran out first.
pub fn wait_to_write(file: impl AsFd, patience: Option<Duration>) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], timeout(patience)) != Ok(0)
}

/// Rounded up, since a wait of zero milliseconds would spin.
pub fn timeout(patience: Option<Duration>) -> PollTimeout {
    patience.map(|patience| u16::try_from(patience.as_micros().div_ceil(1000)).unwrap_or(u16::MAX)).into()
}

pub struct Helper<Out, In> {
    pub pid: Pid,
    pub link: Link<Out, In>,
}

impl<Out: Serialize + DeserializeOwned, In: Serialize + DeserializeOwned> Helper<Out, In> {
    /// Forks a process called `name` that runs `work` and exits. It has the descriptors in `keep`,
    /// and no others but standard error. Every signal stays blocked in it.
    pub fn start(name: &str, keep: &[RawFd], work: impl FnOnce(Link<In, Out>)) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        if let ForkResult::Parent { child } = sys::fork()? {
            return Ok(Self { pid: child, link: Link::new(ours) });
        }
        // The owners of what is closed here are never dropped, since this call never returns.
        let unwanted = |fd: &RawFd| !keep.contains(fd) && *fd != theirs.as_raw_fd();
        job::let_go(job::open_descriptors().into_iter().filter(unwanted), &[0, 1]);
        let _ = rename(name);
        let outcome = catch_unwind(AssertUnwindSafe(|| work(Link::new(theirs))));
        std::process::exit(outcome.is_err().into())
    }
}

/// Replaces the name and the command line, so that `ps` tells the parts apart and a `pkill` aimed at
/// the job or at shmwarden does not take the relay for either.
fn rename(name: &str) -> Result<(), Box<dyn std::error::Error>> {
    nix::sys::prctl::set_name(&std::ffi::CString::new(name)?)?;
    let stat = procfs::process::Process::myself()?.stat()?;
    let (start, end) = stat.arg_start.zip(stat.arg_end).ok_or("no arguments")?;
    let mut title = name.as_bytes().to_vec();
    title.resize((end - start).saturating_sub(1) as usize, 0);
    Ok(std::fs::File::options().write(true).open("/proc/self/mem")?.write_all_at(&title, start)?)
}
