//! Finds the servers that a process's Unix sockets are connected to.
//!
//! `sock_diag` gives a socket's peer, but only in shmwarden's own network namespace. BPF gives the peer in
//! any namespace. Without either, /proc still narrows the candidates: both ends of a connection are in the
//! client's network namespace, and the server's end has the server's address.

use std::sync::{Arc, Mutex};

use crate::model::{HashMap, HashSet, ProcessId};
use crate::probe::bpf::Iterators;
use crate::probe::proc::ProcessFolder;
use crate::probe::sock_diag::SockDiag;
use crate::probe::{lock, sys};

pub struct Peers {
    server_by_socket: HashMap<u64, ProcessId>,
    unreadable_servers: Vec<ProcessId>,
    sock_diag: Option<SockDiag>,
    iterators: Option<Arc<Iterators>>,
    namespaces: Mutex<Vec<Arc<NamespaceSockets>>>,
}

/// The inodes of the Unix sockets in one network namespace.
#[derive(Default)]
struct NamespaceSockets {
    all: HashSet<u64>,
    with_address: HashSet<u64>,
}

impl Peers {
    /// Each server comes with the inodes of its sockets, if they could be read.
    pub fn new(servers: Vec<(ProcessId, Option<Vec<u64>>)>, iterators: Option<Arc<Iterators>>) -> Self {
        let sockets = servers.iter().flat_map(|(id, sockets)| sockets.iter().flatten().map(|&inode| (inode, *id)));
        Self {
            server_by_socket: sockets.collect(),
            unreadable_servers: servers.iter().filter(|(_, sockets)| sockets.is_none()).map(|&(id, _)| id).collect(),
            sock_diag: SockDiag::open().ok(),
            iterators,
            namespaces: Mutex::default(),
        }
    }

    /// The servers that these sockets may be connected to, sorted. `None` if any server is possible.
    pub fn servers_of(&self, process: &ProcessFolder, sockets: &[(u32, u64)]) -> Option<Vec<ProcessId>> {
        let mut servers = Vec::new();
        if self.server_by_socket.is_empty() && self.unreadable_servers.is_empty() {
            return Some(servers);
        }
        let through_bpf = std::cell::LazyCell::new(|| self.iterators.as_ref()?.unix_peers(process.thread).ok());
        for &(number, socket) in sockets.iter().filter(|&&(number, _)| is_unix_socket(process, number)) {
            let peer = self.sock_diag.as_ref().and_then(|sock_diag| sock_diag.unix_peer(socket).ok());
            let peer = peer.or_else(|| through_bpf.as_ref()?.get(&socket).copied());
            let server = peer.and_then(|peer| self.server_by_socket.get(&peer));
            if server.is_some() || (peer.is_some() && self.unreadable_servers.is_empty()) {
                servers.extend(server);
                continue;
            }
            let Some(namespace) = self.namespace_of(process, socket) else {
                // The socket is in a network namespace that the process has left, or has just been closed.
                if is_unix_socket(process, number) { return None } else { continue }
            };
            for end in namespace.with_address.iter().filter(|&&end| peer.is_none_or(|peer| peer == end)) {
                match self.server_by_socket.get(end) {
                    Some(&server) => servers.push(server),
                    None => servers.extend(&self.unreadable_servers),
                }
            }
        }
        servers.sort_unstable();
        servers.dedup();
        Some(servers)
    }

    fn namespace_of(&self, process: &ProcessFolder, socket: u64) -> Option<Arc<NamespaceSockets>> {
        let known = lock(&self.namespaces).iter().find(|namespace| namespace.all.contains(&socket)).cloned();
        known.or_else(|| {
            let namespace = NamespaceSockets::parse(&sys::read_all(process, c"net/unix").ok()?);
            let namespace = namespace.all.contains(&socket).then(|| Arc::new(namespace))?;
            lock(&self.namespaces).push(namespace.clone());
            Some(namespace)
        })
    }
}

/// True when in doubt.
fn is_unix_socket(process: &ProcessFolder, descriptor: u32) -> bool {
    let (path, mut protocol) = (format!("{}/fd/{descriptor}", sys::path_of(process)), [0; 32]);
    match rustix::fs::getxattr(path, c"system.sockprotoname", &mut protocol) {
        Ok(_) => protocol.starts_with(b"UNIX"),
        Err(error) => error != rustix::io::Errno::NOENT,
    }
}

impl NamespaceSockets {
    /// An address may contain a newline, so a line that does not parse is the rest of an address.
    fn parse(table: &[u8]) -> Self {
        let mut sockets = Self::default();
        for mut fields in table.split(|&byte| byte == b'\n').map(sys::words) {
            if let Some(inode) = fields.nth(6).and_then(sys::leading_number) {
                sockets.all.insert(inode);
                sockets.with_address.extend(fields.next().map(|_| inode));
            }
        }
        sockets
    }
}
