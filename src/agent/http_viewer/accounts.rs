//! Tells the accounts of services from those of people.

use std::fs;
use std::path::Path;

use crate::model::Uid;

const DEFAULT_UID_MIN: Uid = 1000;
const NOBODY: Uid = 65534;

pub struct SystemAccounts {
    uid_min: Uid,
    /// In a user namespace, every user that it does not map looks like `nobody`.
    all_uids_are_mapped: bool,
}

impl SystemAccounts {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self {
            uid_min: uid_min(&read("/etc/login.defs")).unwrap_or(DEFAULT_UID_MIN),
            all_uids_are_mapped: read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]),
        }
    }

    /// Root and the agent's own user are among them. Prometheus's container image runs as `nobody`.
    pub fn contains(&self, uid: Uid) -> bool {
        if uid == NOBODY {
            return self.all_uids_are_mapped;
        }
        uid < self.uid_min.max(1) || uid == rustix::process::geteuid().as_raw() || is_dynamic_user(uid)
    }
}

fn uid_min(login_defs: &str) -> Option<Uid> {
    login_defs.lines().rev().find_map(|line| line.trim().strip_prefix("UID_MIN")?.trim().parse().ok())
}

/// systemd's lock file is the evidence. Its range of uids is not, since LDAP gives those to people too.
fn is_dynamic_user(uid: Uid) -> bool {
    Path::new(&format!("/run/systemd/dynamic-uid/{uid}")).exists()
}
