//! Decides whose view of the node an HTTP client gets.
//!
//! Where /proc hides processes, an ordinary user of the node gets their own view, as on the socket.
//! Everybody else gets root's.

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
    first_limited: Once,
}

impl HttpViewers {
    pub fn new() -> Self {
        Self { system_accounts: SystemAccounts::read(), first_limited: Once::new() }
    }

    pub fn of(&self, connection: Endpoints) -> Uid {
        let owner = socket_owner::of_client(connection);
        if owner.as_ref().is_ok_and(|&uid| self.system_accounts.contains(uid)) || !proc_hides_processes() {
            return ROOT;
        }
        let (viewer, who) = match owner {
            Ok(uid) => (uid, format!("uid {uid}")),
            Err(_) if local_addresses::contain(connection.client.ip()).is_ok_and(|is_local| !is_local) => return ROOT,
            Err(error) => (NO_USER, format!("a local client that could not be identified ({error})")),
        };
        self.first_limited.call_once(|| {
            tracing::warn!(
                "{who} gets limited metrics, because /proc is mounted with hidepid; a scraper on this node needs a \
                 system account, or a password from the web config"
            );
        });
        viewer
    }
}

/// The service and the pod have a /proc of their own, so that of pid 1 is checked too.
pub fn proc_hides_processes() -> bool {
    let has_hidepid = |mounts: Vec<u8>| String::from_utf8_lossy(&mounts).lines().any(is_proc_with_hidepid);
    ["/proc/1/mounts", "/proc/self/mounts"].iter().any(|path| fs::read(path).map_or(true, has_hidepid))
}

/// The kernel prints the option only while it is on.
fn is_proc_with_hidepid(mount: &str) -> bool {
    let options = mount.split_once(' ').and_then(|(_, rest)| rest.strip_prefix("/proc proc "));
    options.is_some_and(|options| options.contains("hidepid="))
}
