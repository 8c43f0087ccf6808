//! Opens the HTTP ports, or takes them from systemd.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket};

use crate::config::ListenAddress;

/// A long backlog leaves room for a scrape behind a burst of other clients.
const BACKLOG: u32 = 1024;

/// An address that another one covers, as `:9100` covers `127.0.0.1:9100`, gets no listener of its own.
pub fn bind_all(addresses: &[ListenAddress]) -> Result<Vec<TcpListener>, String> {
    let mut widest_first = Vec::from_iter(addresses);
    widest_first.sort_by_key(|address| (!is_every_address(address), address.host != "0.0.0.0"));
    let mut listeners = Vec::new();
    for address in widest_first {
        bind(address, &mut listeners).map_err(|error| {
            let advice = "; another program has that port, so stop it or choose another with --web.listen-address";
            format!("cannot listen on {address}: {error}{}", if is_in_use(&error) { advice } else { "" })
        })?;
    }
    Ok(listeners)
}

fn is_every_address(address: &ListenAddress) -> bool {
    address.host.is_empty() || address.host.trim_matches(['[', ']']).parse() == Ok(Ipv6Addr::UNSPECIFIED)
}

fn is_in_use(error: &io::Error) -> bool {
    error.kind() == ErrorKind::AddrInUse
}

/// A host name gives a listener for each of its addresses that this node has, since a client may use any of them.
fn bind(address: &ListenAddress, listeners: &mut Vec<TcpListener>) -> io::Result<()> {
    let mut add = |wanted: SocketAddr| {
        if !listeners.iter().flat_map(TcpListener::local_addr).any(|open| covers(open, wanted)) {
            listeners.push(listen(wanted)?);
        }
        Ok(())
    };
    if is_every_address(address) {
        return match add((Ipv6Addr::UNSPECIFIED, address.port).into()) {
            // The node has IPv6 turned off.
            Err(error) if !is_in_use(&error) => add((Ipv4Addr::UNSPECIFIED, address.port).into()),
            result => result,
        };
    }
    let (mut is_served, mut first_error) = (false, None);
    for result in (address.host.trim_matches(['[', ']']), address.port).to_socket_addrs()?.map(add) {
        match result {
            Ok(()) => is_served = true,
            Err(error) if is_in_use(&error) => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.filter(|_| !is_served).map_or(Ok(()), Err)
}

fn covers(open: SocketAddr, wanted: SocketAddr) -> bool {
    open == wanted || open.port() == wanted.port() && open.ip().is_unspecified() && (open.is_ipv6() || wanted.is_ipv4())
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        // `[::]` accepts IPv4 too, whatever the sysctl net.ipv6.bindv6only says.
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Fails unless each socket is a listening TCP socket.
pub fn adopt_all(sockets: Vec<OwnedFd>) -> Result<Vec<TcpListener>, String> {
    let adopt = |socket: OwnedFd| {
        let is_listening = getsockopt(&socket, sockopt::AcceptConn) == Ok(true);
        let listener = std::net::TcpListener::from(socket);
        // Only an IP socket has such an address.
        if !is_listening || listener.local_addr().is_err() {
            return Err(io::Error::other(
                "it is not a listening TCP socket; the socket unit needs ListenStream= with a port, and Accept=no",
            ));
        }
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    let numbered = sockets.into_iter().zip(1..);
    numbered
        .map(|(socket, number)| {
            adopt(socket).map_err(|error| format!("cannot use socket {number} from systemd: {error}"))
        })
        .collect()
}
