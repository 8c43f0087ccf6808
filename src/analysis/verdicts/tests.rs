mod histories;

use Verdict::{InUse, Orphan, Unknown, Unmanaged, Waiting};

use super::scene::{DEVICE, Scene};
use super::*;
use crate::model::ShmMount;

const MANAGER: &str = "torch_shm_manag";

fn agent() -> Scene {
    Scene::with("[gc]\nmin_age = 0", Sightings::for_agent())
}

#[test]
fn only_what_its_producer_would_make_is_collected() {
    let mut scene = Scene::new();
    scene.leave("torch_7_1");
    scene.leave("torch_7_2").facts.mode = 0o644;
    scene.leave("torch_7_3").facts.links = 2;
    for name in
        ["data/torch_7_4", "torch_7_5/part", "torch_99999999999_6", "torch_model.pt", "psm_01234567", "PostgreSQL.7"]
    {
        scene.leave(name);
    }
    assert_eq!(scene.verdicts()[0], Orphan);
    assert_eq!(scene.verdicts()[1..], [Unmanaged; 8]);
    scene.mount.behind_link = true;
    assert_eq!(scene.verdicts()[0], Unmanaged);
}

#[test]
fn a_partial_view_proves_nothing() {
    let verdict = |config: &str, change: fn(&mut crate::model::View)| {
        let mut scene = Scene::with(&format!("[gc]\nmin_age = 0\n{config}"), Sightings::default());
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
        Scene::with("[gc]\nmin_age = 0\n[[gc.rules]]\naction = 'collect'\nproducer = 'mosaicml'", Sightings::default());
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
fn an_older_custodian_of_the_owner_or_of_root_keeps_the_object() {
    let mut scene = Scene::new();
    let manager = scene.start(MANAGER);
    scene.leave("torch_7_1");
    scene.pass(10);
    scene.start(MANAGER);
    assert!(
        scene.reason().starts_with(&format!("kept: torch_shm_manager {manager} may still deliver it (no agent saw"))
    );
    scene.process(manager).uid = 0;
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.process(manager).uid = 2000;
    assert_eq!(scene.verdicts(), [Orphan]);
}

#[test]
fn an_old_notebook_keeps_nothing_of_a_job_that_the_agent_saw() {
    let verdict = |change: fn(&mut Scene, u32, u32)| {
        let mut scene = agent();
        let notebook = scene.start_in("notebook", MANAGER);
        let (job, manager) = (scene.start_in("job", "python"), scene.start_in("job", MANAGER));
        change(&mut scene, notebook, job);
        scene.leave(&format!("torch_{job}_1"));
        scene.analyse();
        scene.processes.retain(|&pid, _| pid == notebook || pid == manager);
        assert_eq!(scene.verdicts(), [Waiting], "its own manager lives");
        scene.exit(manager);
        scene.verdicts()[0]
    };
    assert_eq!(verdict(|_, _, _| {}), Orphan);
    assert_eq!(
        verdict(|scene, notebook, job| scene.process(notebook).parent = job),
        Waiting,
        "the job started that manager"
    );
    let twin = |scene: &mut Scene, _, job| {
        let twin = scene.start_in("notebook", "python");
        (scene.process(twin).own_pid, scene.process(twin).pid_namespace) = (job, Some(2));
    };
    assert_eq!(verdict(twin), Waiting, "two processes could have made it");
}

#[test]
fn a_client_without_a_manager_of_its_own_depends_on_the_servers() {
    let mut scene = agent();
    scene.start_in("server", MANAGER);
    let client = scene.start_in("client", "python");
    scene.create(client, &format!("torch_{client}_1"));
    scene.analyse();
    scene.exit(client);
    assert_eq!(scene.verdicts(), [Waiting]);
}

#[test]
fn in_a_pods_volume_a_custodian_counts_whatever_its_uid() {
    let mut scene = Scene::new();
    let manager = scene.start(MANAGER);
    scene.process(manager).uid = 66_536;
    scene.leave("torch_7_1");
    assert_eq!(scene.verdicts(), [Orphan]);
    scene.mount.origin = crate::model::MountOrigin::PodVolume { pod_uid: "u".into() };
    assert_eq!(scene.verdicts(), [Waiting]);
}

#[test]
fn a_process_that_ended_before_the_birth_is_not_taken_for_the_creator() {
    let mut scene = agent();
    scene.start_in("live", MANAGER);
    let namesake = scene.start_in("ended", "python");
    scene.analyse();
    scene.exit(namesake);
    scene.pass(5);
    scene.leave(&format!("torch_{namesake}_1"));
    assert_eq!(scene.verdicts(), [Waiting]);
}

#[test]
fn age_counts_from_the_newest_timestamp() {
    let mut scene = Scene::with("", Sightings::default());
    scene.leave("torch_7_1");
    scene.pass(599);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(1);
    assert_eq!(scene.verdicts(), [Orphan]);
    scene.files[0].facts.touched = scene.time.wall;
    assert_eq!(scene.reason(), "kept: it has not yet been seen untouched for 10m");
}

#[test]
fn a_clock_step_ages_nothing_in_the_agent() {
    let mut scene = Scene::with("", Sightings::for_agent());
    scene.leave("torch_7_1");
    scene.analyse();
    scene.step_clock(86_400);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(600);
    assert_eq!(scene.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_ages_nothing_for_a_command_that_asks_the_agent() {
    let mut scene = Scene::with("", Sightings::for_agent());
    scene.leave("torch_7_1");
    scene.pass(500);
    scene.analyse();
    let told = Sightings::told(scene.analyst.sightings.iter().map(|(id, sighting)| (*id, sighting.clone())));
    scene.analyst.sightings = told.into();
    scene.step_clock(86_400);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(100);
    assert_eq!(scene.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_makes_no_custodian_seem_newer() {
    let mut scene = agent();
    scene.start(MANAGER);
    scene.leave("torch_7_1");
    scene.analyse();
    scene.leave("torch_7_2");
    scene.step_clock(3600);
    assert_eq!(scene.verdicts(), [Waiting, Waiting]);
}

#[test]
fn the_kernel_has_the_last_word() {
    let mut scene = Scene::new();
    scene.leave("torch_7_1").hidden_holder = true;
    assert_eq!(scene.verdicts(), [InUse]);
    assert!(scene.analyse().ledger.verdicts.orphans.is_empty());
}

#[test]
fn a_mount_larger_than_its_pods_memory_is_under_pressure_sooner() {
    let id = Arc::new(WorkloadId::new(crate::model::WorkloadKind::Pod, "a/b"));
    let mount = Mount { workload: Some(id.clone()), bytes: Some(Usage { used: 60, limit: 1000 }), ..Mount::default() };
    let tightest = Some(Arc::new(crate::model::CgroupMemory { limit_bytes: Some(100), ..Default::default() }));
    let snapshot = Snapshot {
        workloads: vec![crate::model::Workload { id, tightest, ..Default::default() }],
        ..Snapshot::default()
    };
    assert_eq!((pressure(&mount, &Snapshot::default()), pressure(&mount, &snapshot)), (0.06, 0.6));
}
