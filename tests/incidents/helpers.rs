//! Jobs that reach a limit, and helpers that read and write incident records.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Agent, eventually, json, scratch};

pub const FILL_MOUNT: &str = "
rename_self('filler\\x1b[2J')
fd = create('secret-name')
try:
    while True: os.write(fd, bytes(1 << 20))
except OSError: pause()";

pub const FILL_DESCRIPTORS: &str = "
import resource
os.closerange(64, 1024)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
try:
    while True: os.dup(0)
except OSError: pause()";

pub fn list(result: &Value) -> Vec<Value> {
    result["incidents"].as_array().unwrap().clone()
}

#[track_caller]
pub fn wait_for_incidents(count: usize) -> Vec<Value> {
    let found = eventually("the incidents are recorded", || {
        Some(list(&json(&["incidents"]))).filter(|found| found.len() >= count)
    });
    assert_eq!(found.len(), count, "{found:#?}");
    found
}

pub fn stop(mut agent: Agent) {
    agent.job.signal(Signal::SIGTERM);
    assert!(agent.job.wait().success());
}

/// An old record of a full /dev/shm, with a command of `length` bytes.
pub fn old_record(pid: u32, length: usize) -> String {
    let record = serde_json::json!({
        "version": 1, "time": "2001-01-01T00:00:00Z", "cause": "shm_full", "source": "reading", "mount": "/dev/shm",
        "uid": 1001, "pid": pid, "command": "x".repeat(length), "holders": [],
    });
    format!("{record}\n")
}

pub fn write_state(name: &str, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(scratch("state")).unwrap();
    std::fs::write(scratch("state").join(name), content).unwrap();
}
