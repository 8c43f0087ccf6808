//! Decides which owner a process belongs to, from its cgroups, its PID namespace and its user.

use std::sync::Arc;

use super::owner::Owner;
use super::placement::{Placement, place};
use crate::model::{Uid, WorkloadKind};

pub struct Membership {
    pub owner: Owner,
    /// See [`Placement::job`].
    pub job: Option<Owner>,
    /// The owner's top cgroup in the memory hierarchy.
    pub own_cgroup: Option<Arc<str>>,
    /// The process's cgroup in the memory hierarchy.
    pub cgroup: Arc<str>,
    /// Only the freezer hierarchy names the job, so the job shares its memory cgroup with others.
    pub by_freezer: bool,
}

impl Membership {
    /// `nested` is the process's PID namespace, if that is not shmwarden's.
    pub fn new(path: &str, freezer_path: Option<&str>, uid: Uid, nested: Option<u32>) -> Self {
        let placement = place(path);
        // On cgroup v1, Slurm tracks every job with the freezer, and uses the memory controller only if configured to.
        if placement.job.is_none()
            && let Some(Placement { owner: Some(owner), job: job @ Some(_), .. }) = freezer_path.map(place)
        {
            return Self { owner, job, own_cgroup: None, cgroup: path.into(), by_freezer: true };
        }
        let (owner, own_cgroup) = match (placement.owner, nested) {
            (Some(owner), _) => (owner, &*placement.root),
            (None, Some(namespace)) => (Owner::Named(WorkloadKind::Container, format!("pidns-{namespace}")), path),
            (None, None) if path != "/" => (Owner::Named(WorkloadKind::Cgroup, path.into()), path),
            (None, None) => (Owner::User(uid), "/"),
        };
        let own_cgroup = (own_cgroup != "/").then(|| own_cgroup.into());
        Self { owner, job: placement.job, own_cgroup, cgroup: path.into(), by_freezer: false }
    }
}
