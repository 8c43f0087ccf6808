//! The names of cgroup paths. The paths are fixtures, in the forms that each program's source builds. PBS Professional
//! and LSF have no public source, so their paths follow the monitoring tools that read them.

use super::*;
use crate::model::WorkloadKind::{Cgroup, Container, Htcondor, Lsf, Pbs, Pod, Slurm, Unit, User};

const UID: &str = "0f9c1a52-7d1e-4b6a-9a34-5c2e8d7b1f60";
const SLUID_JOB: &str = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500";

/// A path, and its workload's kind, name and `hpc_job`. In the path, `|` ends the workload's own cgroup.
type Row<'a> = (&'a str, WorkloadKind, &'a str, &'a str);

/// A node on which Docker knows the container `{id}` as `web`, and the kubelet knows it as `main` in `vision/train-7`.
fn node() -> (tempfile::TempDir, Workloads) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in [
        ("docker/containers/{id}/config.v2.json", r#"{"Name": "/web"}"#),
        ("var/log/pods/vision_train-7_{uid}/x", ""),
        ("var/log/containers/train-7_vision_main-{id}.log", ""),
    ] {
        let path = root.path().join(expand(path));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let mut workloads = Workloads::new(vec!["/docker".into()]);
    workloads.files.root = root.path().into();
    (root, workloads)
}

fn expand(pattern: &str) -> String {
    pattern
        .replace("{pod}", "/kubepods.slice/kubepods-pod{u_id}.slice/cri-containerd-{id}.scope")
        .replace("{condor}", "_var_lib_condor_execute")
        .replace("{u_id}", &UID.replace('-', "_"))
        .replace("{uid}", UID)
        .replace("{id}", &"c3".repeat(32))
        .replace("{other}", &"0".repeat(64))
}

fn workload_of(workloads: &mut Workloads, pattern: &str, freezer: Option<&str>) -> (Arc<WorkloadId>, Members) {
    workloads.of_cgroup(&expand(pattern).replace('|', ""), freezer, 4_000_000, None)
}

#[track_caller]
fn check(rows: &[Row]) {
    let (_root, mut workloads) = node();
    for &(pattern, kind, name, hpc_job) in rows {
        let (id, members) = workload_of(&mut workloads, pattern, None);
        assert_eq!((id.kind, &*id.name, &*id.hpc_job), (kind, &*expand(name), hpc_job), "{pattern}");
        let own = members.own_cgroups.iter().map(|path| &**path).collect::<Vec<_>>();
        assert_eq!(own, [expand(pattern).split('|').next().unwrap()], "{pattern}");
    }
}

#[test]
fn containers() {
    check(&[
        ("/docker/{id}", Container, "web", ""),
        ("/system.slice/docker-{id}.scope|/container", Container, "web", ""),
        ("/system.slice/docker-{id}.scope|/system.slice/sshd.service", Container, "web", ""),
        ("/system.slice/docker-{other}.scope/docker/{id}", Container, "web", ""),
        ("/system.slice/containerd.service/system.slice:docker:{id}", Container, "web", ""),
        ("/machine.slice/libpod-{id}.scope", Container, "web", ""),
        ("/libpod_parent/libpod-{id}", Container, "web", ""),
        ("/system.slice/web.service/libpod-payload-{id}", Container, "web", ""),
        ("/../docker-{id}.scope", Container, "web", ""),
        ("/docker/{other}", Container, "000000000000", ""),
        ("/machine.slice/libpod-conmon-{id}.scope", Unit, "libpod-conmon-{id}.scope", ""),
        ("/lxc/db|/init.scope", Container, "db", ""),
        ("/lxc.payload.db|/user.slice/user-7.slice", Container, "db", ""),
    ]);
    let rootless = placement::place(&expand("/user.slice/user-7.slice/user@7.service/user.slice/libpod-{id}.scope"));
    assert_eq!(rootless.owner, Some(Owner::Container { id: expand("{id}"), user: Some(7) }));
}

#[test]
fn pods() {
    let (_root, mut workloads) = node();
    for path in [
        "/kubepods/pod{uid}/{id}",
        "/kubepods/burstable/pod{uid}/crio-{id}",
        "/kubepods/besteffort/pod{uid}/{id}|/system.slice/a.service",
        "/kubepods.slice/kubepods-pod{u_id}.slice/docker-{id}.scope",
        "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{u_id}.slice/crio-{id}.scope|/container",
        "/system.slice/containerd.service/kubepods-burstable-pod{u_id}.slice:cri-containerd:{id}",
        "/../../pod{uid}/{id}",
        // kind, and Docker in a pod.
        "/system.slice/docker-{other}.scope/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{u_id}.slice/cri-containerd-{id}.scope",
        "{pod}|/docker/{other}",
    ] {
        check(&[(path, Pod, "vision/train-7", "")]);
        assert_eq!(workload_of(&mut workloads, path, None).0.container, "main", "{path}");
    }
    let static_uid = UID.replace('-', "");
    check(&[
        ("/kubepods/pod{uid}|/crio-conmon-{id}", Pod, "vision/train-7", ""),
        (&format!("/kubepods/pod{static_uid}/{{id}}"), Pod, &static_uid, ""),
    ]);
}

#[test]
fn slurm() {
    check(&[
        ("/slurm/uid_7/job_81234|/step_0/task_1", Slurm, "slurm-81234", "81234"),
        ("/slurm_gpu3/uid_7/job_81234|/step_batch", Slurm, "slurm-81234", "81234"),
        ("/system.slice/slurmstepd.scope/job_81234|/step_0/user/task_0", Slurm, "slurm-81234", "81234"),
        ("/hpc.slice/gpu3_slurmstepd.scope/job_81234|/step_0/slurm", Slurm, "slurm-81234", "81234"),
        (&format!("{SLUID_JOB}|/step_0/user/task_0"), Slurm, "slurm-sEKNKTV3WPV500", "sEKNKTV3WPV500"),
        ("/system.slice/slurmstepd.scope|/system", Unit, "slurmstepd.scope", ""),
        ("/system.slice/gpu3_slurmstepd.scope|/slurmd", Unit, "gpu3_slurmstepd.scope", ""),
        ("/system.slice/slurmstepd.scope|/something_else", Unit, "slurmstepd.scope", ""),
        ("/slurm/system", Cgroup, "/slurm/system", ""),
    ]);
}

#[test]
fn pbs_and_lsf() {
    check(&[
        ("/pbs_jobs.service/jobs/12345", Pbs, "pbs-12345", "12345"),
        ("/pbs_jobs.service/jobs/12345.1|/3", Pbs, "pbs-12345", "12345"),
        ("/pbs_jobs.service/jobs/12345.2|/child", Pbs, "pbs-12345[1]", "12345[1]"),
        ("/pbspro.service/jobs/12345", Pbs, "pbs-12345", "12345"),
        ("/pbs_jobs.service/jobid/12.head", Pbs, "pbs-12.head", "12.head"),
        ("/pbs_jobs.service/jobid/12[3].head|/child", Pbs, "pbs-12[3].head", "12[3].head"),
        ("/site.service/jobid/12.head.orphan", Pbs, "pbs-12.head", "12.head"),
        (r"/pbspro.slice/pbspro-12\x5b3\x5d.head\x2d1.slice", Pbs, "pbs-12[3].head-1", "12[3].head-1"),
        ("/pbspro/12.head", Pbs, "pbs-12.head", "12.head"),
        ("/torque/12.head", Pbs, "pbs-12.head", "12.head"),
        ("/pbs_jobs.service|/jobs", Unit, "pbs_jobs.service", ""),
        ("/system.slice/runner.service|/jobs/12345", Unit, "runner.service", ""),
        ("/lsf/main/job.42[2].311.1700000000|/leaf", Lsf, "lsf-42[2]", "42[2]"),
    ]);
}

#[test]
fn htcondor() {
    for path in [
        "/system.slice/condor.service/htcondor/{condor}_slot1_2@gpu3.example.slice|/{condor}_slot1_2@gpu3.example.scope",
        // The session of condor_ssh_to_job.
        "/system.slice/condor.service/htcondor/{condor}_slot1_2@gpu3.example|/sshd.slice/sshd.scope",
        "/system.slice/htcondor/condor_{condor}_slot1_2@gpu3.example",
        "/htcondor/condor_{condor}_slot1_2@gpu3.example",
        "/system.slice/condor.service/condor_{condor}_slot1_2@gpu3.example",
        "/htcondor/condor__scratch_slot7_slots_slot1_2@gpu3.example",
    ] {
        check(&[(path, Htcondor, "htcondor-slot1_2@gpu3.example", "")]);
    }
    check(&[
        ("/htcondor/condor_{condor}_slot1", Htcondor, "htcondor-slot1", ""),
        ("/htcondor/condor_{condor}_slot1@rack_slot9", Htcondor, "htcondor-slot1@rack_slot9", ""),
        ("/system.slice/condor.service|/STARTD_for__etc_condor_condor_config.slice", Unit, "condor.service", ""),
        ("/system.slice/condor_slot1.service", Unit, "condor_slot1.service", ""),
    ]);
}

#[test]
fn the_innermost_owner_counts_and_keeps_the_job_number() {
    let job = "/system.slice/slurmstepd.scope/job_5/step_0/user/task_0";
    let slot = "htcondor/{condor}_slot1_1@glidein_7@gpu3.slice";
    check(&[
        ("/slurm/uid_7/job_5/step_0/libpod-{id}", Container, "web", "5"),
        (&format!("{job}/docker/{{id}}"), Container, "web", "5"),
        (&format!("{job}/kubepods/burstable/pod{{uid}}/{{id}}"), Pod, "vision/train-7", "5"),
        (&format!("{job}/{slot}|/x.scope"), Htcondor, "htcondor-slot1_1@glidein_7@gpu3", "5"),
        (&format!("{job}/{slot}/libpod-{{id}}"), Container, "web", "5"),
        (&format!("{job}/system.slice/slurmstepd.scope/job_6|/step_0"), Slurm, "slurm-6", "6"),
        ("/pbs_jobs.service/jobs/12/libpod-{id}", Container, "web", "12"),
        ("/pbs_jobs.service/jobs/12|/user.slice/user-7.slice", Pbs, "pbs-12", "12"),
        (&format!("/system.slice/condor.service/{slot}/docker-{{id}}.scope"), Container, "web", ""),
        // A scheduler's daemon in a pod or a container.
        (&format!("{{pod}}{}", job.replace("/step", "|/step")), Slurm, "slurm-5", "5"),
        ("{pod}|/system.slice/slurmstepd.scope/slurmd", Pod, "vision/train-7", ""),
        (&format!("{{pod}}/{slot}"), Htcondor, "htcondor-slot1_1@glidein_7@gpu3", ""),
        ("/docker/{id}/slurm/uid_7/job_5|/step_0", Slurm, "slurm-5", "5"),
    ]);
}

#[test]
fn units_users_and_unknown_cgroups() {
    check(&[
        (r"/system.slice/system-a.slice/train\x2d1.service|/payload", Unit, "train-1.service", ""),
        ("/user.slice/user-4000000.slice|/session-3.scope", User, "4000000", ""),
        ("/user.slice/user-4000000.slice|/user@4000000.service/app.slice/a.service", User, "4000000", ""),
    ]);
    for path in ["/podcast", "/../..", "/batch/job_7", "/torque/mom", "/_slots"] {
        check(&[(path, Cgroup, path, "")]);
    }
}

#[test]
fn the_freezer_names_a_job_that_has_no_memory_cgroup() {
    let (_root, mut workloads) = node();
    let (slurmd, job) = ("/system.slice/slurmd.service", "/slurm/uid_7/job_5/step_0");
    for (memory, freezer, name, has_own_cgroup) in [
        (slurmd, job, "slurm-5", false),
        ("/", job, "slurm-5", false),
        ("/user.slice/user-7.slice/session-3.scope", "/slurm/uid_7/job_5/step_extern", "slurm-5", false),
        ("/slurm/uid_7/job_5/step_0/task_0", job, "slurm-5", true),
        (slurmd, "/lxc/db", "slurmd.service", true),
    ] {
        let (id, members) = workload_of(&mut workloads, memory, Some(freezer));
        assert_eq!((&*id.name, !members.own_cgroups.is_empty()), (name, has_own_cgroup), "{memory}");
        assert_eq!(members.cgroups, [memory.into()], "limits come from the memory hierarchy");
    }
}

#[test]
fn only_slurmstepd_gives_a_sluid_its_job_number() {
    let (_root, mut workloads) = node();
    let (task, container) = (format!("{SLUID_JOB}/step_0/user/task_0"), format!("{SLUID_JOB}/step_0/libpod-{{id}}"));
    let step_daemon = format!("{SLUID_JOB}/step_0/slurm");
    let mut job_after = |cgroup: &str, title: &str| {
        workloads.learn_job_number(&Process {
            cgroup: cgroup.into(),
            command_line: title.into(),
            ..Process::default()
        });
        let [task, container] = [&task, &container].map(|path| workload_of(&mut workloads, path, None).0);
        assert_eq!((&task.hpc_job, task.is_named()), (&container.hpc_job, container.is_named()));
        (task.name.clone(), task.is_named())
    };
    let unknown = ("slurm-sEKNKTV3WPV500".to_owned(), false);
    assert_eq!(job_after(&task, "slurmstepd: [7.0]"), unknown);
    assert_eq!(job_after(&step_daemon, "slurmstepd: [sEKNKTV3WPV500.0]"), unknown);
    assert_eq!(job_after(&step_daemon, "slurmstepd: [81234.extern stepmgr]"), ("slurm-81234".into(), true));
}

#[test]
fn two_users_containers_of_one_name_are_two_workloads() {
    let (root, mut workloads) = node();
    let [rootless, roots, another] = [("a", Some(1000)), ("b", None), ("c", Some(2000))].map(|(digit, user)| {
        let folder = root.path().join("docker/containers").join(digit.repeat(64));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("config.v2.json"), r#"{"Name": "/web"}"#).unwrap();
        Owner::Container { id: digit.repeat(64), user }
    });
    let names = [&rootless, &roots, &another, &rootless].map(|owner| workloads.name(owner).name.clone());
    assert_eq!(names, ["web", "web", "web@2000", "web@1000"]);
}
