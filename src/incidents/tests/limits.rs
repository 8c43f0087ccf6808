//! Which readings and refusals at a limit become incidents.

use super::NodeWithDetector;
use crate::forecast::testing::{MIB, SHM_SIZE, workload};
use crate::incidents::Source;
use crate::model::{Cause, Usage};

#[test]
fn a_mount_that_stays_full_or_keeps_touching_its_limit_is_one_incident() {
    let mut node = NodeWithDetector::new();
    node.segments = vec![(1, 700 * MIB)];
    node.wait(40);
    for second in 0..200 {
        node.segments = vec![(1, 700 * MIB), (2, if second < 100 || second % 5 == 0 { 300 * MIB } else { 0 })];
        node.wait(1);
    }
    assert_eq!(
        node.outcome(),
        [(Cause::ShmFull, Source::Reading, Some(2))],
        "the process that filled the mount is named"
    );
    let incident = &node.found[0];
    let holders: Vec<_> =
        incident.holders.iter().map(|holder| (holder.resource_user.pid(), holder.amount / MIB)).collect();
    assert_eq!(holders, [(Some(1), 700), (Some(2), 300)]);
    assert!(incident.history.as_ref().unwrap().used.ends_with(&[700 * MIB, 700 * MIB, SHM_SIZE]));

    node.segments = vec![(1, SHM_SIZE)];
    assert_eq!(node.outcome().len(), 2, "filling it again later is another event");
}

#[test]
fn a_reading_and_a_hook_of_one_event_are_one_incident_in_either_order() {
    for hook_delay in -3..=5_i32 {
        for cause in [Cause::ShmFull, Cause::FdLimit] {
            let mut node = NodeWithDetector::new();
            for second in -3..=30 {
                match cause {
                    Cause::ShmFull if second == 0 => node.segments = vec![(2, SHM_SIZE)],
                    Cause::FdLimit if second == 0 => node.process(2).open_fds = Some(1024),
                    _ => {}
                }
                if second >= hook_delay {
                    node.hook(cause, 2);
                }
                node.wait(1);
            }
            let outcome = node.outcome();
            assert!(matches!(outcome[..], [(found, _, Some(2))] if found == cause), "{hook_delay} s: {outcome:?}");
        }
    }
}

#[test]
fn a_hundred_short_lived_processes_are_a_hundred_incidents() {
    for cause in [Cause::ShmFull, Cause::FdLimit, Cause::MapCount, Cause::MemoryLimit] {
        let mut node = NodeWithDetector::new();
        if cause == Cause::ShmFull {
            node.segments = vec![(1, SHM_SIZE)];
            node.wait(1);
        }
        for pid in 100..200 {
            node.hook(cause, pid);
            node.hook(cause, pid);
            node.count_kills(u64::from(cause == Cause::MemoryLimit));
            node.wait(u32::from(pid % 30 == 0));
        }
        let expected: Vec<_> = (100..200).map(|pid| (cause, Source::Hook, Some(pid))).collect();
        assert_eq!(node.outcome(), expected);
    }
}

#[test]
fn growth_that_stays_below_the_limit_is_no_incident() {
    // In thousandths of the limit.
    let shapes: [Vec<u64>; 5] = [
        vec![999; 3],
        (0..=875).step_by(125).collect(),
        (9..=999).step_by(9).collect(),
        (9..=999).step_by(9).chain([999; 30]).collect(),
        [900, 960, 999].repeat(5),
    ];
    for (shape, ends) in shapes.iter().flat_map(|shape| [(shape, true), (shape, false)]) {
        let mut node = NodeWithDetector::new();
        for &part in shape {
            node.segments = vec![(2, part * MIB)];
            node.snapshot.mounts[0].inodes = Some(Usage { used: part, limit: 1000 });
            node.snapshot.node.fds = Some(Usage { used: part, limit: 1000 });
            node.process(2).open_fds = Some(part * 1024 / 1000);
            node.process(2).mappings = Some(part * 65_530 / 1000);
            node.wait(1);
        }
        if ends {
            node.end(2);
        }
        assert_eq!(node.outcome(), [], "{shape:?}");
    }
}

#[test]
fn the_history_at_a_process_limit_is_that_of_the_process_and_not_of_a_fuller_neighbour() {
    for exits_when_refused in [false, true] {
        let mut node = NodeWithDetector::new();
        node.start(3, "job");
        node.process(3).open_fds = Some(600);
        node.process(2).open_fds_limit = Some(64);
        node.wait(30);
        for open_fds in 12..64 {
            node.process(2).open_fds = Some(open_fds);
            node.wait(1);
        }
        if exits_when_refused {
            node.hook(Cause::FdLimit, 2);
            node.snapshot.limit_hits[0].usage = Some(Usage { used: 64, limit: 64 });
            node.end(2);
        } else {
            node.process(2).open_fds = Some(64);
        }
        assert!(matches!(node.outcome()[..], [(Cause::FdLimit, _, Some(2))]));
        let used = &node.found[0].history.as_ref().unwrap().used;
        assert!(used.is_sorted() && used[0] < 20 && used.ends_with(&[64]), "{used:?}");
    }
}

#[test]
fn a_process_that_is_first_read_at_its_limit_has_no_history() {
    let mut node = NodeWithDetector::new();
    node.process(2).open_fds = Some(600);
    node.wait(30);
    node.start(3, "job");
    (node.process(3).open_fds, node.process(3).open_fds_limit) = (Some(64), Some(64));
    assert_eq!(node.outcome(), [(Cause::FdLimit, Source::Reading, Some(3))]);
    assert_eq!(node.found[0].history, None);
}

#[test]
fn a_limit_lowered_to_forbid_descriptors_is_no_incident() {
    let mut node = NodeWithDetector::new();
    node.process(2).open_fds_limit = Some(0);
    assert_eq!(node.outcome(), []);
}

#[test]
fn nobody_is_named_if_no_inventory_saw_the_process_that_filled_the_mount() {
    let mut node = NodeWithDetector::new();
    node.inventory_every = 5;
    node.segments = vec![(1, 400 * MIB)];
    node.wait(41);
    node.segments.push((2, 600 * MIB));
    node.wait(1);
    node.end(2);
    assert_eq!(node.outcome(), [(Cause::ShmFull, Source::Reading, None)]);
}

#[test]
fn the_holders_of_a_mount_that_ended_with_its_container_are_recorded() {
    let mut node = NodeWithDetector::new();
    for _ in 0..100 {
        node.segments.push((2, 10 * MIB));
        node.wait(1);
    }
    node.end(2);
    node.snapshot.mounts.clear();
    assert_eq!(node.outcome(), [(Cause::ShmFull, Source::Reading, Some(2))]);
    assert_eq!((node.found[0].holders[0].resource_user.pid(), node.found[0].holders[0].amount), (Some(2), SHM_SIZE));
}

#[test]
fn a_hit_belongs_to_the_cgroup_that_the_process_was_in_then() {
    let mut node = NodeWithDetector::new();
    node.hook(Cause::FdLimit, 2);
    node.snapshot.limit_hits[0].workload = workload("joined since the scan");
    node.wait(2);
    assert_eq!(node.found[0].resource_user.workload, Some(workload("joined since the scan")));
}
