//! Test 5: what counts as evidence against a custodian, and what does not.

use super::*;
use crate::analysis::verdicts::simulated_node::OTHER_DEVICE;
use crate::model::{Pid, Termination};

/// Starts a job's process and its manager.
fn start_job(node: &mut SimulatedNode, workload: &str) -> (Pid, Pid) {
    let (job, manager) = (node.start_in(workload, "python"), node.start_in(workload, MANAGER));
    node.connect(job, manager);
    (job, manager)
}

/// Starts a job's process and its tracker, whose command line does not identify it.
fn start_python_job(node: &mut SimulatedNode) -> (Pid, Pid) {
    let (job, tracker) = (node.start("python"), node.start("x"));
    node.descriptors(job).write_pipes.push(tracker.into());
    node.descriptors(tracker).read_pipes.push(tracker.into());
    node.connections.get_mut(&tracker).unwrap().termination = Termination::Ignored;
    (job, tracker)
}

fn exclusions(node: &mut SimulatedNode) -> Option<Vec<Exclusion>> {
    Some(node.analyse().inventory.verdicts.orphans.first()?.exclusions.to_vec())
}

#[test]
fn a_manager_counts_while_any_process_of_its_job_can_open_the_object() {
    let verdict = |change: fn(&mut SimulatedNode, Pid, Pid)| {
        let mut node = SimulatedNode::new();
        let (job, manager) = start_job(&mut node, "job");
        node.leave("torch_7_1");
        (node.process(manager).uid, node.process(manager).shm) = (2000, ShmMount::On(OTHER_DEVICE));
        change(&mut node, job, manager);
        exclusions(&mut node)
    };
    let no_access = Some(vec![Exclusion::NoAccess]);
    assert_eq!(verdict(|_, _, _| {}), None);
    assert_eq!(verdict(|node, job, _| node.process(job).uid = 0), None);
    assert_eq!(verdict(|node, job, _| node.descriptors(job).servers = None), None);
    assert_eq!(verdict(|node, job, _| node.connections.get_mut(&job).unwrap().descriptors = None), None);
    assert_eq!(verdict(|node, job, _| node.process(job).uid = 2000), no_access);
    assert_eq!(verdict(|node, job, _| node.process(job).shm = ShmMount::On(OTHER_DEVICE)), no_access);
    assert_eq!(verdict(|node, job, _| node.descriptors(job).servers = Some(Vec::new())), no_access);
    assert_eq!(verdict(|node, _, manager| node.process(manager).id.start_ticks += 201), Some(vec![Exclusion::Newer]));
}

#[test]
fn in_a_pods_volume_a_custodian_counts_whatever_its_uid() {
    let mut node = SimulatedNode::new();
    let manager = node.start(MANAGER);
    node.process(manager).uid = 66_536;
    node.leave("torch_7_1");
    assert_eq!(node.verdicts(), [Orphan]);
    node.mount.origin = MountOrigin::PodVolume { pod_uid: "u".into() };
    assert_eq!(
        node.reason(),
        format!(
            "kept: torch_shm_manager {manager} still runs and may pass it to another process (no agent saw which job made it)"
        )
    );
}

#[test]
fn a_holders_connections_exclude_the_other_managers_only_if_they_are_all_known() {
    let verdict = |change: fn(&mut SimulatedNode, Pid, Pid)| {
        let mut node = agent();
        let ((_, busy), (job, manager)) = (start_job(&mut node, "older"), start_job(&mut node, "killed"));
        node.create(job, "torch_7_1");
        node.advance(1);
        change(&mut node, job, busy);
        node.analyse();
        node.exit(job);
        assert_eq!(node.verdicts(), [Waiting], "its own manager lives");
        node.exit(manager);
        exclusions(&mut node)
    };
    assert_eq!(verdict(|_, _, _| {}), Some(vec![Exclusion::NotConnected]));
    assert_eq!(verdict(SimulatedNode::connect), None);
    assert_eq!(verdict(|node, job, _| node.descriptors(job).servers = None), None);
    assert_eq!(verdict(|node, job, _| node.descriptors(job).servers = Some(Vec::new())), None);
    let opens_it = |node: &mut SimulatedNode, job, _| {
        let file = crate::model::SegmentId::file(DEVICE, node.files[0].inode);
        node.descriptors(job).files.push(file);
    };
    assert_eq!(verdict(opens_it), None);
}

#[test]
fn a_creators_connections_count_unless_an_unseen_process_can_have_had_its_pid() {
    let verdict = |namespace_of_older| {
        let mut node = agent();
        let ((older, busy), (job, manager)) = (start_job(&mut node, "older"), start_job(&mut node, "killed"));
        node.process(older).pid_namespace = Some(namespace_of_older);
        node.advance(1);
        node.leave(&format!("torch_{job}_1"));
        node.advance(1);
        node.wake(busy);
        node.analyse();
        [job, manager].into_iter().for_each(|pid| node.exit(pid));
        exclusions(&mut node)
    };
    assert_eq!([verdict(1), verdict(2)], [Some(vec![Exclusion::NotConnected]), None]);
}

