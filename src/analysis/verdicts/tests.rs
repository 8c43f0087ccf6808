mod ages;
mod custodians;
mod histories;

use Verdict::{InUse, Orphan, Unknown, Unmanaged, Waiting};

use super::scene::{DEVICE, Scene};
use super::*;
use crate::model::{Device, MountOrigin, ShmMount};

const MANAGER: &str = "torch_shm_manag";

fn agent() -> Scene {
    Scene::with("[gc]\nmin_age = 0", History::for_agent())
}

#[test]
fn only_what_its_producer_would_make_is_collected() {
    let mut scene = Scene::new();
    scene.leave("torch_7_1");
    scene.leave("torch_7_2").facts.mode = 0o644;
    scene.leave("torch_7_3").facts.links = 2;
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
        scene.leave(name);
    }
    assert_eq!(scene.verdicts()[0], Orphan);
    assert_eq!(scene.verdicts()[1..], [Unmanaged; 10]);
    scene.mount.behind_link = true;
    assert_eq!(scene.verdicts()[0], Unmanaged);
}

#[test]
fn a_partial_view_proves_nothing() {
    let verdict = |config: &str, change: fn(&mut crate::model::View)| {
        let mut scene = Scene::with(&format!("[gc]\nmin_age = 0\n{config}"), History::default());
        scene.leave("torch_7_1");
        change(&mut scene.view);
        scene.verdicts()[0]
    };
    assert_eq!(verdict("", |view| view.whole_node = false), Unknown);
    assert_eq!(verdict("", |view| (view.whole_node, view.private_shm) = (false, Some(Device(99)))), Unknown);
    assert_eq!(verdict("", |view| (view.whole_node, view.private_shm) = (false, Some(DEVICE))), Orphan);
    assert_eq!(verdict("", |view| view.processes_hidden = true), Unknown);
    assert_eq!(verdict("assume_full_view = true", |view| view.whole_node = false), Orphan);
    assert_eq!(verdict("assume_full_view = true", |view| view.unread_processes = vec![(5, 1000)]), Unknown);
    assert_eq!(verdict("", |view| view.unread_processes = vec![(5, 2000)]), Orphan);
}

#[test]
fn one_holder_keeps_its_whole_group() {
    let mut scene =
        Scene::with("[gc]\nmin_age = 0\n[[gc.rules]]\naction = 'collect'\nproducer = 'mosaicml'", History::default());
    let job = scene.start("python");
    scene.create(job, "000001_locals");
    scene.leave("000002_locals").hidden_holder = true;
    for name in ["000001_barrier", "000002_barrier", "000003_barrier"] {
        scene.leave(name);
    }
    assert_eq!(scene.verdicts(), [InUse, InUse, Waiting, Waiting, Orphan]);
    assert_eq!(scene.analyse().ledger.verdicts.orphans.len(), 1);
}

#[test]
fn a_process_that_may_be_the_creator_keeps_the_object() {
    let verdict = |change: fn(&mut Scene, u32)| {
        let mut scene = Scene::new();
        let creator = scene.start("python");
        scene.process(creator).own_pid = 1;
        scene.leave("torch_1_1");
        scene.pass(10);
        change(&mut scene, creator);
        scene.verdicts()[0]
    };
    assert_eq!(verdict(|_, _| {}), Waiting);
    assert_eq!(verdict(|scene, pid| scene.process(pid).shm = ShmMount::Unknown), Waiting);
    assert_eq!(verdict(|scene, pid| scene.process(pid).id.start_ticks += 200), Waiting);
    assert_eq!(verdict(|scene, pid| scene.process(pid).id.start_ticks += 201), Orphan, "its pid was reused");
    assert_eq!(
        verdict(|scene, pid| scene.process(pid).shm = ShmMount::On(Device(99))),
        Orphan,
        "it is in another container"
    );
    assert_eq!(verdict(|scene, pid| scene.without_torch.push(pid)), Orphan, "it is the host's init");
    assert_eq!(verdict(Scene::exit), Orphan);
}

#[test]
fn a_creator_counts_wherever_its_pod_mounts_the_volume() {
    let mut scene = Scene::new();
    scene.mount.origin = MountOrigin::PodVolume { pod_uid: "a-b".into() };
    let creator = scene.start("python");
    scene.process(creator).shm = ShmMount::On(Device(99));
    scene.leave(&format!("__KMP_REGISTERED_LIB_{creator}"));
    assert_eq!(scene.verdicts(), [Orphan]);
    scene.process(creator).cgroup = "/kubepods-poda_b.slice/x".into();
    assert_eq!(scene.verdicts(), [Waiting]);
}

#[test]
fn the_kernel_has_the_last_word() {
    let mut scene = Scene::new();
    scene.leave("torch_7_1").hidden_holder = true;
    assert_eq!(scene.verdicts(), [InUse]);
    assert!(scene.analyse().ledger.verdicts.orphans.is_empty());
}
