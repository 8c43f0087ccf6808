//! Which workload and process an OOM kill is assigned to.

use std::sync::Arc;
use std::time::Duration;

use super::NodeWithDetector;
use crate::forecast::testing::{MIB, cgroup};
use crate::incidents::record::{OomReason, Source};
use crate::model::Cause;

#[test]
fn a_job_that_ends_at_its_memory_limit_without_a_kill_is_no_incident() {
    let mut node = NodeWithDetector::new();
    for shared in (0..=1000).step_by(20) {
        node.charge("job", 0, shared, 0);
        node.wait(1);
    }
    node.end(2);
    assert_eq!(node.outcome(), []);
}

#[test]
fn one_kill_among_jobs_that_end_together_blames_none_of_them() {
    for (finished_mib, killed_mib) in [(875, 100), (990, 950)] {
        let mut node = NodeWithDetector::new();
        node.start(3, "finished");
        node.charge("finished", finished_mib, 0, 0);
        node.charge("job", killed_mib, 0, 0);
        node.wait(2);
        node.end(2);
        node.end(3);
        node.count_kills(1);
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, None)], "{finished_mib} MiB");
    }
}

#[test]
fn old_kills_of_a_cgroup_that_appears_during_another_kill_are_no_incident() {
    let mut node = NodeWithDetector::new();
    node.start(3, "job");
    node.charge("job", 990, 0, 0);
    node.wait(2);
    node.charge("other", 10, 0, 7);
    node.charge("job", 10, 0, 1);
    node.end(2);
    node.count_kills(1);
    assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(2))]);
}

#[test]
fn an_oom_kill_is_assigned_to_its_job_after_the_cgroup_is_gone() {
    let mut node = NodeWithDetector::new();
    node.start(3, "finished");
    node.charge("other", 990, 0, 0);
    node.charge("finished", 100, 0, 0);
    // Most of the memory is private, but what grows is shared.
    for shared in (0..400).step_by(4) {
        node.segments = vec![(2, shared * MIB)];
        node.charge("job", 600, shared, 0);
        node.wait(1);
    }
    node.end(2);
    node.end(3);
    node.count_kills(1);
    assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(2))]);
    let incident = &node.found[0];
    assert_eq!(
        incident.what_happened(),
        "OOM kill at the memory limit (last seen at 996 MiB of 1000 MiB); the reason is shared memory (396 MiB)"
    );
    assert_eq!(incident.holders[0].resource_user.pid(), Some(2));
    assert_eq!(incident.history.as_ref().unwrap().used.last(), Some(&(996 * MIB)));
}

#[test]
fn a_kill_that_cgroup_ancestor_node_and_hook_all_report_is_one_incident() {
    for (node_delay, hook) in [(-1, false), (0, false), (1, false), (0, true), (1, true)] {
        let mut node = NodeWithDetector::new();
        node.start(3, "job");
        node.start(4, "job");
        node.process(3).resident_bytes = 900 * MIB;
        for second in -3..5 {
            let kills = if second >= 0 { 2 } else { 0 };
            node.charge("job", 950, 10, kills);
            node.charge("other", 10, 0, 0);
            node.container("other").tightest = Some(cgroup("/pod", 960, 10, kills));
            if second == node_delay {
                node.count_kills(2);
            }
            for pid in [3, 4] {
                match second {
                    0 if hook => node.hook(Cause::MemoryLimit, pid),
                    3 => node.end(pid),
                    _ => {}
                }
            }
            node.wait(1);
        }
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, if hook { Source::Hook } else { Source::Counter }, Some(3))]);
        let oom = node.found[0].oom.unwrap();
        assert_eq!((oom.kills, oom.reason), (2, OomReason::PrivateMemory));
    }
}

