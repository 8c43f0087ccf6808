use super::Watched;
use crate::forecast::testing::{MIB, SHM_SIZE};
use crate::incidents::Source;
use crate::model::Cause;

#[test]
fn a_mount_that_stays_full_or_keeps_touching_its_limit_is_one_incident() {
    let mut node = Watched::new();
    node.segments = vec![(1, 700 * MIB)];
    node.wait(40);
    for second in 0..200 {
        node.segments = vec![(1, 700 * MIB), (2, if second < 100 || second % 5 == 0 { 300 * MIB } else { 0 })];
        node.wait(1);
    }
    assert_eq!(node.outcome(), [(Cause::ShmFull, Source::Reading, Some(2))], "the filler is named, not the largest");
    let incident = &node.found[0];
    let holders: Vec<_> = incident.holders.iter().map(|holder| (holder.party.pid(), holder.amount / MIB)).collect();
    assert_eq!(holders, [(Some(1), 700), (Some(2), 300)]);
    assert!(incident.history.as_ref().unwrap().used.ends_with(&[700 * MIB, 700 * MIB, SHM_SIZE]));

    node.segments = vec![(1, SHM_SIZE)];
    assert_eq!(node.outcome().len(), 2, "filling it again later is another event");
}

#[test]
fn a_reading_and_a_hook_of_one_event_are_one_incident_in_either_order() {
    for hook_delay in -3..=5_i32 {
        for cause in [Cause::ShmFull, Cause::FdLimit] {
            let mut node = Watched::new();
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
        let mut node = Watched::new();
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
fn a_leak_that_stops_dead_a_step_from_its_limit_is_inferred_though_the_process_lives() {
    let mut node = Watched::new();
    for fds in (20..1020).step_by(9).chain([1012; 30]) {
        node.process(2).open_fds = Some(fds);
        node.wait(1);
    }
    assert_eq!(node.outcome(), [(Cause::FdLimit, Source::Inferred, Some(2))]);
    node.end(2);
    assert_eq!(node.outcome().len(), 1);
}

#[test]
fn a_leak_that_stumbles_and_then_catches_up_with_its_limit_is_inferred() {
    let mut node = Watched::new();
    for fds in (20..=1000).step_by(4).chain([1001, 1002]) {
        node.process(2).open_fds = Some(fds);
        node.wait(1);
    }
    node.end(2);
    assert_eq!(node.outcome(), [(Cause::FdLimit, Source::Inferred, Some(2))]);
}

#[test]
fn ending_near_a_limit_is_no_incident() {
    let in_one_step = vec![1020; 3];
    let well_short = (20..900).step_by(9).collect();
    let long_after_a_quick_rise = (120..=1020).step_by(100).chain([1020; 15]).collect();
    let at_its_usual_peak = [vec![1020], vec![900; 20], [900, 960, 1020].repeat(5)].concat();
    for readings in [in_one_step, well_short, long_after_a_quick_rise, at_its_usual_peak] {
        let mut node = Watched::new();
        for &fds in &readings {
            node.process(2).open_fds = Some(fds);
            node.wait(1);
        }
        node.end(2);
        assert_eq!(node.outcome(), [], "{readings:?}");
    }
}

#[test]
fn a_limit_lowered_to_forbid_descriptors_is_no_incident() {
    let mut node = Watched::new();
    node.process(2).open_fds_limit = Some(0);
    assert_eq!(node.outcome(), []);
}

#[test]
fn a_bystander_is_not_blamed_for_a_filler_that_no_inventory_saw() {
    let mut node = Watched::new();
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
    let mut node = Watched::new();
    for _ in 0..99 {
        node.segments.push((2, 10 * MIB));
        node.wait(1);
    }
    node.end(2);
    node.snapshot.mounts.clear();
    assert_eq!(node.outcome(), [(Cause::ShmFull, Source::Inferred, Some(2))]);
    assert_eq!((node.found[0].holders[0].party.pid(), node.found[0].holders[0].amount), (Some(2), 990 * MIB));
}
