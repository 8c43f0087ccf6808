//! Who is named as the culprit of a limit.

use std::sync::Arc;

use crate::forecast::LimitStatus;
use crate::forecast::testing::{FakeNode, MIB, cgroup};
use crate::model::{CgroupMemory, RESCUE_SERVER, Resource, ResourceUser};

fn culprit_name(limit_status: &LimitStatus) -> String {
    limit_status.culprit.as_ref().map_or("nobody".into(), ResourceUser::to_string)
}

#[test]
fn the_growing_process_is_named_rather_than_the_largest_or_the_busiest() {
    let mut node = FakeNode::new();
    for (pid, container) in [(1, "large"), (2, "busy"), (3, "leaky"), (4, "leaky")] {
        node.start(pid, container);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for second in 0..120 {
        node.segments = vec![(1, 600 * MIB), (2, random.u64(20..=24) * MIB), (3, 50 * MIB), (4, second * MIB)];
        node.tick();
        let limit_status = node.limit_status(Resource::ShmBytes, "");
        assert!(second < 60 || limit_status.forecast.is_some(), "at {second} s");
        let expected =
            if limit_status.forecast.is_some() { "(pid 4, container leaky)" } else { "(pid 1, container large)" };
        assert_eq!(culprit_name(limit_status), format!("python {expected}"), "at {second} s");
    }
}

#[test]
fn a_rescue_server_is_not_named_for_what_its_job_keeps() {
    let mut node = FakeNode::new();
    node.start(1, "job");
    node.start(2, "job");
    node.process(1).command = RESCUE_SERVER.into();
    for second in 0..60 {
        node.segments = vec![(1, 4 * second * MIB), (2, 3 * second * MIB)];
        node.process(1).open_fds = Some(8 * second);
        node.charge("job", 100, 7 * second, 0);
        node.tick();
    }
    assert_eq!(culprit_name(node.limit_status(Resource::CgroupMemory, "job")), "python (pid 2, container job)");
    assert!(node.limit_status(Resource::OpenFds, "job").forecast.is_none());
}

#[test]
fn files_that_nobody_holds_lead_to_the_workload_that_is_charged_for_them() {
    let mut node = FakeNode::new();
    node.start(1, "bystander");
    node.start(2, "writer");
    for second in 0..60 {
        node.segments.push((0, 2 * MIB));
        node.charge("bystander", 10, 300, 0);
        node.charge("writer", 10, 2 * second, 0);
        node.tick();
    }
    assert_eq!(culprit_name(node.limit_status(Resource::ShmBytes, "")), "container writer");
}

#[test]
fn a_leaking_process_is_forecast_while_another_is_still_fuller() {
    let mut node = FakeNode::new();
    node.start(1, "job");
    node.start(2, "job");
    node.process(1).open_fds = Some(800);
    for second in 1..=60 {
        node.process(2).open_fds = Some(24 + 4 * second);
        node.tick();
    }
    let limit_status = node.limit_status(Resource::OpenFds, "job");
    assert_eq!((limit_status.usage.used, culprit_name(limit_status).as_str()), (800, "python (pid 2, container job)"));
    let forecast = limit_status.forecast.unwrap();
    assert_eq!((forecast.exhaustion_seconds.round(), forecast.growth_text(Resource::OpenFds).as_str()), (190.0, "4/s"));
}

#[test]
fn under_a_shared_limit_the_neighbour_that_grows_is_named() {
    let mut node = FakeNode::new();
    node.start(1, "sidecar");
    node.start(2, "trainer");
    for second in 0..60 {
        node.segments = vec![(2, 3 * second * MIB)];
        node.charge("sidecar", 400, 0, 0);
        node.charge("trainer", 100, 3 * second, 0);
        for name in ["sidecar", "trainer"] {
            node.container(name).tightest = Some(cgroup("/pod", 500, 3 * second, 0));
        }
        node.tick();
    }
    let limit_status = node.limit_status(Resource::CgroupMemory, "sidecar");
    assert_eq!(culprit_name(limit_status), "python (pid 2, container trainer)");
    assert!(limit_status.forecast.unwrap().shared_memory);
    let mount = node.limit_status(Resource::ShmBytes, "");
    assert!(
        mount.forecast.is_some() && limit_status.by_urgency(mount).is_lt(),
        "the OOM kill comes before the full mount"
    );
}

#[test]
fn a_spike_and_who_made_it_show_for_two_minutes() {
    let mut node = FakeNode::new();
    node.start(1, "job");
    node.segments = vec![(1, 750 * MIB)];
    node.tick();
    node.end(1);
    for second in 1..=130 {
        node.tick();
        let limit_status = node.limit_status(Resource::ShmBytes, "");
        match second {
            ..=120 => {
                assert_eq!(
                    (limit_status.peak_ratio, culprit_name(limit_status).as_str()),
                    (0.75, "python (pid 1, container job)")
                )
            }
            125.. => assert_eq!((limit_status.peak_ratio, culprit_name(limit_status).as_str()), (0.0, "nobody")),
            _ => {}
        }
    }
}

#[test]
fn a_repeated_rise_is_not_forecast_while_the_same_process_lives() {
    let mut node = FakeNode::new();
    let rise = |node: &mut FakeNode, pid| {
        for second in (0..20).map(|_| 0).chain(0..100) {
            node.segments = vec![(pid, 5 * second * MIB)];
            node.tick();
        }
        node.limit_status(Resource::ShmBytes, "").forecast.is_some()
    };
    node.start(1, "job");
    assert!(rise(&mut node, 1));
    assert!(!rise(&mut node, 1));
    node.end(1);
    node.start(2, "job");
    assert!(rise(&mut node, 2));
}

#[test]
fn the_growing_process_is_found_and_stays_named_between_rare_inventories() {
    for (every, start) in [5, 20, 60].into_iter().flat_map(|every| [30, 47, 64, 81].map(|start| (every, start))) {
        let mut node = FakeNode { inventory_every: every, ..FakeNode::new() };
        for (pid, container) in [(1, "large"), (2, "busy"), (3, "leaky")] {
            node.start(pid, container);
        }
        let mut random = fastrand::Rng::with_seed(start);
        for second in 0..start + 300_u64 {
            let leaked = second.saturating_sub(start);
            node.segments = vec![(1, 600 * MIB), (2, random.u64(20..=24) * MIB), (3, leaked * MIB)];
            node.tick();
            if leaked >= 60.max(every + 30) {
                let culprit = culprit_name(node.limit_status(Resource::ShmBytes, ""));
                assert_eq!(culprit, "python (pid 3, container leaky)", "every {every} s, {leaked} s in");
            }
        }
    }
}

#[test]
fn a_forecast_carries_on_while_two_limits_take_turns_at_being_tightest() {
    let mut node = FakeNode::new();
    node.start(1, "job");
    for second in 0..200 {
        node.charge("job", 4 * second, 0, 0);
        if second % 40 >= 25 {
            let pod = cgroup("/pod", 7001 + 4 * second, 0, 0);
            node.container("job").tightest =
                Some(Arc::new(CgroupMemory { limit_bytes: Some(8000 * MIB), ..Arc::unwrap_or_clone(pod) }));
        }
        node.tick();
        let left =
            node.limit_status(Resource::CgroupMemory, "job").forecast.map(|forecast| forecast.exhaustion_seconds);
        let is_right = left.is_some_and(|left| (left + second as f64 - 250.0).abs() < 5.0);
        assert!(second < 60 || is_right, "{left:?} at {second} s");
    }
}

#[test]
fn a_small_leak_is_not_blamed_for_growth_in_processes_that_are_not_visible() {
    let mut node = FakeNode::new();
    node.start(1, "job");
    for second in 0..90 {
        node.segments = vec![(1, second * MIB)];
        node.snapshot.node.memory.as_mut().unwrap().used += 20 * MIB;
        node.tick();
    }
    let limit_status = node.limit_status(Resource::NodeMemory, "");
    assert_eq!((limit_status.forecast.is_some(), culprit_name(limit_status).as_str()), (true, "nobody"));
}
