//! Tests the collector against real programs, with a minimum age of zero.

#[path = "../support/mod.rs"]
mod support;

mod audit;
mod collection;
mod custodians;
mod garbage;
mod history;
mod interruptions;
mod leak_counters;
mod live_jobs;
mod many_files;
mod mpi;
mod policy;
mod uncollected;
mod unrelated_files;
mod user_data;
mod view;
mod with_an_agent;
mod with_other_jobs;

use serde_json::Value;

use support::{entry, json, scratch};

const APPLY: [&str; 4] = ["gc", "--apply", "--min-age", "0s"];
const ENFORCE: &str =
    "[scan]\ninventory_interval = '1s'\ncpu_percent = 100\n[gc]\nmode = 'enforce'\nmin_age = 0\ninterval = '1s'\n";

/// Runs one pass of `gc --apply`.
#[track_caller]
fn collect() -> Value {
    json(&APPLY)
}

#[track_caller]
fn assert_kept(pass: &Value, name: &str, reason: &str) {
    let segment = entry(pass, "segments", "name", name);
    assert!(segment["outcome"] == "kept" && segment["reason"].as_str().unwrap().contains(reason), "{segment:#}");
}

fn audit_records() -> Vec<Value> {
    let log = std::fs::read_to_string(scratch("state/audit.jsonl")).unwrap_or_default();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
