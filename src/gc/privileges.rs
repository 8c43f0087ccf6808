//! Checks whether this process may remove other users' objects. Capabilities decide that, not the user id.

use rustix::thread::CapabilitySet;

use crate::analysis::verdicts::{Object, Shape};
use crate::config::{Action, Gc};
use crate::model::Uid;

/// The capability needed to remove another user's object, and the systemd drop-in that grants it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Privilege {
    capability: CapabilitySet,
    capability_name: &'static str,
    objects: &'static str,
    drop_in: &'static str,
}

impl Privilege {
    const FILES: Self = Self {
        capability: CapabilitySet::FOWNER,
        capability_name: "CAP_FOWNER",
        objects: "files",
        drop_in: "enforce.conf",
    };
    const SYSV: Self = Self {
        capability: CapabilitySet::SYS_ADMIN,
        capability_name: "CAP_SYS_ADMIN",
        objects: "System V segments",
        drop_in: "sys-admin.conf",
    };

    pub fn to_remove(is_sysv: bool) -> Self {
        if is_sysv { Self::SYSV } else { Self::FILES }
    }

    /// The message for a removal that was denied.
    pub fn advice(self) -> String {
        let Self { objects, drop_in, .. } = self;
        format!("permission denied; under systemd, the {drop_in} drop-in allows removing other users' {objects}")
    }

    /// The message for an agent that lacks this privilege.
    pub fn problem(self) -> String {
        let Self { capability_name, objects, .. } = self;
        format!("gc.mode is \"enforce\", but without {capability_name} the agent cannot remove other users' {objects}")
    }

    /// The shell command that grants this privilege to the agent under systemd.
    pub fn command(self) -> String {
        drop_in_command(self.drop_in)
    }
}

/// The shell command that adds one of the packaged drop-ins to the service.
pub fn drop_in_command(drop_in: &str) -> String {
    let from_tarball = std::env::current_exe().is_ok_and(|binary| binary.starts_with("/usr/local"));
    let prefix = if from_tarball { "/usr/local" } else { "/usr" };
    format!(
        "mkdir -p /etc/systemd/system/shmwarden.service.d && \
         ln -s {prefix}/share/shmwarden/systemd/{drop_in} /etc/systemd/system/shmwarden.service.d/ && \
         systemctl daemon-reload && systemctl restart shmwarden"
    )
}

#[derive(Clone, Copy)]
pub struct Capabilities {
    uid: Uid,
    capabilities: CapabilitySet,
}

impl Capabilities {
    pub fn own() -> Self {
        let capabilities = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        Self { uid: rustix::process::geteuid().as_raw(), capabilities }
    }

    pub fn may_remove(self, object: &Object) -> bool {
        let needed = Privilege::to_remove(matches!(object.shape, Shape::Sysv(_)));
        object.facts.uid == self.uid || self.capabilities.contains(needed.capability)
    }

    /// The privilege that this process lacks to remove all that the policy collects. `None` without CAP_LEASE: an
    /// ordinary user cannot prove other users' orphans, and needs no privilege to collect their own.
    pub fn missing(self, settings: &Gc) -> Option<Privilege> {
        let mut collected =
            settings.rules.iter().filter(|rule| rule.action == Action::Collect).flat_map(|rule| &rule.producer.0);
        let for_sysv = collected.any(|producer| producer.eq_ignore_ascii_case("sysv")).then_some(Privilege::SYSV);
        let mut needed = [Privilege::FILES].into_iter().chain(for_sysv);
        needed
            .find(|needed| !self.capabilities.contains(needed.capability))
            .filter(|_| self.capabilities.contains(CapabilitySet::LEASE))
    }
}
