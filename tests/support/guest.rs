//! Runs a script as root in a throw-away virtual machine, through `tests/guest/run`.
//!
//! A guest needs root, qemu and mmdebstrap. Mark such a test `#[ignore]` and put "guest" in its name, so that
//! `tests/run` finds the test. Include this module with `#[path = "../support/guest.rs"] mod guest;`.

#![allow(dead_code, reason = "each test binary uses only some of the helpers")]

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// A guest that has not booted yet. Relative paths start at the repository's root.
pub struct Guest {
    command: Command,
}

impl Guest {
    /// A guest with nothing copied in.
    pub fn bare() -> Self {
        let mut command = Command::new(Path::new(REPOSITORY).join("tests/guest/run"));
        command.current_dir(REPOSITORY).stderr(Stdio::inherit());
        Self { command }
    }

    /// A guest with the binary under test on its `PATH`.
    pub fn with_shmwarden() -> Self {
        Self::bare().copy(env!("CARGO_BIN_EXE_shmwarden"), "/usr/local/bin/shmwarden")
    }

    /// Copies a file or folder to an absolute path in the guest.
    pub fn copy(self, source: impl AsRef<Path>, destination: &str) -> Self {
        let mut pair = OsString::from(source.as_ref());
        pair.push(":");
        pair.push(destination);
        self.option("--copy", pair)
    }

    /// Passes any option of `tests/guest/run`, such as `--memory` or `--out`.
    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg(name).arg(value);
        self
    }

    /// Runs the script file and returns its standard output. Panics unless it succeeds.
    pub fn run(mut self, script: impl AsRef<Path>) -> String {
        let script = script.as_ref();
        let output = self.command.arg(script).output();
        let output = output.expect("tests/guest/run should start");
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "{} failed in the guest ({}):\n{stdout}", script.display(), output.status);
        stdout
    }
}