#[test]
fn a_kill_on_a_full_node_has_the_cause_node_memory() {
    let mut node = NodeWithDetector::new();
    node.process(2).resident_bytes = 60_000 * MIB;
    node.snapshot.node.memory.as_mut().unwrap().used = 63_000 * MIB;
    node.wait(2);
    node.end(1);
    node.end(2);
    node.snapshot.node.memory.as_mut().unwrap().used = 3000 * MIB;
    node.count_kills(1);
    assert_eq!(node.outcome(), [(Cause::NodeMemory, Source::Counter, Some(2))]);
}

#[test]
fn a_kill_with_no_evidence_blames_nobody_and_from_a_container_is_ignored() {
    for (whole_node, expected) in [(true, vec![(Cause::MemoryLimit, Source::Counter, None)]), (false, vec![])] {
        let mut node = NodeWithDetector::new();
        node.snapshot.view.whole_node = whole_node;
        node.end(2);
        node.count_kills(1);
        assert_eq!(node.outcome(), expected);
    }
}

#[test]
fn kills_from_before_the_first_reading_are_no_incidents() {
    let mut node = NodeWithDetector::new();
    node.charge("job", 10, 0, 7);
    assert_eq!(node.outcome(), []);
}

#[test]
fn a_kill_in_a_child_cgroup_is_assigned_to_the_job_only_if_its_count_excludes_children() {
    for (local, expected) in [(true, Some(2)), (false, None)] {
        let mut node = NodeWithDetector::new();
        node.start(3, "job");
        node.process(2).cgroup = "/pod/job/step_0".into();
        node.charge("job", 990, 0, 0);
        let job = node.container("job");
        Arc::make_mut(job.memory.as_mut().unwrap()).oom_kills_are_local = local;
        job.tightest = job.memory.clone();
        node.wait(2);
        node.end(2);
        node.count_kills(1);
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, expected)]);
    }
}

#[test]
fn a_victim_last_seen_without_its_memory_is_still_the_victim() {
    let mut node = NodeWithDetector::new();
    node.start(3, "job");
    node.start(4, "job");
    node.process(3).resident_bytes = 900 * MIB;
    node.charge("job", 990, 0, 0);
    node.wait(4);
    node.process(3).resident_bytes = 0;
    node.charge("job", 90, 0, 1);
    node.count_kills(1);
    node.wait(1);
    node.end(3);
    node.end(4);
    assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(3))]);
}

#[test]
fn a_kill_keeps_its_victim_and_figures_however_slowly_the_node_is_read() {
    for (gap, steady_readings) in
        [0, 4, 11].into_iter().flat_map(|gap| (1..20).map(move |steady_readings| (gap, steady_readings)))
    {
        let mut node = NodeWithDetector::new();
        node.start(3, "job");
        let read = |node: &mut NodeWithDetector, shared, kills| {
            node.charge("job", 10, shared, kills);
            node.snapshot.time.uptime += Duration::from_secs(gap);
            node.wait(1);
        };
        read(&mut node, 985, 0);
        (0..steady_readings).for_each(|_| read(&mut node, 980, 0));
        // The victim is seen to have exited one reading before its kill is counted.
        node.end(2);
        read(&mut node, 0, 0);
        node.count_kills(1);
        (0..3).for_each(|_| read(&mut node, 0, 1));
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(2))], "{gap} s, {steady_readings}");
        assert_eq!(node.found[0].oom.unwrap().reason, OomReason::SharedMemory, "{gap} s, {steady_readings}");
    }
}

#[test]
fn kills_at_a_limit_inside_a_job_are_one_incident_of_that_job() {
    for kills_of_the_job in [1, 2] {
        let mut node = NodeWithDetector::new();
        node.start(3, "job");
        for kills in [0, 0, 1] {
            node.charge("job", 990, 0, kills * kills_of_the_job);
            node.container("job").tightest = Some(cgroup("/pod/job/step_0", 990, 0, kills));
            node.wait(1);
        }
        node.end(2);
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(2))]);
        assert_eq!(node.found[0].oom.unwrap().kills, kills_of_the_job);
    }
}
