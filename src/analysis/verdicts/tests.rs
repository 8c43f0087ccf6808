//! Tests 1 to 4 and 7, on a simulated node.

mod ages;
mod custodians;
mod random_jobs;

use Verdict::{InUse, Orphan, Unknown, Unmanaged, Waiting};

use super::simulated_node::{DEVICE, SimulatedNode};
use super::*;
use crate::model::{Device, MountOrigin, ShmMount};

const MANAGER: &str = "torch_shm_manag";

fn agent() -> SimulatedNode {
    SimulatedNode::with("[gc]\nmin_age = 0", ObjectHistory::for_agent())
}

#[test]
fn only_what_its_producer_would_make_is_collected() {
    let mut node = SimulatedNode::new();
    node.leave("torch_7_1");
    node.leave("torch_7_2").facts.mode = 0o644;
    node.leave("torch_7_3").facts.links = 2;
    for name in [
        "data/torch_7_4",
        "torch_7_5/part",
        "torch_99999999999_6",
        "torch_0_1000",
        "torch_20261229_025053",
        "torch_model.pt",
        "psm_01234567",
        "PostgreSQL.7",
    ] {
        node.leave(name);
    }
    assert_eq!(node.verdicts()[0], Orphan);
    assert_eq!(node.verdicts()[1..], [Unmanaged; 10]);
    node.mount.behind_link = true;
    assert_eq!(node.verdicts()[0], Unmanaged);
}

#[test]
fn orphans_beyond_the_bound_wait_for_room_and_leave_some_to_other_users() {
    let mut node = agent();
    node.max_candidates = 6;
    (0..6).for_each(|number| _ = node.leave(&format!("torch_7_{number}")));
    node.leave("torch_8_1").facts.uid = 4242;
    assert_eq!(node.verdicts(), [Orphan, Orphan, Orphan, Orphan, Unknown, Unknown, Orphan]);
    node.files.drain(..4);
    assert_eq!(node.verdicts(), [Orphan; 3]);
}

#[test]
fn a_partial_view_proves_nothing() {
    let verdict = |config: &str, change: fn(&mut crate::model::View)| {
        let mut node = SimulatedNode::with(&format!("[gc]\nmin_age = 0\n{config}"), ObjectHistory::default());
        node.leave("torch_7_1");
        change(&mut node.view);
        node.verdicts()[0]
    };
    assert_eq!(verdict("", |view| view.whole_node = false), Unknown);
    assert_eq!(verdict("", |view| (view.whole_node, view.private_shm) = (false, Some(Device(99)))), Unknown);
    assert_eq!(verdict("", |view| (view.whole_node, view.private_shm) = (false, Some(DEVICE))), Orphan);
    assert_eq!(verdict("", |view| view.processes_hidden = true), Unknown);
    assert_eq!(verdict("assume_full_view = true", |view| view.whole_node = false), Orphan);
    assert_eq!(verdict("assume_full_view = true", |view| view.unread_processes = vec![(5, 1000)]), Unknown);
    let own_process_is_stuck_under_hidepid = |view: &mut crate::model::View| {
        (view.uid, view.processes_hidden, view.unread_processes) = (1000, true, vec![(5, 1000)]);
    };
    assert_eq!(verdict("assume_full_view = true", own_process_is_stuck_under_hidepid), Unknown);
    assert_eq!(verdict("", |view| view.unread_processes = vec![(5, 2000)]), Orphan);
}

#[test]
fn one_holder_keeps_its_whole_group() {
    let mut node = SimulatedNode::with(
        "[gc]\nmin_age = 0\n[[gc.rules]]\naction = 'collect'\nproducer = 'mosaicml'",
        ObjectHistory::default(),
    );
    let job = node.start("python");
    node.create(job, "000001_locals");
    node.leave("000002_locals").hidden_holder = true;
    for name in ["000001_barrier", "000002_barrier", "000003_barrier"] {
        node.leave(name);
    }
    assert_eq!(node.verdicts(), [InUse, InUse, Waiting, Waiting, Orphan]);
    assert_eq!(node.analyse().inventory.verdicts.orphans.len(), 1);
}

#[test]
fn a_process_that_may_be_the_creator_keeps_the_object() {
    let verdict = |change: fn(&mut SimulatedNode, u32)| {
        let mut node = SimulatedNode::new();
        let creator = node.start("python");
        node.process(creator).own_pid = 1;
        node.leave("torch_1_1");
        node.advance(10);
        change(&mut node, creator);
        node.verdicts()[0]
    };
    assert_eq!(verdict(|_, _| {}), Waiting);
    assert_eq!(verdict(|node, pid| node.process(pid).shm = ShmMount::Unknown), Waiting);
    assert_eq!(verdict(|node, pid| node.process(pid).id.start_ticks += 200), Waiting);
    assert_eq!(verdict(|node, pid| node.process(pid).id.start_ticks += 201), Orphan, "its pid was reused");
    assert_eq!(
        verdict(|node, pid| node.process(pid).shm = ShmMount::On(Device(99))),
        Orphan,
        "it is in another container"
    );
    assert_eq!(verdict(|node, pid| node.without_torch.push(pid)), Orphan, "it is the host's init");
    assert_eq!(verdict(SimulatedNode::exit), Orphan);
}

#[test]
fn a_creator_counts_wherever_its_pod_mounts_the_volume() {
    let mut node = SimulatedNode::new();
    node.mount.origin = MountOrigin::PodVolume { pod_uid: "a-b".into() };
    let creator = node.start("python");
    node.process(creator).shm = ShmMount::On(Device(99));
    node.leave(&format!("__KMP_REGISTERED_LIB_{creator}"));
    assert_eq!(node.verdicts(), [Orphan]);
    node.process(creator).cgroup = "/kubepods-poda_b.slice/x".into();
    assert_eq!(node.verdicts(), [Waiting]);
}

#[test]
fn a_holder_that_only_the_kernel_sees_keeps_the_object() {
    let mut node = SimulatedNode::new();
    node.leave("torch_7_1").hidden_holder = true;
    assert_eq!(node.verdicts(), [InUse]);
    assert!(node.analyse().inventory.verdicts.orphans.is_empty());
}
