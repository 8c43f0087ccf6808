//! Parses a cgroup's path to find the pod, container, job, unit or user that it belongs to.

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
    /// From Slurm 26.05 the path has an id in place of the job number.
    SlurmId(String),
    /// The path gives the whole name.
    Named(WorkloadKind, String),
    User(Uid),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement<'a> {
    pub owner: Option<Owner>,
    /// The part of the path that is the owner's own cgroup.
    pub root: &'a str,
    /// The batch job that the cgroup belongs to.
    pub job: Option<String>,
}

/// If owners are nested, the innermost pod, container or job counts. A systemd unit inside one of those, or
/// inside a user's session, is not an owner.
pub fn place(path: &str) -> Placement<'_> {
    let mut placement = Placement::default();
    let mut above: Vec<&str> = Vec::new();
    let mut end = 0;
    for component in path.split('/').skip(1) {
        end += 1 + component.len();
        let owner = pod(component)
            .or_else(|| container(component, placement.owner.as_ref()))
            .or_else(|| job(component, &above))
            .or_else(|| unit_or_user(component).filter(|_| placement.owner.is_none()));
        if let Some(owner) = owner {
            if let Owner::Named(WorkloadKind::Slurm | WorkloadKind::Pbs | WorkloadKind::Lsf, job) = &owner {
                placement.job = Some(job.clone());
            }
            (placement.owner, placement.root) = (Some(owner), &path[..end]);
        }
        above.push(component);
    }
    placement
}

pub fn is_container_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn pod(component: &str) -> Option<Owner> {
    // With mismatched cgroup drivers, the pod and the container share one path component.
    let mut parts = component.split(':');
    let name = parts.next()?;
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => name.strip_prefix("pod")?.to_owned(),
    };
    let digits = uid.replace('-', "");
    (digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| Owner::Pod { uid, container: parts.next_back().filter(|id| is_container_id(id)).map(Into::into) })
}

fn container(component: &str, outer: Option<&Owner>) -> Option<Owner> {
    if let Some(name) = component.strip_prefix("lxc.payload.") {
        return Some(Owner::Named(WorkloadKind::Container, name.into()));
    }
    let name = component.strip_suffix(".scope").unwrap_or(component);
    let (runtime, id) = name.rsplit_once(['-', ':']).unwrap_or(("", name));
    // conmon watches a container from outside it.
    if !is_container_id(id) || runtime.ends_with("conmon") {
        return None;
    }
    Some(match outer {
        Some(Owner::Pod { uid, container }) => {
            Owner::Pod { uid: uid.clone(), container: Some(container.clone().unwrap_or_else(|| id.into())) }
        }
        Some(&Owner::User(user) | &Owner::Container { user: Some(user), .. }) => {
            Owner::Container { id: id.into(), user: Some(user) }
        }
        _ => Owner::Container { id: id.into(), user: None },
    })
}

fn job(component: &str, above: &[&str]) -> Option<Owner> {
    let named = |kind, name: &str| Some(Owner::Named(kind, name.into()));
    let number = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let slurm_job = || named(WorkloadKind::Slurm, component.strip_prefix("job_").filter(number)?);
    match above {
        [.., slurm, user] if slurm.starts_with("slurm") && user.starts_with("uid_") => slurm_job(),
        [.., scope] if scope.ends_with("slurmstepd.scope") && component != "system" => {
            slurm_job().or_else(|| Some(Owner::SlurmId(component.into())))
        }
        [.., "pbs_jobs.service" | "pbspro.service", "jobid"] | [.., "torque"] => named(WorkloadKind::Pbs, component),
        [.., "lsf", _] => named(WorkloadKind::Lsf, component.strip_prefix("job.")?.split('.').next()?),
        [.., "lxc"] => named(WorkloadKind::Container, component),
        _ => None,
    }
}

fn unit_or_user(component: &str) -> Option<Owner> {
    if let Some(uid) = component.strip_prefix("user-").and_then(|rest| rest.strip_suffix(".slice")?.parse().ok()) {
        return Some(Owner::User(uid));
    }
    let is_unit = [".service", ".scope", ".socket", ".mount", ".swap"].iter().any(|suffix| component.ends_with(suffix));
    is_unit.then(|| Owner::Named(WorkloadKind::Unit, component.replace("\\x2d", "-")))
}

#[cfg(test)]
mod tests {
    use WorkloadKind::{Container, Lsf, Pbs, Slurm, Unit};

    use super::*;

    const UID: &str = "0f9c1a52-7d1e-4b6a-9a34-5c2e8d7b1f60";

