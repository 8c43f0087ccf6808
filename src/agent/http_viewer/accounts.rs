//! Distinguishes system accounts from people's accounts.

use std::fs;
use std::path::Path;

use crate::model::Uid;

const DEFAULT_UID_MIN: Uid = 1000;
const NOBODY: Uid = 65534;

pub struct SystemAccounts {
    uid_min: Uid,
    /// In a user namespace, every unmapped user appears as `nobody`.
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

    /// Includes root and the agent's own user. Also includes `nobody`, the user of Prometheus's container image.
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

/// Checks for systemd's lock file. The uid range is not enough, since LDAP can assign those uids to people.
fn is_dynamic_user(uid: Uid) -> bool {
    Path::new(&format!("/run/systemd/dynamic-uid/{uid}")).exists()
}
