//! Opens the HTTP ports, or takes them from systemd.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket};

use crate::config::ListenAddress;

/// A long backlog leaves room for a scrape behind a burst of other clients.
const BACKLOG: u32 = 1024;

pub fn bind_all(addresses: &[ListenAddress]) -> Result<Vec<TcpListener>, String> {
    let mut listeners = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        listeners.extend(bind(address).map_err(|error| {
            let earlier = addresses[..index].iter().find(|earlier| earlier.port == address.port);
            let advice = match (error.kind(), earlier) {
                (ErrorKind::AddrInUse, Some(earlier)) => format!("; if {earlier} overlaps it, give only one of them"),
                (ErrorKind::AddrInUse, None) => {
                    "; another program has that port, so stop it or choose another with --web.listen-address".into()
                }
                _ => String::new(),
            };
            format!("cannot listen on {address}: {error}{advice}")
        })?);
    }
    Ok(listeners)
}

/// A host name gives a listener for each of its addresses that this node has, since a client may use any of them.
fn bind(address: &ListenAddress) -> io::Result<Vec<TcpListener>> {
    let is_in_use = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
    let host = address.host.trim_matches(['[', ']']);
    if host.is_empty() || host.parse() == Ok(Ipv6Addr::UNSPECIFIED) {
        return match listen((Ipv6Addr::UNSPECIFIED, address.port).into()) {
            // The node has IPv6 turned off.
            Err(error) if !is_in_use(&error) => Ok(vec![listen((Ipv4Addr::UNSPECIFIED, address.port).into())?]),
            listener => Ok(vec![listener?]),
        };
    }
    let mut resolved: Vec<_> = (host, address.port).to_socket_addrs()?.collect();
    resolved.sort_unstable();
    resolved.dedup();
    let (mut listeners, mut first_error) = (Vec::new(), None);
    for result in resolved.into_iter().map(listen) {
        match result {
            Ok(listener) => listeners.push(listener),
            Err(error) if is_in_use(&error) => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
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
