//! Keeps a memfd open under its name, from the job's `shm_open` to its `shm_unlink`.
//!
//! Jobs choose the `file_system` strategy to have more tensors than descriptors. So a full table moves to a child
//! process, which gets the later requests for those names.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::rc::Rc;

use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg, sendmsg, socketpair,
};

use crate::model::HashMap;
use crate::run::launch;

// The first byte of a request, as in `preload.c`.
/// Carries the memfd.
const CREATE: u8 = b'c';
/// Carries the socket for the answer.
const OPEN: u8 = b'o';
const UNLINK: u8 = b'u';
/// From `run`, which knows that the job has no process left.
pub const QUIT: u8 = b'q';
const MAX_REQUEST_BYTES: usize = 64;

pub struct Names {
    memfds: HashMap<Vec<u8>, OwnedFd>,
    /// The socket to the child that has the name. A child exits when its socket closes.
    moved: HashMap<Vec<u8>, Rc<OwnedFd>>,
    max_memfds: usize,
}

impl Names {
    /// Half of the descriptors are left for the sockets to children.
    pub fn new(fd_limit: u64) -> Self {
        Self { memfds: HashMap::default(), moved: HashMap::default(), max_memfds: (fd_limit / 2) as usize }
    }

    pub fn is_empty(&self) -> bool {
        self.memfds.is_empty() && self.moved.is_empty()
    }

    /// Waits for one request. Returns false if this process should exit.
    pub fn serve(&mut self, socket: &OwnedFd) -> bool {
        let (request, attached) = match receive(socket) {
            Ok(received) => received,
            // One lost request must not lose the other names.
            Err(error) => return error.kind() != io::ErrorKind::ConnectionReset,
        };
        let Some((&kind, name)) = request.split_first() else { return false };
        if let Some(child) = self.moved.get(name) {
            send(child, &[&[if kind == CREATE { UNLINK } else { kind }], name].concat(), attached.as_ref());
        }
        if kind != OPEN {
            self.moved.remove(name);
            self.memfds.remove(name);
        }
        match (kind, attached) {
            (CREATE, Some(memfd)) => {
                self.memfds.insert(name.into(), memfd);
                if self.memfds.len() >= self.max_memfds {
                    // After a failure, the next request tries again.
                    let _ = self.move_to_child();
                }
            }
            (OPEN, Some(client)) if self.memfds.contains_key(name) => send(&client, &[OPEN], self.memfds.get(name)),
            _ => {}
        }
        kind != QUIT
    }

    fn move_to_child(&mut self) -> io::Result<()> {
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        launch::fork(|| {
            launch::close([ours.as_raw_fd()], &[]);
            self.moved.clear();
            while self.serve(&theirs) {}
        })?;
        let child = Rc::new(ours);
        self.moved.extend(self.memfds.drain().map(|(name, _)| (name, child.clone())));
        Ok(())
    }
}

fn send(socket: &OwnedFd, bytes: &[u8], attached: Option<&OwnedFd>) {
    let fds = Vec::from_iter(attached.map(AsRawFd::as_raw_fd));
    let rights = [ControlMessage::ScmRights(&fds)];
    let _ = sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None);
}

fn receive(socket: &OwnedFd) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let (mut bytes, mut control) = (vec![0; MAX_REQUEST_BYTES], nix::cmsg_space!(i32));
    let mut parts = [IoSliceMut::new(&mut bytes)];
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    let (length, mut attached) = (message.bytes, None);
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = part {
            // SAFETY: the kernel has just opened these descriptors for this process.
            fds.into_iter().for_each(|fd| attached = Some(unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    bytes.truncate(length);
    Ok((bytes, attached))
}