#[test]
fn a_manager_that_slept_through_the_birth_keeps_nothing_even_when_it_wakes_later() {
    let verdict = |change: fn(&mut SimulatedNode, Pid, Pid)| {
        let mut node = agent();
        let (notebook, manager) = start_job(&mut node, "notebook");
        node.analyse();
        node.advance(5);
        node.leave("torch_7_1");
        change(&mut node, notebook, manager);
        node.analyse();
        node.wake(manager);
        node.process(notebook).own_pid = notebook;
        exclusions(&mut node)
    };
    assert_eq!(verdict(|_, _, _| {}), Some(vec![Exclusion::Idle]));
    assert_eq!(verdict(|node, _, manager| node.wake(manager)), None);
    assert_eq!(verdict(|node, _, _| node.step_clock(-3600)), None);
    assert_eq!(verdict(|node, notebook, _| node.process(notebook).own_pid = 7), None, "its client may be the creator");
}

#[test]
fn a_newer_tracker_counts_if_its_job_may_have_inherited_the_name() {
    let verdict = |change: fn(&mut SimulatedNode, Pid, Pid), seen_in_between| {
        let mut node = agent();
        let older = node.start("python");
        let (job, tracker) = start_python_job(&mut node);
        node.create(job, "sem.mp-abcd1234");
        node.analyse();
        [job, tracker].into_iter().for_each(|pid| node.exit(pid));
        if seen_in_between {
            node.analyse();
        }
        node.advance(60);
        let (newer, _) = start_python_job(&mut node);
        change(&mut node, older, newer);
        exclusions(&mut node)
    };
    let newer = Some(vec![Exclusion::Newer]);
    let has_dead_parent = |node: &mut SimulatedNode, _, newer| node.descriptors(newer).read_pipes.push(9);
    let has_older_member =
        |node: &mut SimulatedNode, older, newer| *node.descriptors(older) = node.descriptors(newer).clone();
    assert_eq!(verdict(|_, _, _| {}, false), newer);
    assert_eq!([verdict(has_dead_parent, false), verdict(has_older_member, false)], [None, None]);
    assert_eq!(verdict(has_dead_parent, true), newer);
}

#[test]
fn a_process_with_the_creators_pid_is_not_the_creator_if_its_manager_is_excluded() {
    let verdict = |uid_of_twin| {
        let mut node = SimulatedNode::new();
        let (twin, manager) = start_job(&mut node, "twin");
        (node.process(twin).uid, node.process(manager).uid) = (uid_of_twin, uid_of_twin);
        node.leave(&format!("torch_{twin}_1"));
        node.verdicts()
    };
    assert_eq!([verdict(1000), verdict(2000)], [[Waiting], [Orphan]]);
}

#[test]
fn a_holder_from_another_job_does_not_exclude_the_creators_manager() {
    let mut node = agent();
    let ((creator, _), (reader, its_manager)) = (start_job(&mut node, "owner"), start_job(&mut node, "reader"));
    node.process(reader).pid_namespace = Some(2);
    node.advance(1);
    node.create(reader, &format!("torch_{creator}_1"));
    node.analyse();
    [creator, reader, its_manager].into_iter().for_each(|pid| node.exit(pid));
    assert_eq!(node.verdicts(), [Waiting]);
}

#[test]
fn another_jobs_tracker_keeps_no_lock_but_does_keep_what_any_job_may_open_by_name() {
    let verdict = |name| {
        let mut node = SimulatedNode::with(
            "[[gc.rules]]\naction = 'collect'\nproducer = ['python-shm', 'python-semaphore']\nmin_age = 0",
            ObjectHistory::for_agent(),
        );
        start_python_job(&mut node);
        let (job, tracker) = start_python_job(&mut node);
        node.advance(1);
        node.create(job, name);
        node.analyse();
        [job, tracker].into_iter().for_each(|pid| node.exit(pid));
        exclusions(&mut node)
    };
    assert_eq!([verdict("sem.mp-abcd1234"), verdict("psm_0123abcd")], [Some(vec![Exclusion::NotConnected]), None]);
}

#[test]
fn a_program_of_the_config_counts_for_every_mount_of_its_container() {
    let mut node = SimulatedNode::with(
        "[gc]\nmin_age = 0\n[[producers]]\nname = 'feeder'\npattern = 'feeder_1'\ncollect = true\ncustodian_command = 'broker'",
        ObjectHistory::default(),
    );
    node.leave("feeder_1");
    node.advance(60);
    let (broker, client) = (node.start("broker"), node.start("client"));
    (node.process(broker).uid, node.process(broker).shm) = (2000, ShmMount::On(OTHER_DEVICE));
    assert_eq!(node.verdicts(), [Waiting]);
    node.process(client).pid_namespace = Some(2);
    assert_eq!(node.verdicts(), [Orphan]);
}
