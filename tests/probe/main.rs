//! What the commands and the metrics say of a node, against what the kernel says.

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod mounts;
mod processes;
mod pytorch;
mod segments;

use serde_json::Value;

/// Checks the one rule that holds for every mount at every instant, and returns its used bytes.
#[track_caller]
fn adds_up(mount: &Value) -> u64 {
    let bytes = |field: &str| mount[field].as_u64().unwrap();
    assert_eq!(bytes("named_bytes") + bytes("unlinked_bytes") + bytes("unattributed_bytes"), bytes("used_bytes"));
    bytes("used_bytes")
}
