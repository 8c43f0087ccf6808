//! Asks the kernel who owns the client's end of a TCP connection. See sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use crate::export::http::Endpoints;
use crate::model::Uid;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;

/// Of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// Offsets in `struct inet_diag_msg`.
const STATE: usize = 1;
const UID: usize = 64;
const INODE: usize = 68;

/// One lookup in a hash table, however many sockets the node has. It finds only a socket that is
/// open, and in the agent's network namespace.
pub fn of_client(connection: Endpoints) -> io::Result<Uid> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let netlink = socket::socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkSockDiag)?;
    // The kernel has answered by the time that this returns.
    socket::send(netlink.as_raw_fd(), &request(connection), MsgFlags::empty())?;
    let mut reply = [0; 512];
    let length = socket::recv(netlink.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    owner_in(&reply[..length]).ok_or_else(|| io::Error::other("sock_diag shows no open socket of it"))
}

/// `struct nlmsghdr`, followed by `struct inet_diag_req_v2`.
fn request(Endpoints { client, server }: Endpoints) -> Vec<u8> {
    let family = if client.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let interface = match client {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    };
    let (all_states, any_cookie) = ([0xff; 4], [0xff; 8]);
    let body = [
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &all_states,
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &address_field(client.ip()),
        &address_field(server.ip()),
        &interface.to_ne_bytes(),
        &any_cookie,
    ]
    .concat();
    let (length, flags, sequence_and_port) = ((HEADER_BYTES + body.len()) as u32, libc::NLM_F_REQUEST as u16, [0; 8]);
    [&length.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port, &body]
        .concat()
}

fn address_field(address: IpAddr) -> [u8; 16] {
    match address.to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn owner_in(reply: &[u8]) -> Option<Uid> {
    let (header, message) = reply.split_at_checked(HEADER_BYTES)?;
    let number = |offset: usize| Some(u32::from_ne_bytes(*message.get(offset..)?.first_chunk()?));
    let is_socket = header[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    // Without a match the kernel gives a listener on the client's port. A closed socket has no
    // inode, and reads as root's.
    (is_socket && *message.get(STATE)? != TCP_LISTEN && number(INODE)? != 0).then_some(number(UID)?)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connection_has_an_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        assert_eq!(of_client(Endpoints { client, server }).unwrap(), rustix::process::geteuid().as_raw());

        let from_a_listeners_port = Endpoints { client: server, server: "127.0.0.1:1".parse().unwrap() };
        assert!(of_client(from_a_listeners_port).is_err());

        drop(stream);
        // A child that another test has forked holds the socket until it calls exec.
        let closed = (0..6000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            of_client(Endpoints { client, server }).is_err()
        });
        assert!(closed);
    }
}
