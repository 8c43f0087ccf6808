//! Runs the shmwarden binary and parses its output.

use std::process::Command;

use serde_json::Value;

use super::sandbox::scratch;

pub const BINARY: &str = env!("CARGO_BIN_EXE_shmwarden");

/// The binary with its arguments. Panics outside a sandbox.
pub fn shmwarden(args: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(args).current_dir(scratch(""));
    command
}

/// The binary as another user, with no capabilities. Needs `sandbox::run_as_root`.
pub fn shmwarden_as(uid: u32, args: &[&str]) -> Command {
    // That user may have no permission to read the build folder.
    let copy = scratch("shmwarden");
    if !copy.exists() {
        std::fs::copy(BINARY, &copy).unwrap();
    }
    let home = scratch(&format!("home-{uid}"));
    std::fs::create_dir_all(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(uid), Some(uid)).unwrap();
    let mut command = as_user(uid);
    command.arg(copy).args(args).env("HOME", home).env_remove("STATE_DIRECTORY").env_remove("XDG_STATE_HOME");
    command
}

/// A command that runs its arguments as another user.
pub fn as_user(uid: u32) -> Command {
    let mut command = Command::new("setpriv");
    command.args([&format!("--reuid={uid}"), &format!("--regid={uid}"), "--clear-groups"]).current_dir(scratch(""));
    command
}

/// Runs the command and returns its standard output. Panics if the command fails.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of(command.arg("--json"))).unwrap()
}

/// The result of `shmwarden ARGS --json`.
#[track_caller]
pub fn json(args: &[&str]) -> Value {
    json_of(&mut shmwarden(args))
}

/// The entries of the list `key` whose `field` is `value`.
#[track_caller]
pub fn entries(result: &Value, key: &str, field: &str, value: impl Into<Value>) -> Vec<Value> {
    let value = value.into();
    result[key].as_array().unwrap().iter().filter(|entry| entry[field] == value).cloned().collect()
}

/// Like [`entries`], but panics unless exactly one entry matches.
#[track_caller]
pub fn entry(result: &Value, key: &str, field: &str, value: impl Into<Value>) -> Value {
    let value = value.into();
    let mut found = entries(result, key, field, value.clone());
    assert_eq!(found.len(), 1, "expected one of {key} with {field} = {value} in {result:#}");
    found.remove(0)
}
