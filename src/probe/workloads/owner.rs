//! Finds the pod, container, job, unit or user that a cgroup belongs to, where one may be nested in another.

use super::forms;
use crate::model::{Uid, WorkloadKind};

/// The owner of a cgroup, from the ids in its path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Pod {
        uid: String,
        container: Option<String>,
    },
    /// `user` is set for a rootless container.
    Container {
        id: String,
        user: Option<Uid>,
    },
    /// From Slurm 26.05 the path has this id in place of the job number.
    Sluid(String),
    /// The path gives the whole name.
    Named(WorkloadKind, String),
    User(Uid),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub owner: Option<Owner>,
    /// The part of the path that is the owner's own cgroup.
    pub root: String,
    /// The innermost batch job that has a number. It is the owner, or contains the owner.
    pub job: Option<Owner>,
}

impl Owner {
    fn is_numbered_job(&self) -> bool {
        matches!(self, Self::Sluid(_)) || matches!(self, Self::Named(kind, _) if kind.has_job_number())
    }

    /// The owner of this one's cgroup if that is beneath `outer`'s. `None` if the cgroup stays part of `outer`.
    fn inside(self, outer: &Self) -> Option<Self> {
        match (outer, self) {
            // A container or a user's session may run a systemd of its own.
            (_, Self::Named(WorkloadKind::Unit, _) | Self::User(_)) => None,
            (Self::Pod { uid, container: None }, Self::Container { id, .. }) => {
                Some(Self::Pod { uid: uid.clone(), container: Some(id) })
            }
            // Only the pod has a name for a container that was started inside it.
            (Self::Pod { .. }, Self::Container { .. }) => None,
            (&Self::User(user) | &Self::Container { user: Some(user), .. }, Self::Container { id, .. }) => {
                Some(Self::Container { id, user: Some(user) })
            }
            (_, inner) => Some(inner),
        }
    }
}

/// If owners are nested, the innermost counts, with the exceptions of [`Owner::inside`].
pub fn place(path: &str) -> Placement {
    let components: Vec<&str> = path.split('/').skip(1).collect();
    let mut placement = Placement::default();
    let mut end = 0;
    for (index, component) in components.iter().enumerate() {
        end += 1 + component.len();
        let owner = match (forms::owner_of(&components[..=index]), &placement.owner) {
            (Some(inner), Some(outer)) => inner.inside(outer),
            (owner, _) => owner,
        };
        if let Some(owner) = owner {
            if owner.is_numbered_job() {
                placement.job = Some(owner.clone());
            }
            (placement.owner, placement.root) = (Some(owner), path[..end].into());
        }
    }
    placement
}
