//! Opens the HTTP port.

use std::io::ErrorKind;

use nix::sys::socket::Backlog;
use tokio::net::TcpListener;

use crate::config::ListenAddress;

pub fn bind(address: &ListenAddress) -> Result<TcpListener, String> {
    let bind = |host: &str| std::net::TcpListener::bind(format!("{host}:{}", address.port));
    let bound = match address.host.as_str() {
        // `[::]` accepts IPv4 too. The fallback is for a node with IPv6 turned off.
        "" => bind("[::]")
            .or_else(|error| if error.kind() == ErrorKind::AddrInUse { Err(error) } else { bind("0.0.0.0") }),
        host => bind(host),
    };
    let listener = bound.and_then(|listener| {
        // A long backlog leaves room for a scrape behind a burst of other clients.
        nix::sys::socket::listen(&listener, Backlog::new(1024)?)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    });
    listener.map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => {
                "; another program has that port, so stop it or choose another with --web.listen-address"
            }
            _ => "",
        };
        format!("cannot listen on {address}: {error}{advice}")
    })
}
