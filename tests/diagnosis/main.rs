//! `explain`, `doctor` and `size`, against real programs that really fail.

#[path = "../support/mod.rs"]
mod support;

mod agent;
mod doctor;
mod guest;
mod logs;
mod programs;
mod pytorch;
mod size;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

use support::product::BINARY;
use support::scratch;

/// Runs a shell script in the sandbox, where `shmwarden` is on the path.
fn shell(script: &str) -> Output {
    let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", script]).env("PATH", path).env("OMP_NUM_THREADS", "1").current_dir(scratch(""));
    command.output().unwrap()
}

#[track_caller]
fn json_from(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// A Python program in the sandbox.
struct Program<'a> {
    python: &'a Path,
    /// Shell commands that come first, such as `ulimit`.
    setup: &'a str,
}

impl Program<'_> {
    fn run(&self, code: &str, afterwards: &str) -> Output {
        std::fs::write(scratch("job.py"), code).unwrap();
        shell(&format!("{}\ntimeout 200 {} job.py >job.log 2>&1\n{afterwards}", self.setup, self.python.display()))
    }

    /// Runs `code`, which must fail, and explains its log in the same shell.
    #[track_caller]
    fn explained(&self, code: &str) -> Value {
        let output = self.run(code, "[ $? != 0 ] && shmwarden explain --json job.log || cat job.log >&2");
        println!("{}", String::from_utf8_lossy(&std::fs::read(scratch("job.log")).unwrap()));
        json_from(&output)
    }

    #[track_caller]
    fn passes(&self, code: &str) {
        let output = self.run(code, "status=$?; cat job.log; exit $status");
        assert!(output.status.success(), "{code}\n{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[track_caller]
fn assert_first(result: &Value, cause: &str, certainty: &str) {
    let first = &result["findings"][0];
    assert!(first["cause"] == cause && first["certainty"] == certainty, "not {cause}, {certainty}: {result:#}");
}

fn causes(result: &Value) -> Vec<&str> {
    result["findings"].as_array().unwrap().iter().map(|finding| finding["cause"].as_str().unwrap()).collect()
}

fn fix_ids(finding: &Value) -> Vec<&str> {
    finding["fixes"].as_array().unwrap().iter().map(|fix| fix["id"].as_str().unwrap()).collect()
}

/// What the fix `id` says to paste.
#[track_caller]
fn snippet(finding: &Value, id: &str) -> String {
    support::entry(finding, "fixes", "id", id)["snippet"].as_str().unwrap().to_owned()
}
