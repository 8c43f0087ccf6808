//! Asks the kernel who owns the client's end of a TCP connection. See sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};

use nix::libc;

use crate::export::http::Endpoints;
use crate::model::Uid;
use crate::probe::sock_diag::{ALL_STATES, ANY_COOKIE, SockDiag};

const TCP_LISTEN: u8 = 10;

/// Offsets in `struct inet_diag_msg`.
const STATE: usize = 1;
const UID: usize = 64;
const INODE: usize = 68;

/// Costs one hash lookup in the kernel, however many sockets the node has. Finds only open sockets in the agent's
/// network namespace.
pub fn of_client(Endpoints { client, server }: Endpoints) -> io::Result<Uid> {
    let family = if client.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let interface = match client {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    };
    // `struct inet_diag_req_v2`.
    let message = SockDiag::open()?.query(&[
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &ALL_STATES,
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &address_field(client.ip()),
        &address_field(server.ip()),
        &interface.to_ne_bytes(),
        &ANY_COOKIE,
    ])?;
    owner_in(&message).ok_or_else(|| io::Error::other("sock_diag found no open socket for the client"))
}

fn address_field(address: IpAddr) -> [u8; 16] {
    match address.to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn owner_in(message: &[u8]) -> Option<Uid> {
    let number = |offset: usize| Some(u32::from_ne_bytes(*message.get(offset..)?.first_chunk()?));
    // Without an exact match, the kernel returns a listener on the client's port. A closed socket has no inode, and
    // its uid reads as 0.
    (*message.get(STATE)? != TCP_LISTEN && number(INODE)? != 0).then_some(number(UID)?)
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
