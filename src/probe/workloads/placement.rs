//! Finds the pod, container, job, unit or user that a cgroup belongs to, where one may be nested in another.

use super::forms;
use super::owner::Owner;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub owner: Option<Owner>,
    /// The part of the path that is the owner's own cgroup.
    pub root: String,
    /// The innermost batch job that has a number. It is the owner, or contains the owner.
    pub job: Option<Owner>,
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
