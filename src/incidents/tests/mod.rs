//! A simulated node with a detector, which the tests of this module share.

mod limits;
mod oom_kills;
mod storage;

use std::ops::{Deref, DerefMut};

use crate::forecast::testing::{FakeNode, SHM, workload};
use crate::incidents::{Detector, Incident, Source};
use crate::model::{Cause, LimitHit, Pid, ProcessId};

struct NodeWithDetector {
    node: FakeNode,
    detector: Detector,
    found: Vec<Incident>,
}

impl Deref for NodeWithDetector {
    type Target = FakeNode;

    fn deref(&self) -> &FakeNode {
        &self.node
    }
}

impl DerefMut for NodeWithDetector {
    fn deref_mut(&mut self) -> &mut FakeNode {
        &mut self.node
    }
}

impl NodeWithDetector {
    /// Starts pid 1 in the container `other` and pid 2 in `job`.
    fn new() -> Self {
        let mut node = Self { node: FakeNode::new(), detector: Detector::default(), found: Vec::new() };
        node.start(1, "other");
        node.start(2, "job");
        node.wait(2);
        node
    }

    fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.node.tick();
            self.found.extend(self.detector.observe(
                &self.node.snapshot,
                &self.node.limit_statuses,
                &self.node.forecaster,
            ));
            self.snapshot.limit_hits.clear();
        }
    }

    /// Reports a refusal or a kill, as a hook does. A pid that is not in the snapshot has just started.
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
            own_pid: pid,
            pid_namespace: 1,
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

    /// Waits until no incident is pending, and returns every incident so far.
    fn outcome(&mut self) -> Vec<(Cause, Source, Option<Pid>)> {
        self.wait(20);
        self.found.iter().map(|incident| (incident.cause, incident.source, incident.resource_user.pid())).collect()
    }
}
