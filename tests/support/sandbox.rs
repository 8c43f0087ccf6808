//! Runs a test in its own namespaces.
//!
//! shmwarden reads every process and deletes files, so every test that runs shmwarden must use a sandbox.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The environment variable that names the scratch folder. It is set only inside a sandbox.
const SCRATCH_VARIABLE: &str = "SHMWARDEN_TEST_SCRATCH";

/// Runs `test` in namespaces of its own, with an empty 64 MiB /dev/shm, by starting the test binary
/// again there. Every process that the test started is killed when the test ends.
pub fn run(test: impl FnOnce()) {
    if std::env::var_os(SCRATCH_VARIABLE).is_some() {
        return test();
    }
    if !enter(&["true"]).is_some_and(|(passed, _)| passed) {
        return cannot_run("this machine does not let this user make namespaces with unshare");
    }
    let binary = std::env::current_exe().unwrap();
    let name = std::thread::current().name().unwrap().to_owned();
    let (passed, output) =
        enter(&[binary.to_str().unwrap(), "--exact", &name, "--include-ignored", "--nocapture"]).unwrap();
    println!("{output}");
    assert!(passed && output.contains("1 passed"), "failed in its sandbox");
}

/// Like [`run`], for a test that needs real root: other users, or privileges that a user namespace lacks.
pub fn run_as_root(test: impl FnOnce()) {
    if is_real_root() { run(test) } else { cannot_run("the test needs root") }
}

pub fn is_real_root() -> bool {
    let users = std::fs::read_to_string("/proc/self/uid_map").unwrap();
    nix::unistd::geteuid().is_root() && users.contains("4294967295")
}

/// Runs `command` in a new sandbox. Returns whether the command succeeded, and its output.
fn enter(command: &[&str]) -> Option<(bool, String)> {
    let folder = tempfile::Builder::new().prefix("shmwarden-").tempdir().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut unshare = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        unshare.args(["--user", "--map-root-user"]);
    }
    let status = unshare
        .args(["--mount", "--pid", "--ipc", "--net", "--cgroup", "--fork", "--mount-proc", "--kill-child"])
        .args(["sh", "-c", include_str!("sandbox.sh"), "sandbox"])
        .args(command)
        .env(SCRATCH_VARIABLE, folder.path())
        .env("STATE_DIRECTORY", folder.path().join("state"))
        .env("RUNTIME_DIRECTORY", folder.path().join("run"))
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone().unwrap())
        .stderr(log.as_file().try_clone().unwrap())
        .status()
        .ok()?;
    Some((status.success(), String::from_utf8_lossy(&std::fs::read(log.path()).unwrap()).into_owned()))
}

/// Reports that the test is skipped. With `CI` or `SHMWARDEN_TEST_STRICT` set, fails the test instead.
pub fn cannot_run(why: &str) {
    let name = std::thread::current().name().unwrap_or("?").to_owned();
    let strict = ["CI", "SHMWARDEN_TEST_STRICT"].iter().any(|name| std::env::var_os(name).is_some());
    assert!(!strict, "{name} cannot run: {why}");
    // Written directly, since the harness hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "SKIPPED {name}: {why}");
}

/// A path in the sandbox's scratch folder, which is on disk and is removed after the test. Panics outside a sandbox.
pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(SCRATCH_VARIABLE).expect("this must run inside sandbox::run")).join(name)
}

/// Runs a shell command in the sandbox and returns its output. Panics if it fails.
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(scratch("")).output().unwrap();
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// Mounts a fresh tmpfs, with options such as `size=1g`.
pub fn mount_tmpfs(path: impl AsRef<Path>, options: &str) {
    let path = path.as_ref().display();
    sh(&format!("mkdir -p '{path}' && mount -t tmpfs -o {options} shm '{path}'"));
}

/// Polls until `check` returns a value. The timeout is long, because no test checks speed.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "timed out waiting until {what}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}
