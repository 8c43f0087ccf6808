//! The product reads every process and deletes files, so every test that runs it runs here.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const SCRATCH: &str = "SHMWARDEN_TEST_SCRATCH";

/// Runs `test` in namespaces of its own, with an empty 64 MiB /dev/shm, by starting the test binary
/// again there. Whatever the test started ends with it.
pub fn run(test: impl FnOnce()) {
    if std::env::var_os(SCRATCH).is_some() {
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

/// As [`run`], for a test that needs real root: other users, or privileges that a user namespace lacks.
pub fn run_as_root(test: impl FnOnce()) {
    if is_real_root() { run(test) } else { cannot_run("it needs root") }
}

pub fn is_real_root() -> bool {
    let users = std::fs::read_to_string("/proc/self/uid_map").unwrap();
    nix::unistd::geteuid().is_root() && users.contains("4294967295")
}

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
        .env(SCRATCH, folder.path())
        .env("STATE_DIRECTORY", folder.path().join("state"))
        .env("RUNTIME_DIRECTORY", folder.path().join("run"))
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone().unwrap())
        .stderr(log.as_file().try_clone().unwrap())
        .status()
        .ok()?;
    Some((status.success(), String::from_utf8_lossy(&std::fs::read(log.path()).unwrap()).into_owned()))
}

/// Says that the test was not run. Where everything is supposed to be installed, that is a failure.
pub fn cannot_run(why: &str) {
    let name = std::thread::current().name().unwrap_or("?").to_owned();
    let strict = ["CI", "SHMWARDEN_TEST_STRICT"].iter().any(|name| std::env::var_os(name).is_some());
    assert!(!strict, "{name} cannot run: {why}");
    // Written directly, since the harness hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "SKIPPED {name}: {why}");
}

/// A path in a folder on disk that ends with the sandbox. Panics outside a sandbox.
pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(SCRATCH).expect("this must run inside sandbox::run")).join(name)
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

/// Polls until `check` gives a value. The deadline is generous because it is not what is tested.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}
