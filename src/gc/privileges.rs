//! What this process may do to other users' objects. It goes by capability, not by user id.

use rustix::thread::CapabilitySet;

use crate::model::Uid;

#[derive(Clone, Copy)]
pub struct Rights {
    uid: Uid,
    capabilities: CapabilitySet,
}

impl Rights {
    pub fn own() -> Self {
        let capabilities = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        Self { uid: rustix::process::geteuid().as_raw(), capabilities }
    }

    pub fn may_remove_objects_of(self, owner: Uid) -> bool {
        owner == self.uid || self.capabilities.contains(CapabilitySet::FOWNER)
    }

    /// What is missing, if it can prove other users' orphans and not remove them. An ordinary user
    /// can do neither, and lacks nothing to collect their own.
    pub fn shortfall(self) -> Option<String> {
        if !self.capabilities.contains(CapabilitySet::LEASE) || self.capabilities.contains(CapabilitySet::FOWNER) {
            return None;
        }
        let from_tarball = std::env::current_exe().is_ok_and(|binary| binary.starts_with("/usr/local"));
        let prefix = if from_tarball { "/usr/local" } else { "/usr" };
        Some(format!(
            "gc.mode is \"enforce\", but without CAP_FOWNER the agent cannot remove other users' objects; under systemd, \
             run: mkdir -p /etc/systemd/system/shmwarden.service.d && \
             ln -s {prefix}/share/shmwarden/systemd/enforce.conf /etc/systemd/system/shmwarden.service.d/ && \
             systemctl daemon-reload && systemctl restart shmwarden",
        ))
    }
}
