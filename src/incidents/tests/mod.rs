mod kills;
mod limits;
mod storage;

use std::ops::{Deref, DerefMut};

use crate::forecast::testing::{FakeNode, SHM, workload};
use crate::incidents::{Detector, Incident, Source};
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
            self.found.extend(self.detector.observe(
                &self.node.snapshot,
                &self.node.limit_statuses,
                &self.node.forecaster,
            ));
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

    /// Everything found, once nothing more can come.
    fn outcome(&mut self) -> Vec<(Cause, Source, Option<Pid>)> {
        self.wait(20);
        self.found.iter().map(|incident| (incident.cause, incident.source, incident.resource_user.pid())).collect()
    }
}
