//! Tracks the open connections, and chooses which to close when descriptors or memory run short.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use hyper::body::Bytes;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, watch};
use tokio::task::AbortHandle;

use super::Endpoints;
use crate::model::Uid;

/// Far more than a node has scrapers, and a small part of the usual 1,024 descriptors.
const MAX_CONNECTIONS: u64 = 128;

/// The memory for all responses that clients have not read yet. Without this limit, every connection could hold a
/// whole scrape, whose size depends on the config and on names that users choose.
const MAX_UNSENT_BYTES: usize = 16 << 20;

/// A connection without a request for this long is probably not in the middle of a scrape.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// The other end of one connection.
pub struct Client {
    pub endpoints: Endpoints,
    /// 127.0.0.1 for every loopback address.
    pub address: IpAddr,
    local_user: Option<Uid>,
    /// Has one permit, which all connections of this origin share. See
    /// [`crate::export::web_config::PasswordChecker::admit`].
    pub login_turn: Arc<Semaphore>,
    /// When the client connected, or last sent a request.
    pub last_active: watch::Sender<Instant>,
    /// The response that is being sent. hyper owns it, and drops it when done.
    unsent: Mutex<Weak<[u8]>>,
}

impl Client {
    /// An origin is an address and, for a local client, a uid. Limits are shared fairly among origins.
    fn origin(&self) -> (IpAddr, Option<Uid>) {
        (self.address, self.local_user)
    }

    fn unsent_bytes(&self) -> usize {
        lock(&self.unsent).upgrade().map_or(0, |response| response.len())
    }
}

struct Connection {
    client: Arc<Client>,
    task: AbortHandle,
}

#[derive(Default)]
pub struct ConnectionTable(Mutex<Vec<Connection>>);

impl ConnectionTable {
    /// Makes room for a connection, and spawns the task that serves it.
    pub fn admit<F>(&self, endpoints: Endpoints, local_user: Option<Uid>, serve: impl FnOnce(Arc<Client>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        // A local user can connect from any of 127.0.0.0/8.
        let address = endpoints.client.ip().to_canonical();
        let address = if address.is_loopback() { Ipv4Addr::LOCALHOST.into() } else { address };
        let mut connections = self.lock_open();
        while connections.len() >= capacity() && close_one(&mut connections, |_| true) {}
        let same_origin = connections
            .iter()
            .map(|connection| &connection.client)
            .find(|other| other.origin() == (address, local_user));
        let client = Arc::new(Client {
            endpoints,
            address,
            local_user,
            login_turn: same_origin.map_or_else(|| Arc::new(Semaphore::new(1)), |other| other.login_turn.clone()),
            last_active: watch::Sender::new(Instant::now()),
            unsent: Mutex::new(Weak::<[u8; 0]>::new()),
        });
        let task = tokio::spawn(serve(client.clone())).abort_handle();
        connections.push(Connection { client, task });
    }

    /// Counts `response` against [`MAX_UNSENT_BYTES`] until it is sent. Closes other connections to make room.
    pub fn track_unsent(&self, client: &Client, response: Vec<u8>) -> Bytes {
        let response: Arc<[u8]> = response.into();
        let mut connections = self.lock_open();
        let unsent = |all: &[Connection]| all.iter().map(|connection| connection.client.unsent_bytes()).sum::<usize>();
        while unsent(&connections) + response.len() > MAX_UNSENT_BYTES
            && close_one(&mut connections, |other| other.unsent_bytes() > 0 && !std::ptr::eq(other, client))
        {}
        *lock(&client.unsent) = Arc::downgrade(&response);
        Bytes::from_owner(response)
    }

    /// Closes idle connections, to free their descriptors.
    pub fn close_idle(&self) {
        let mut connections = self.lock_open();
        while close_one(&mut connections, |client| client.last_active.borrow().elapsed() > IDLE_AFTER) {}
    }

    fn lock_open(&self) -> MutexGuard<'_, Vec<Connection>> {
        let mut connections = lock(&self.0);
        connections.retain(|connection| !connection.task.is_finished());
        connections
    }
}

/// Most of the agent's descriptors are left for the scan.
fn capacity() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |limit| MAX_CONNECTIONS.min(limit / 4)) as usize
}

/// Finds the origin with the most candidates, and closes the one idle longest. Returns false if there is none.
fn close_one(connections: &mut Vec<Connection>, is_candidate: impl Fn(&Client) -> bool) -> bool {
    let clients = connections.iter().map(|connection| &connection.client).enumerate();
    let candidates: Vec<_> = clients.filter(|(_, client)| is_candidate(client)).collect();
    let connections_of = |origin| candidates.iter().filter(|(_, client)| client.origin() == origin).count();
    let chosen = candidates
        .iter()
        .max_by_key(|(_, client)| (connections_of(client.origin()), Reverse(*client.last_active.borrow())));
    let Some(&(index, _)) = chosen else { return false };
    connections.swap_remove(index).task.abort();
    true
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
