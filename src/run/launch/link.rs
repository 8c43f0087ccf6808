//! A socket pair that carries typed messages between the supervisor and a helper process.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::poll::wait_for;

/// A longer message is lost.
const MAX_MESSAGE_BYTES: usize = 512;

/// One end of a link that sends `Out` and receives `In`.
pub struct Link<Out, In> {
    socket: OwnedFd,
    messages: PhantomData<fn(Out) -> In>,
}

/// The peer has closed the link or exited.
pub struct Closed;

impl<Out: Serialize, In: DeserializeOwned> Link<Out, In> {
    pub fn pair() -> io::Result<(Self, Link<In, Out>)> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self { socket: ours, messages: PhantomData }, Link { socket: theirs, messages: PhantomData }))
    }

    /// Never blocks. If the peer has exited or is stuck, the message is lost.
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
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        match recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            // The peer exited with a message unread. The messages that it sent can still be read.
            Err(Errno::ECONNRESET) => self.receive(Duration::ZERO),
            Ok(0) | Err(_) => Err(Closed),
            Ok(length) => Ok(serde_json::from_slice(&bytes[..length]).ok()),
        }
    }

    /// Waits for the next message. Returns `None` if the peer has closed the link.
    pub fn wait(&self) -> Option<In> {
        loop {
            if let Some(message) = self.receive(Duration::MAX).ok()? {
                return Some(message);
            }
        }
    }
}

impl<Out, In> Link<Out, In> {
    /// Closes the link, even if another process has a copy of this end.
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
