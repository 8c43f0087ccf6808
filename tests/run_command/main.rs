//! `shmwarden run`. Most tests run a script twice, with and without `run`, and compare the output.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod blame;
mod code_fixes;
mod find_holders;
mod growth;
mod helper_failures;
mod inherited;
mod job_group;
mod job_parent;
mod launchers;
mod memory;
mod pytorch;
mod rescue;
mod resource_limits;
mod signals;
mod stalled_reader;
mod streams;
mod terminal;
mod watching;

use std::process::{Command, ExitStatus};

use serde_json::Value;
use support::product::BINARY;
use support::tools::PYTHON;
use support::{Job, eventually, scratch, shmwarden};

/// `shmwarden run -- python -c SCRIPT`, with `support/prelude.py` before the script.
fn watched_python(script: &str) -> Command {
    shmwarden(&["run", "--", PYTHON, "-c", &format!("{}\n{script}", support::job::PRELUDE)])
}

/// Runs a bash script with `$RUN` empty, and again with `$RUN` set to `shmwarden run --`. Checks that both print the
/// same, and returns that output.
#[track_caller]
fn compare_bash(script: &str) -> String {
    let [alone, watched] = [String::new(), format!("{BINARY} run --")].map(|run| {
        let mut bash = Command::new("timeout");
        bash.args(["-s", "KILL", "120", "bash", "-c", script]).env("RUN", run).env("PYTHON", PYTHON);
        bash.env("PRELUDE", include_str!("launcher.py"));
        let output = bash.current_dir(scratch("")).output().unwrap();
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{}", output.status);
        String::from_utf8_lossy(&output.stdout).into_owned()
    });
    assert_eq!(watched, alone, "the output under `run` (left) differs from the output without it (right)");
    watched
}

/// Like [`compare_bash`], for a Python script. The script has the functions of `launcher.py` and its own folder.
#[track_caller]
fn compare_python(script: &str) -> String {
    std::fs::write(scratch("script"), script).unwrap();
    // The output goes to files, since a process that a failed script leaves running would keep a pipe open.
    compare_bash(
        r#"mkdir -p work; cd work; $PYTHON -uc "$PRELUDE$(cat ../script)" >>../out 2>>../err
        status=$?; cat ../out; cat ../err >&2; rm ../out ../err; exit $status"#,
    )
}

/// The pid of the child or grandchild of `run` that has this name.
fn pid_named(run: &Job, name: &str) -> i32 {
    eventually(&format!("{name} runs"), || {
        let parents = format!("{0},$(pgrep -d, -P {0})", run.pid());
        support::sh(&format!("pgrep -r R,S,D,T -P {parents} -x {name} || true")).parse().ok()
    })
}

fn send(pid: i32, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal).unwrap();
}

/// The process state as `ps` shows it. `None` once the process is gone.
fn state_of(pid: i32) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// A finished `shmwarden run --report report.json`.
struct Run {
    status: ExitStatus,
    printed: String,
    /// Standard error.
    said: String,
    report: Value,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.current_dir(scratch("")).output().unwrap();
        let [printed, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        eprintln!("{said}");
        Self { status: output.status, printed, said, report: read_report() }
    }

    #[track_caller]
    fn assert_confirms(&self, cause: &str) {
        let first = &self.report["findings"][0];
        assert_eq!([&first["cause"], &first["certainty"]], [cause, "confirmed"]);
        assert!(!self.status.success() && self.said.contains(&format!("{cause} (confirmed)")));
    }
}

fn read_report() -> Value {
    serde_json::from_slice(&std::fs::read(scratch("report.json")).unwrap()).unwrap()
}

/// The file `said`, where tests send the standard error of a job that is still running.
fn said() -> String {
    String::from_utf8_lossy(&std::fs::read(scratch("said")).unwrap_or_default()).into_owned()
}
