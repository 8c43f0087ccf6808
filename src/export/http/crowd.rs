//! The open connections, and which of them gives way when descriptors or memory run short.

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

const MAX_CONNECTIONS: u64 = 128;

/// The most that answers may take while they wait for clients to read them.
const MAX_UNSENT_BYTES: usize = 16 << 20;

/// A connection without a request for this long is probably not in the middle of a scrape.
const IDLE: Duration = Duration::from_secs(2);

/// The other end of one connection.
pub struct Client {
    pub endpoints: Endpoints,
    /// The same for all of loopback.
    pub address: IpAddr,
    local_user: Option<Uid>,
    /// One permit, shared by the connections of this origin.
    pub login_turn: Arc<Semaphore>,
    /// When it connected, and then when it last sent a request.
    pub active: watch::Sender<Instant>,
    unsent: Mutex<Weak<[u8]>>,
}

impl Client {
    /// Connections of one origin share its part of each limit. The node's users all have one address.
    fn origin(&self) -> (IpAddr, Option<Uid>) {
        (self.address, self.local_user)
    }

    fn unsent_bytes(&self) -> usize {
        lock(&self.unsent).upgrade().map_or(0, |answer| answer.len())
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
        let mut connections = self.open();
        while connections.len() >= capacity() && close_one(&mut connections, |_| true) {}
        let neighbour = connections
            .iter()
            .map(|connection| &connection.client)
            .find(|other| other.origin() == (address, local_user));
        let client = Arc::new(Client {
            endpoints,
            address,
            local_user,
            login_turn: neighbour.map_or_else(|| Arc::new(Semaphore::new(1)), |other| other.login_turn.clone()),
            active: watch::Sender::new(Instant::now()),
            unsent: Mutex::new(Weak::<[u8; 0]>::new()),
        });
        let task = tokio::spawn(serve(client.clone())).abort_handle();
        connections.push(Connection { client, task });
    }

    /// Counts `answer` against the memory of all answers until it is sent, and makes room for it.
    pub fn hold(&self, client: &Client, answer: Vec<u8>) -> Bytes {
        let answer: Arc<[u8]> = answer.into();
        let mut connections = self.open();
        let unsent = |all: &[Connection]| all.iter().map(|one| one.client.unsent_bytes()).sum::<usize>();
        while unsent(&connections) + answer.len() > MAX_UNSENT_BYTES
            && close_one(&mut connections, |other| other.unsent_bytes() > 0 && !std::ptr::eq(other, client))
        {}
        *lock(&client.unsent) = Arc::downgrade(&answer);
        Bytes::from_owner(answer)
    }

    /// Gives back the descriptors that can be spared.
    pub fn close_idle(&self) {
        let mut connections = self.open();
        while close_one(&mut connections, |client| client.active.borrow().elapsed() > IDLE) {}
    }

    fn open(&self) -> MutexGuard<'_, Vec<Connection>> {
        let mut connections = lock(&self.0);
        connections.retain(|connection| !connection.task.is_finished());
        connections
    }
}

/// Most of the agent's descriptors are left for the scan.
fn capacity() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |limit| MAX_CONNECTIONS.min(limit / 4)) as usize
}

/// Closes the longest idle candidate of the origin that has the most. False if there is none.
fn close_one(connections: &mut Vec<Connection>, is_candidate: impl Fn(&Client) -> bool) -> bool {
    let clients = connections.iter().map(|connection| &connection.client).enumerate();
    let candidates: Vec<_> = clients.filter(|(_, client)| is_candidate(client)).collect();
    let from = |origin| candidates.iter().filter(|(_, client)| client.origin() == origin).count();
    let chosen = candidates.iter().max_by_key(|(_, client)| (from(client.origin()), Reverse(*client.active.borrow())));
    let Some(&(index, _)) = chosen else { return false };
    connections.swap_remove(index).task.abort();
    true
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
