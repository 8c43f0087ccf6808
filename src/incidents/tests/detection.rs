use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use crate::forecast::testing::{FakeNode, MIB, SHM, SHM_SIZE, cgroup, workload};
use crate::incidents::{Detector, Incident, OomReason, Source};
use crate::model::{Cause, LimitHit, Pid, ProcessId};

struct Watched {
    node: FakeNode,
    detector: Detector,
    found: Vec<Incident>,
}

impl Deref for Watched {
    type Target = FakeNode;

    fn deref(&self) -> &FakeNode {
        &self.node
    }
}

impl DerefMut for Watched {
    fn deref_mut(&mut self) -> &mut FakeNode {
        &mut self.node
    }
}

impl Watched {
    /// With pid 1 in the container `other` and pid 2 in `job`.
    fn new() -> Self {
        let mut watched = Self { node: FakeNode::new(), detector: Detector::default(), found: Vec::new() };
        watched.start(1, "other");
        watched.start(2, "job");
        watched.wait(2);
        watched
    }

    fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.node.tick();
            self.found.extend(self.detector.observe(&self.node.snapshot, &self.node.outlooks, &self.node.forecaster));
            self.snapshot.limit_hits.clear();
        }
    }

    /// A process that no snapshot has is taken to have started just now.
    fn hook(&mut self, cause: Cause, pid: Pid) {
        let time = self.snapshot.time;
        let unseen = ProcessId { pid, start_ticks: time.uptime.as_secs() * 100 };
        let process = self.snapshot.process_with_pid(pid).map_or(unseen, |process| process.id);
        let device = (cause == Cause::ShmFull).then_some(SHM);
        let (command, workload) = ("python".into(), workload("job"));
        self.snapshot.limit_hits.push(LimitHit {
            time,
            cause,
            process,
            command,
            uid: 1000,
            workload,
            device,
            usage: None,
        });
    }

    fn count_kills(&mut self, kills: u64) {
        *self.snapshot.node.oom_kills.as_mut().unwrap() += kills;
    }

    /// Everything found, once nothing more can come.
    fn outcome(&mut self) -> Vec<(Cause, Source, Option<Pid>)> {
        self.wait(20);
        self.found.iter().map(|incident| (incident.cause, incident.source, incident.party.pid())).collect()
    }
}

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
fn a_leak_that_kills_between_two_readings_is_inferred() {
    let mut node = Watched::new();
    for fds in (20..1020).step_by(9) {
        node.process(2).open_fds = Some(fds);
        node.wait(1);
    }
    node.end(2);
    node.start(3, "job");
    for _ in 0..99 {
        node.segments.push((3, 10 * MIB));
        node.wait(1);
    }
    node.end(3);
    assert_eq!(
        node.outcome(),
        [(Cause::FdLimit, Source::Inferred, Some(2)), (Cause::ShmFull, Source::Inferred, Some(3))]
    );
    assert_eq!(
        node.found[0].summary(),
        "python (pid 2, container job): probably ran out of descriptors (last seen at 1,019 of 1,024)"
    );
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
fn an_oom_kill_is_put_down_to_its_job_after_the_cgroup_is_gone() {
    let mut node = Watched::new();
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
        "OOM kill at the memory limit (last seen at 996 MiB of 1000 MiB); the reason is shared memory, 396 MiB of it"
    );
    assert_eq!(incident.holders[0].party.pid(), Some(2));
    assert_eq!(incident.history.as_ref().unwrap().used.last(), Some(&(996 * MIB)));
}

#[test]
fn a_kill_that_cgroup_ancestor_node_and_hook_all_report_is_one_incident() {
    for (node_delay, hook) in [(-1, false), (0, false), (1, false), (0, true), (1, true)] {
        let mut node = Watched::new();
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
fn a_kill_on_a_full_node_is_the_nodes() {
    let mut node = Watched::new();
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
        let mut node = Watched::new();
        node.snapshot.view.whole_node = whole_node;
        node.end(2);
        node.count_kills(1);
        assert_eq!(node.outcome(), expected);
    }
}

#[test]
fn kills_from_before_the_first_look_are_no_incidents() {
    let mut node = Watched::new();
    node.charge("job", 10, 0, 7);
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

#[test]
fn a_kill_beneath_a_job_is_the_jobs_only_where_its_count_leaves_that_out() {
    for (local, expected) in [(true, Some(2)), (false, None)] {
        let mut node = Watched::new();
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
    let mut node = Watched::new();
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
    for (gap, resting) in [0, 4, 11].into_iter().flat_map(|gap| (1..20).map(move |resting| (gap, resting))) {
        let mut node = Watched::new();
        node.start(3, "job");
        let read = |node: &mut Watched, shared, kills| {
            node.charge("job", 10, shared, kills);
            node.snapshot.time.uptime += Duration::from_secs(gap);
            node.wait(1);
        };
        read(&mut node, 985, 0);
        (0..resting).for_each(|_| read(&mut node, 980, 0));
        // The victim is found gone a reading before its kill is counted.
        node.end(2);
        read(&mut node, 0, 0);
        node.count_kills(1);
        (0..3).for_each(|_| read(&mut node, 0, 1));
        assert_eq!(node.outcome(), [(Cause::MemoryLimit, Source::Counter, Some(2))], "{gap} s, {resting}");
        assert_eq!(node.found[0].oom.unwrap().reason, OomReason::SharedMemory, "{gap} s, {resting}");
    }
}
