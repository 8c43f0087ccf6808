//! Checks the rules in `config/` and the dashboards with Prometheus. `tests/dashboards/draw` draws the panels.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod conventions;
mod dashboard;
mod live;
mod routes;
mod rules;

use std::path::{Path, PathBuf};

use serde_json::Value;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(repository("").join(path)).unwrap()
}

fn yaml(path: impl AsRef<Path>) -> Value {
    serde_yaml_ng::from_str(&read(path)).unwrap()
}

/// The entries of a JSON array, or no entries if the array is missing.
fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A JSON string, or "" if the string is missing.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Runs the command. If the command fails, panics with its output.
#[track_caller]
fn assert_passes(command: &mut std::process::Command) {
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&printed));
}
