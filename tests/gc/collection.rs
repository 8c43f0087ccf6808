//! A helper that collects continuously while a test's jobs run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::JoinHandle;

use crate::support::{Agent, Job, eventually, json, sandbox, shm};
use crate::{APPLY, ENFORCE};

/// An agent in `enforce` mode, and `gc --apply` in a loop.
pub struct Collection {
    passes: Arc<AtomicU32>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    pub agent: Agent,
}

impl Collection {
    pub fn start() -> Self {
        let (passes, stop) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
        // A sandbox has a full view of its own /dev/shm only, and some jobs mount another.
        let agent = Agent::start(&format!("{ENFORCE}assume_full_view = true"));
        let (count, stopped) = (passes.clone(), stop.clone());
        let thread = std::thread::spawn(move || {
            while !stopped.load(Relaxed) {
                // A pass counts only if the orphan `nccl-Canary` is gone afterwards.
                if !shm::exists("nccl-Canary") {
                    shm::leave("nccl-Canary");
                }
                let probe = if count.load(Relaxed) % 4 == 0 { "auto" } else { "procfs" };
                json(&[&APPLY[..], &["--assume-full-view", "--probe", probe]].concat());
                count.fetch_add((!shm::exists("nccl-Canary")).into(), Relaxed);
            }
        });
        Self { passes, stop, thread, agent }
    }

    pub fn wait_for_passes(&self) {
        self.agent.wait_for_inventory();
        let goal = self.passes.load(Relaxed) + 5;
        eventually("passes have run", || {
            (self.passes.load(Relaxed) >= goal || self.thread.is_finished()).then_some(())
        });
    }

    /// Keeps a paused job waiting for several passes, then checks that it runs to its end.
    #[track_caller]
    pub fn assert_job_finishes(&self, mut job: Job) {
        self.wait_for_passes();
        job.resume();
        job.expect("done");
        assert!(job.wait().success());
    }

    pub fn end(self) {
        self.stop.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}

pub fn under_collection(test: impl FnOnce(&Collection)) {
    sandbox::run(|| {
        let collection = Collection::start();
        test(&collection);
        collection.end();
    });
}
