//! Test 5: what counts as evidence against a custodian, and what does not.

use super::*;
use crate::analysis::verdicts::scene::OTHER_DEVICE;
use crate::model::{Pid, Termination};

/// A process of a job, with a manager of its own.
fn start_job(scene: &mut Scene, workload: &str) -> (Pid, Pid) {
    let (job, manager) = (scene.start_in(workload, "python"), scene.start_in(workload, MANAGER));
    scene.connect(job, manager);
    (job, manager)
}

/// The same, with a tracker that has no telling title.
fn start_python_job(scene: &mut Scene) -> (Pid, Pid) {
    let (job, tracker) = (scene.start("python"), scene.start("x"));
    scene.descriptors(job).write_pipes.push(tracker.into());
    scene.descriptors(tracker).read_pipes.push(tracker.into());
    scene.connections.get_mut(&tracker).unwrap().termination = Termination::Ignored;
    (job, tracker)
}

fn exclusions(scene: &mut Scene) -> Option<Vec<Exclusion>> {
    Some(scene.analyse().ledger.verdicts.orphans.first()?.exclusions.to_vec())
}

#[test]
fn a_manager_counts_while_any_process_of_its_job_can_open_the_object() {
    let verdict = |change: fn(&mut Scene, Pid, Pid)| {
        let mut scene = Scene::new();
        let (job, manager) = start_job(&mut scene, "job");
        scene.leave("torch_7_1");
        (scene.process(manager).uid, scene.process(manager).shm) = (2000, ShmMount::On(OTHER_DEVICE));
        change(&mut scene, job, manager);
        exclusions(&mut scene)
    };
    let no_access = Some(vec![Exclusion::NoAccess]);
    assert_eq!(verdict(|_, _, _| {}), None);
    assert_eq!(verdict(|scene, job, _| scene.process(job).uid = 0), None);
    assert_eq!(verdict(|scene, job, _| scene.descriptors(job).servers = None), None);
    assert_eq!(verdict(|scene, job, _| scene.connections.get_mut(&job).unwrap().descriptors = None), None);
    assert_eq!(verdict(|scene, job, _| scene.process(job).uid = 2000), no_access);
    assert_eq!(verdict(|scene, job, _| scene.process(job).shm = ShmMount::On(OTHER_DEVICE)), no_access);
    assert_eq!(verdict(|scene, job, _| scene.descriptors(job).servers = Some(Vec::new())), no_access);
    assert_eq!(verdict(|scene, _, manager| scene.process(manager).id.start_ticks += 201), Some(vec![Exclusion::Newer]));
}

#[test]
fn in_a_pods_volume_a_custodian_counts_whatever_its_uid() {
    let mut scene = Scene::new();
    let manager = scene.start(MANAGER);
    scene.process(manager).uid = 66_536;
    scene.leave("torch_7_1");
    assert_eq!(scene.verdicts(), [Orphan]);
    scene.mount.origin = MountOrigin::PodVolume { pod_uid: "u".into() };
    assert_eq!(
        scene.reason(),
        format!("kept: torch_shm_manager {manager} may still deliver it (no agent saw who made it)")
    );
}

#[test]
fn a_holders_connections_exclude_the_other_managers_only_if_they_are_all_known() {
    let verdict = |change: fn(&mut Scene, Pid, Pid)| {
        let mut scene = agent();
        let ((_, busy), (job, manager)) = (start_job(&mut scene, "older"), start_job(&mut scene, "killed"));
        scene.create(job, "torch_7_1");
        scene.pass(1);
        change(&mut scene, job, busy);
        scene.analyse();
        scene.exit(job);
        assert_eq!(scene.verdicts(), [Waiting], "its own manager lives");
        scene.exit(manager);
        exclusions(&mut scene)
    };
    assert_eq!(verdict(|_, _, _| {}), Some(vec![Exclusion::NotConnected]));
    assert_eq!(verdict(Scene::connect), None);
    assert_eq!(verdict(|scene, job, _| scene.descriptors(job).servers = None), None);
    assert_eq!(verdict(|scene, job, _| scene.descriptors(job).servers = Some(Vec::new())), None);
    let opens_it = |scene: &mut Scene, job, _| {
        let file = crate::model::SegmentId::file(DEVICE, scene.files[0].inode);
        scene.descriptors(job).files.push(file);
    };
    assert_eq!(verdict(opens_it), None);
}

#[test]
fn a_creators_connections_serve_unless_an_unseen_process_can_have_had_its_pid() {
    let verdict = |namespace_of_older| {
        let mut scene = agent();
        let ((older, busy), (job, manager)) = (start_job(&mut scene, "older"), start_job(&mut scene, "killed"));
        scene.process(older).pid_namespace = Some(namespace_of_older);
        scene.pass(1);
        scene.leave(&format!("torch_{job}_1"));
        scene.pass(1);
        scene.wake(busy);
        scene.analyse();
        [job, manager].into_iter().for_each(|pid| scene.exit(pid));
        exclusions(&mut scene)
    };
    assert_eq!([verdict(1), verdict(2)], [Some(vec![Exclusion::NotConnected]), None]);
}

