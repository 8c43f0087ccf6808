//! Decides which user's view of the node an HTTP client gets.
//!
//! If /proc hides processes, an ordinary local user gets their own view, as on the socket. Every other client gets
//! root's view.

mod accounts;
mod local_addresses;
pub mod socket_owner;

use std::fs;
use std::sync::Once;

use crate::export::http::Endpoints;
use crate::export::visibility::{NO_USER, ROOT};
use crate::model::Uid;
use accounts::SystemAccounts;

pub struct HttpViewers {
    system_accounts: SystemAccounts,
    limited_warning: Once,
}

impl HttpViewers {
    pub fn new() -> Self {
        Self { system_accounts: SystemAccounts::read(), limited_warning: Once::new() }
    }

    pub fn viewer(&self, connection: Endpoints) -> Uid {
        let owner = socket_owner::of_client(connection);
        if owner.as_ref().is_ok_and(|&uid| self.system_accounts.contains(uid)) || !proc_hides_processes() {
            return ROOT;
        }
        let (viewer, client) = match owner {
            Ok(uid) => (uid, format!("uid {uid}")),
            Err(_) if is_from_another_machine(connection) => return ROOT,
            Err(error) => (NO_USER, format!("a local client that could not be identified ({error})")),
        };
        self.limited_warning.call_once(|| {
            tracing::warn!(
                "{client} gets limited metrics, because /proc is mounted with hidepid; a scraper on this node needs a \
                 system account, or a password from the web config"
            );
        });
        viewer
    }
}

/// A socket from systemd can be in a network namespace whose routes the agent cannot read. The connection's own
/// addresses then still show a local client.
fn is_from_another_machine(Endpoints { client, server }: Endpoints) -> bool {
    let (client, server) = (client.ip().to_canonical(), server.ip().to_canonical());
    let is_surely_local = client == server || client.is_loopback() || server.is_loopback();
    !is_surely_local && local_addresses::is_local(client).is_ok_and(|is_local| !is_local)
}

/// Also checks the /proc of pid 1, since the systemd service and the pod mount their own.
pub fn proc_hides_processes() -> bool {
    let has_hidepid = |mounts: Vec<u8>| String::from_utf8_lossy(&mounts).lines().any(is_proc_with_hidepid);
    ["/proc/1/mounts", "/proc/self/mounts"].iter().any(|path| fs::read(path).map_or(true, has_hidepid))
}

/// The kernel prints the option only while it is on.
fn is_proc_with_hidepid(mount: &str) -> bool {
    let options = mount.split_once(' ').and_then(|(_, rest)| rest.strip_prefix("/proc proc "));
    options.is_some_and(|options| options.contains("hidepid="))
}
