//! Tests `grow` and the agent's relief on nested containers. Memory limits, real runtimes and other users' descriptors
//! need a guest, and are in `tests/platform/guest/relief.sh`.

#[path = "../support/mod.rs"]
mod support;

mod agent;
mod grow;

use serde_json::Value;

use support::job::container;
use support::{Job, scratch, sh};

const MIB: u64 = 1 << 20;

/// A paused Python job with its own namespaces.
struct Container {
    job: Job,
    pid: u32,
}

impl Container {
    /// `options` are those of its /dev/shm.
    fn start(options: &str, script: &str) -> Self {
        Self::after(&format!("mount -t tmpfs -o {options} shm /dev/shm"), script)
    }

    fn after(setup: &str, script: &str) -> Self {
        let job = Job::python_under(container(setup), &format!("{script}\npause()"));
        Self { pid: job.child_pid(), job }
    }

    fn workload(&self) -> String {
        format!("pidns-{}", sh(&format!("stat -Lc %i /proc/{}/ns/pid", self.pid)))
    }

    fn mount(&self) -> String {
        format!("{}:/dev/shm", self.workload())
    }

    fn totals(&self) -> nix::sys::statvfs::Statvfs {
        nix::sys::statvfs::statvfs(format!("/proc/{}/root/dev/shm", self.pid).as_str()).unwrap()
    }

    fn size(&self) -> u64 {
        self.totals().blocks() * self.totals().fragment_size()
    }
}

fn audit_records() -> Vec<Value> {
    let log = std::fs::read_to_string(scratch("state/audit.jsonl")).unwrap_or_default();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn audit_events() -> Vec<String> {
    audit_records().iter().map(|record| record["event"].as_str().unwrap().into()).collect()
}
