//! How incidents are stored, rate-limited and shown to each user.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::forecast::History;
use crate::forecast::testing::{FakeNode, workload};
use crate::incidents::files::{self, CURRENT};
use crate::incidents::record::Holding;
use crate::incidents::store::MAX_KEPT_INCIDENTS;
use crate::incidents::{Incident, Recorder, Source, Store};
use crate::model::{Cause, Mount, ProcessId, ResourceUser, Usage, WallTime};

const RETRY: Duration = Duration::from_millis(10);

fn incident(pid: u32) -> Incident {
    let resource_user = ResourceUser {
        workload: Some(workload("a \"job\"\n")),
        uid: Some(1000),
        user: Some("ada".into()),
        process: Some(ProcessId { pid, start_ticks: 7 }),
        command: Some("python".into()),
        ..ResourceUser::default()
    };
    Incident {
        mount: Some("/dev/shm".into()),
        usage: Some(Usage { used: 9, limit: 9 }),
        holders: vec![Holding { resource_user: resource_user.clone(), amount: 9 }],
        history: Some(History { interval_seconds: 5, used: vec![1, 9] }),
        ..Incident::new(WallTime::new(1_700_000_000, 250_000_000), Cause::ShmFull, resource_user, Source::Reading)
    }
}

fn pids_in(folder: &Path) -> Vec<u32> {
    files::load(folder, MAX_KEPT_INCIDENTS)
        .incidents
        .iter()
        .map(|incident| incident.resource_user.pid().unwrap())
        .collect()
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120));
        std::thread::sleep(RETRY);
    }
}

#[test]
fn records_of_release_0_1_0_load_without_loss() {
    let written = include_str!("release-0.1.0.jsonl");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(CURRENT), written).unwrap();
    let loaded = files::load(folder.path(), MAX_KEPT_INCIDENTS).incidents;
    let served = Vec::from_iter(loaded.iter().map(|incident| serde_json::to_string(incident).unwrap()));
    assert_eq!(served, Vec::from_iter(written.lines()));
    for source in [Source::Hook, Source::Reading, Source::Counter, Source::Inferred] {
        assert!(loaded.iter().any(|incident| incident.source == source), "{source:?}");
    }
    let seen_by_others = Vec::from_iter(loaded.iter().filter_map(|incident| incident.seen_by(4242)?.mount));
    assert_eq!(seen_by_others, ["/mnt/pool:a".into(), "/dev/shm".into()]);
}

#[test]
fn a_write_torn_anywhere_loses_only_its_own_record() {
    let folder = tempfile::tempdir().unwrap();
    files::append(folder.path(), &[incident(1), incident(2)], || ()).unwrap();
    let whole = fs::read(folder.path().join(CURRENT)).unwrap();
    for length in (whole.len() / 2..whole.len() - 1).step_by(37) {
        for zeros in [0, 100] {
            fs::write(folder.path().join(CURRENT), [&whole[..length], &vec![0; zeros]].concat()).unwrap();
            files::append(folder.path(), &[incident(3)], || ()).unwrap();
            assert_eq!(pids_in(folder.path()), [1, 3]);
        }
    }
}

#[test]
fn garbage_and_records_of_a_later_version_are_skipped_but_stay_in_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let foreign = b"\xff\xfe garbage\n[]\n{\"version\":2,\"cause\":\"new\"}\n";
    fs::write(folder.path().join(CURRENT), foreign).unwrap();
    files::append(folder.path(), &[incident(1)], || ()).unwrap();
    let loaded = files::load(folder.path(), MAX_KEPT_INCIDENTS);
    assert_eq!((loaded.incidents.len(), loaded.damaged, loaded.newer), (1, 2, 1));
    assert!(fs::read(folder.path().join(CURRENT)).unwrap().starts_with(foreign));
}

#[test]
fn the_files_stay_bounded_and_keep_the_latest() {
    let folder = tempfile::tempdir().unwrap();
    let large = |pid| Incident { mount: Some("m".repeat(1500).into()), ..incident(pid) };
    files::append(folder.path(), &(0..4000).map(large).collect::<Vec<_>>(), || ()).unwrap();
    let bytes: u64 = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!(bytes < 4_300_000, "{bytes}");
    assert_eq!(pids_in(folder.path()), (3000..4000).collect::<Vec<_>>());
}

#[test]
fn incidents_are_served_while_the_disk_fails_and_saved_once_it_works() {
    let folder = tempfile::tempdir().unwrap();
    nix::unistd::mkfifo(&folder.path().join(CURRENT), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let store = Store::open(folder.path().into(), RETRY);
    (1..=3).for_each(|pid| store.add(incident(pid)));
    wait_until(|| store.errors() >= 3);
    assert_eq!(store.all().len(), 3);
    fs::remove_file(folder.path().join(CURRENT)).unwrap();
    wait_until(|| pids_in(folder.path()) == [1, 2, 3]);
}

#[test]
fn a_flood_from_one_workload_is_counted_but_cannot_displace_other_records() {
    let folder = tempfile::tempdir().unwrap();
    let (node, store) = (FakeNode::new(), Store::open(folder.path().into(), RETRY));
    let mut recorder = Recorder::new(store.clone());
    let other = Incident { resource_user: ResourceUser::default(), ..incident(0) };
    recorder.record([other.clone()].into_iter().chain((1..=3000).map(incident)).collect(), &node.snapshot);
    assert_eq!((recorder.counts()[&Cause::ShmFull], store.all().len()), (3001, 501));
    assert_eq!(*store.all()[0], other);
    wait_until(|| files::load(folder.path(), MAX_KEPT_INCIDENTS).incidents.len() == 501);
}

#[test]
fn other_users_see_a_full_host_mount_but_not_who_filled_it() {
    let full = incident(1);
    assert_eq!(full.seen_by(0).as_ref(), Some(&full));
    assert_eq!(full.seen_by(1000).as_ref(), Some(&full));
    assert_eq!(
        full.seen_by(1001),
        Some(Incident { resource_user: ResourceUser::default(), holders: Vec::new(), ..full.clone() })
    );
    assert_eq!(Incident { mount: Some("job:/dev/shm".into()), ..full.clone() }.seen_by(1001), None);
    for (id, owner) in [("/mnt/a:/dev/shm", None), ("/dev/shm", Some(workload("job")))] {
        let mut incident = full.clone();
        incident.set_mount(&Mount { id: id.into(), workload: owner.clone(), ..Mount::default() });
        assert_eq!(incident.seen_by(1001).is_some(), owner.is_none(), "{id}");
    }
    assert_eq!(Incident { cause: Cause::FdLimit, mount: None, ..full }.seen_by(1001), None);
}
