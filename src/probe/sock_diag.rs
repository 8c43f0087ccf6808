//! Asks the kernel about one socket of this network namespace. See sock_diag(7).

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// The size of `struct unix_diag_msg`. Attributes follow it.
const UNIX_MESSAGE_BYTES: usize = 16;
const UDIAG_SHOW_PEER: u32 = 4;
const UNIX_DIAG_PEER: u16 = 2;

pub const ALL_STATES: [u8; 4] = [0xff; 4];
pub const ANY_COOKIE: [u8; 8] = [0xff; 8];

pub struct SockDiag(OwnedFd);

impl SockDiag {
    pub fn open() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Self(socket::socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkSockDiag)?))
    }

    /// Sends a request for one socket, and returns the answer without its header.
    pub fn query(&self, request: &[&[u8]]) -> io::Result<Vec<u8>> {
        let body = request.concat();
        let (length, flags, sequence_and_port) =
            ((HEADER_BYTES + body.len()) as u32, libc::NLM_F_REQUEST as u16, [0; 8]);
        let kind = SOCK_DIAG_BY_FAMILY.to_ne_bytes();
        let message = [&length.to_ne_bytes()[..], &kind, &flags.to_ne_bytes(), &sequence_and_port, &body].concat();
        // The kernel queues its answer before `send` returns.
        socket::send(self.0.as_raw_fd(), &message, MsgFlags::empty())?;
        let mut reply = [0; 512];
        let length = socket::recv(self.0.as_raw_fd(), &mut reply, MsgFlags::empty())?;
        match reply[..length].split_at_checked(HEADER_BYTES) {
            Some((header, answer)) if header[4..6] == kind => Ok(answer.to_vec()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// The inode of the other end of a Unix socket, or 0 if it has none.
    pub fn unix_peer(&self, inode: u64) -> io::Result<u64> {
        let (family, inode) = ([libc::AF_UNIX as u8, 0, 0, 0], u32::try_from(inode).map_err(io::Error::other)?);
        let answer =
            self.query(&[&family, &ALL_STATES, &inode.to_ne_bytes(), &UDIAG_SHOW_PEER.to_ne_bytes(), &ANY_COOKIE])?;
        // Every attribute of this answer is 8 bytes long with its padding.
        let (attributes, _) = answer.get(UNIX_MESSAGE_BYTES..).unwrap_or_default().as_chunks::<8>();
        let peer = attributes.iter().find(|attribute| attribute[2..4] == UNIX_DIAG_PEER.to_ne_bytes());
        Ok(peer.map_or(0, |&[.., a, b, c, d]| u32::from_ne_bytes([a, b, c, d]).into()))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixDatagram, UnixStream};

    use super::*;

    #[test]
    fn a_socket_has_its_peer_and_other_files_are_not_found() {
        let inode = |file: &dyn std::os::fd::AsFd| rustix::fs::fstat(file).unwrap().st_ino;
        let (sock_diag, (one, other)) = (SockDiag::open().unwrap(), UnixStream::pair().unwrap());
        assert_eq!(sock_diag.unix_peer(inode(&one)).unwrap(), inode(&other));
        assert_eq!(sock_diag.unix_peer(inode(&UnixDatagram::unbound().unwrap())).unwrap(), 0);
        assert!(sock_diag.unix_peer(inode(&sock_diag.0)).is_err());
    }
}
