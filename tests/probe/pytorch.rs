//! Checks a real DataLoader's segments, in the commands and in a real Prometheus, against /proc.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::checked_used_bytes;
use crate::support::agent::FAST_SCAN;
use crate::support::{Agent, Job, Prometheus, entries, entry, eventually, json, sandbox, scratch, sh, shm, tools};

const BATCH_BYTES: u64 = 4 * 16_384 * 4;

/// The allocated bytes and the holders of each of PyTorch's segments, by inode.
type Segments = BTreeMap<u64, (u64, BTreeSet<u64>)>;

fn from_the_kernel() -> Segments {
    let mut segments = Segments::new();
    for name in shm::names("torch_") {
        let file = shm::path(name).metadata().unwrap();
        segments.entry(file.ino()).or_default().0 = file.blocks() * 512;
    }
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.unwrap().file_name().to_str()?.parse::<u64>().ok());
    for pid in pids {
        for link in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let is_torchs = link.read_link().is_ok_and(|path| path.to_string_lossy().starts_with("/dev/shm/torch_"));
            if let Some(file) = link.metadata().ok().filter(|_| is_torchs) {
                let segment = segments.entry(file.ino()).or_default();
                segment.0 = file.blocks() * 512;
                segment.1.insert(pid);
            }
        }
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        for line in maps.lines().filter(|line| line.contains("/dev/shm/torch_")) {
            segments.entry(line.split_whitespace().nth(4).unwrap().parse().unwrap()).or_default().1.insert(pid);
        }
    }
    segments
}

fn from_the_product(listed: &[Value]) -> Segments {
    let number = |value: &Value| value.as_u64().unwrap();
    let holders = |segment: &Value| segment["holders"].as_array().unwrap().iter().map(number).collect();
    listed
        .iter()
        .map(|segment| (number(&segment["inode"]), (number(&segment["allocated_bytes"]), holders(segment))))
        .collect()
}

fn is_reported_correctly(strategy: &str, kind: &str) {
    let (Some(python), Some(_)) = (tools::torch(), tools::program("prometheus")) else { return };
    sandbox::run(|| {
        let (agent, prometheus) = (Agent::start(FAST_SCAN), Prometheus::scraping_agent());
        let mut job = Job::program(&python, "loader.py", &[strategy, "fork"]);
        job.expect("paused");
        // The weight, the bias, three batches that are kept, and two for each worker in the queue.
        let (truth, listed) = eventually("the queue is full", || {
            let (before, listed) = (from_the_kernel(), entries(&json(&["ls"]), "segments", "producer", "torch"));
            (before.len() == 9 && before == from_the_kernel()).then_some((before, listed))
        });
        assert_eq!(from_the_product(&listed), truth);
        assert!(listed.iter().all(|segment| segment["kind"] == kind), "{listed:#?}");
        let bytes: u64 = truth.values().map(|(bytes, _)| bytes).sum();
        assert!(bytes > 8 * BATCH_BYTES);
        assert_eq!(checked_used_bytes(&entry(&json(&["status"]), "mounts", "id", "/dev/shm")), shm::used_bytes());

        let held = entry(&json(&["ps"]), "processes", "pid", job.pid())["shm_bytes"].as_u64().unwrap();
        assert!(held > 4 * BATCH_BYTES);
        prometheus.wait_for(&format!("sum(shmwarden_segment_bytes{{producer='torch', kind='{kind}'}}) == {bytes}"));
        prometheus.wait_for("sum(shmwarden_segments{producer='torch'}) == 9");
        prometheus.wait_for(&format!("shmwarden_process_shm_bytes{{pid='{}'}} == {held}", job.pid()));
        fs::write(scratch("metrics"), agent.scrape().text).unwrap();
        assert_eq!(sh("promtool check metrics <metrics 2>&1"), "");
        job.resume();
        job.expect("done");
    });
}

#[test]
fn a_data_loader_that_shares_descriptors_is_reported_correctly() {
    is_reported_correctly("file_descriptor", "unlinked");
}

#[test]
fn a_data_loader_that_shares_names_is_reported_correctly() {
    is_reported_correctly("file_system", "named");
}
