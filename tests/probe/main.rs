//! Compares the commands' output and the metrics with what the kernel reports.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod commands;
mod mounts;
mod processes;
mod pytorch;
mod segments;
mod workloads;

use serde_json::Value;

/// Checks that a mount's parts add up to its used bytes, and returns those bytes.
#[track_caller]
fn checked_used_bytes(mount: &Value) -> u64 {
    let bytes = |field: &str| mount[field].as_u64().unwrap();
    assert_eq!(bytes("named_bytes") + bytes("unlinked_bytes") + bytes("unattributed_bytes"), bytes("used_bytes"));
    bytes("used_bytes")
}