#[test]
fn a_manager_that_slept_through_the_birth_keeps_nothing_even_when_it_wakes_later() {
    let verdict = |change: fn(&mut Scene, Pid, Pid)| {
        let mut scene = agent();
        let (notebook, manager) = start_job(&mut scene, "notebook");
        scene.analyse();
        scene.pass(5);
        scene.leave("torch_7_1");
        change(&mut scene, notebook, manager);
        scene.analyse();
        scene.wake(manager);
        scene.process(notebook).own_pid = notebook;
        exclusions(&mut scene)
    };
    assert_eq!(verdict(|_, _, _| {}), Some(vec![Exclusion::Idle]));
    assert_eq!(verdict(|scene, _, manager| scene.wake(manager)), None);
    assert_eq!(verdict(|scene, _, _| scene.step_clock(-3600)), None);
    assert_eq!(
        verdict(|scene, notebook, _| scene.process(notebook).own_pid = 7),
        None,
        "its client may be the creator"
    );
}

#[test]
fn a_newer_tracker_counts_if_its_job_may_have_inherited_the_name() {
    let verdict = |change: fn(&mut Scene, Pid, Pid), seen_in_between| {
        let mut scene = agent();
        let older = scene.start("python");
        let (job, tracker) = start_python_job(&mut scene);
        scene.create(job, "sem.mp-abcd1234");
        scene.analyse();
        [job, tracker].into_iter().for_each(|pid| scene.exit(pid));
        if seen_in_between {
            scene.analyse();
        }
        scene.pass(60);
        let (newer, _) = start_python_job(&mut scene);
        change(&mut scene, older, newer);
        exclusions(&mut scene)
    };
    let newer = Some(vec![Exclusion::Newer]);
    let has_dead_parent = |scene: &mut Scene, _, newer| scene.descriptors(newer).read_pipes.push(9);
    let has_older_member =
        |scene: &mut Scene, older, newer| *scene.descriptors(older) = scene.descriptors(newer).clone();
    assert_eq!(verdict(|_, _, _| {}, false), newer);
    assert_eq!([verdict(has_dead_parent, false), verdict(has_older_member, false)], [None, None]);
    assert_eq!(verdict(has_dead_parent, true), newer);
}

#[test]
fn a_process_with_the_creators_pid_is_not_the_creator_if_its_manager_is_excluded() {
    let verdict = |uid_of_twin| {
        let mut scene = Scene::new();
        let (twin, manager) = start_job(&mut scene, "twin");
        (scene.process(twin).uid, scene.process(manager).uid) = (uid_of_twin, uid_of_twin);
        scene.leave(&format!("torch_{twin}_1"));
        scene.verdicts()
    };
    assert_eq!([verdict(1000), verdict(2000)], [[Waiting], [Orphan]]);
}

#[test]
fn a_holder_from_another_job_does_not_exclude_the_creators_manager() {
    let mut scene = agent();
    let ((creator, _), (reader, its_manager)) = (start_job(&mut scene, "owner"), start_job(&mut scene, "reader"));
    scene.process(reader).pid_namespace = Some(2);
    scene.pass(1);
    scene.create(reader, &format!("torch_{creator}_1"));
    scene.analyse();
    [creator, reader, its_manager].into_iter().for_each(|pid| scene.exit(pid));
    assert_eq!(scene.verdicts(), [Waiting]);
}

#[test]
fn another_jobs_tracker_keeps_no_lock_but_does_keep_what_any_job_may_open_by_name() {
    let verdict = |name| {
        let mut scene = Scene::with(
            "[[gc.rules]]\naction = 'collect'\nproducer = ['python-shm', 'python-semaphore']\nmin_age = 0",
            History::for_agent(),
        );
        start_python_job(&mut scene);
        let (job, tracker) = start_python_job(&mut scene);
        scene.pass(1);
        scene.create(job, name);
        scene.analyse();
        [job, tracker].into_iter().for_each(|pid| scene.exit(pid));
        exclusions(&mut scene)
    };
    assert_eq!([verdict("sem.mp-abcd1234"), verdict("psm_0123abcd")], [Some(vec![Exclusion::NotConnected]), None]);
}

#[test]
fn a_program_of_the_config_counts_for_every_mount_of_its_container() {
    let mut scene = Scene::with(
        "[gc]\nmin_age = 0\n[[producers]]\nname = 'feeder'\npattern = 'feeder_1'\ncollect = true\ncustodian_command = 'broker'",
        History::default(),
    );
    scene.leave("feeder_1");
    scene.pass(60);
    let (broker, client) = (scene.start("broker"), scene.start("client"));
    (scene.process(broker).uid, scene.process(broker).shm) = (2000, ShmMount::On(OTHER_DEVICE));
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.process(client).pid_namespace = Some(2);
    assert_eq!(scene.verdicts(), [Orphan]);
}
