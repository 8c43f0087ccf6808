//! Starts a program, and exchanges lines with it over its standard input and output.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::sandbox::{eventually, scratch};
use super::tools::PYTHON;

/// Python helpers that [`Job::python`] puts before every script.
pub const PRELUDE: &str = include_str!("prelude.py");

pub struct Job {
    child: Child,
    lines: Receiver<String>,
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.current_dir(scratch("")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    /// Runs `script` after [`PRELUDE`], and returns at the script's first `pause()`.
    pub fn python(script: &str) -> Self {
        Self::python_under(Command::new("env"), script)
    }

    /// Like [`Job::python`], but runs Python under `wrapper`, such as [`container`] or `as_user`.
    pub fn python_under(mut wrapper: Command, script: &str) -> Self {
        let job = Self::start(wrapper.args([PYTHON, "-c", &format!("{PRELUDE}\n{script}")]));
        job.expect("paused");
        job
    }

    /// Runs a file of `tests/programs`.
    pub fn program(python: &Path, name: &str, args: &[&str]) -> Self {
        Self::start(Command::new(python).arg(program_path(name)).args(args))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The pid of the job's only child, such as the first process of a [`container`].
    pub fn child_pid(&self) -> u32 {
        super::sandbox::sh(&format!("pgrep -P {}", self.pid())).parse().unwrap()
    }

    /// Waits for the next line of the job's output.
    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(Duration::from_secs(300)).expect("the job ended, or printed no line in time")
    }

    #[track_caller]
    pub fn expect(&self, line: &str) {
        assert_eq!(self.line(), line);
    }

    /// Makes the job's `pause()` return.
    pub fn resume(&mut self) {
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
    }

    /// Lets the job run to its next `pause()`.
    #[track_caller]
    pub fn step(&mut self) {
        self.resume();
        self.expect("paused");
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the job ends", || self.child.try_wait().unwrap())
    }
}

pub fn program_path(name: &str) -> String {
    format!("{}/tests/programs/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A command that runs its arguments as pid 1 of a nested container, after the shell commands `setup`.
pub fn container(setup: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--ipc", "--fork", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-ec", &format!("{setup}\nexec \"$@\""), "container"]);
    command
}