    /// `|` marks where the owner's own cgroup ends.
    #[track_caller]
    fn check(pattern: &str, expected: Owner) {
        let full = pattern
            .replace("U_ID", &UID.replace('-', "_"))
            .replace("UID", UID)
            .replace("OUTER", &"0".repeat(64))
            .replace("ID", &id());
        let path = full.replace('|', "");
        let placement = place(&path);
        assert_eq!((placement.owner, placement.root), (Some(expected), full.split('|').next().unwrap()), "{pattern}");
    }

    fn id() -> String {
        "c3".repeat(32)
    }

    #[test]
    fn containers() {
        for path in [
            "/docker/ID",
            "/system.slice/docker-ID.scope|/container",
            "/system.slice/docker-ID.scope|/system.slice/sshd.service",
            "/machine.slice/libpod-ID.scope",
            "/libpod_parent/libpod-ID",
            "/system.slice/web.service/libpod-payload-ID",
            "/../docker-ID.scope",
        ] {
            check(path, Owner::Container { id: id(), user: None });
        }
        check(
            "/user.slice/user-7.slice/user@7.service/user.slice/libpod-ID.scope",
            Owner::Container { id: id(), user: Some(7) },
        );
        check("/machine.slice/libpod-conmon-ID.scope", Owner::Named(Unit, format!("libpod-conmon-{}.scope", id())));
        check("/lxc/db|/init.scope", Owner::Named(Container, "db".into()));
        check("/lxc.payload.db", Owner::Named(Container, "db".into()));
    }

    #[test]
    fn pods() {
        for path in [
            "/kubepods/podUID/ID",
            "/kubepods/burstable/podUID/crio-ID",
            "/kubepods/besteffort/podUID/ID|/system.slice/a.service",
            "/kubepods.slice/kubepods-podU_ID.slice/docker-ID.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice/cri-containerd-ID.scope",
            "/system.slice/containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:ID",
            "/system.slice/docker-OUTER.scope/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podU_ID.slice/cri-containerd-ID.scope",
            "/../../podUID/ID",
        ] {
            check(path, Owner::Pod { uid: UID.into(), container: Some(id()) });
        }
        check("/kubepods/podUID|/crio-conmon-ID", Owner::Pod { uid: UID.into(), container: None });
        let static_uid = UID.replace('-', "");
        check(&format!("/kubepods/pod{static_uid}/ID"), Owner::Pod { uid: static_uid, container: Some(id()) });
    }

    #[test]
    fn batch_jobs() {
        for path in [
            "/slurm/uid_7/job_81234|/step_0/task_1",
            "/slurm_gpu3/uid_7/job_81234|/step_batch",
            "/system.slice/slurmstepd.scope/job_81234|/step_0/user/task_0",
            "/system.slice/gpu3_slurmstepd.scope/job_81234|/step_0/slurm",
        ] {
            check(path, Owner::Named(Slurm, "81234".into()));
        }
        check("/system.slice/slurmstepd.scope|/system", Owner::Named(Unit, "slurmstepd.scope".into()));
        check("/system.slice/slurmstepd.scope/sEKNKTV3WPV500|/step_0", Owner::SlurmId("sEKNKTV3WPV500".into()));
        check("/pbs_jobs.service/jobid/12.head", Owner::Named(Pbs, "12.head".into()));
        check("/torque/12.head", Owner::Named(Pbs, "12.head".into()));
        check("/lsf/main/job.42[2].311.1700000000|/leaf", Owner::Named(Lsf, "42[2]".into()));
        let inside = format!("/slurm/uid_7/job_5/step_0/libpod-{}", id());
        assert_eq!(place(&inside).job.as_deref(), Some("5"));
    }

    #[test]
    fn units_and_users() {
        check(
            "/system.slice/system-a.slice/train\\x2d1.service|/payload",
            Owner::Named(Unit, "train-1.service".into()),
        );
        check("/user.slice/user-1000.slice|/session-3.scope", Owner::User(1000));
        check("/user.slice/user-1000.slice|/user@1000.service/app.slice/a.service", Owner::User(1000));
        for path in ["", "/", "/podcast", "/../..", "/batch/job_7"] {
            assert_eq!(place(path).owner, None, "{path}");
        }
    }

    #[test]
    fn any_path_gives_a_root_that_it_starts_with() {
        let mut random = fastrand::Rng::with_seed(4);
        let id = id();
        let pieces = ["/", "/", "pod", UID, &id, ".slice", ".scope", ":", "-", "lsf", "job.", "user-", "1", "é", "lxc"];
        for _ in 0..5000 {
            let path: String =
                ["/"].into_iter().chain((0..random.usize(..12)).map(|_| random.choice(pieces).unwrap())).collect();
            assert!(path.starts_with(place(&path).root));
        }
    }
}
