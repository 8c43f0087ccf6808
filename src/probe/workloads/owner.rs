//! The owner of a cgroup, and what becomes of an owner inside another.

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

impl Owner {
    pub(super) fn is_numbered_job(&self) -> bool {
        matches!(self, Self::Sluid(_)) || matches!(self, Self::Named(kind, _) if kind.has_job_number())
    }

    /// The owner of this one's cgroup if that is beneath `outer`'s. `None` if the cgroup stays part of `outer`.
    pub(super) fn inside(self, outer: &Self) -> Option<Self> {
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
