//! `run` reports a cause with no more certainty than its evidence supports.

use std::process::Command;

use serde_json::Value;

use crate::support::job::PRELUDE;
use crate::support::{Job, entries, eventually, mount_tmpfs, sandbox, scratch, sh, shmwarden};
use crate::{BINARY, PYTHON, Run, read_report, said};

/// `shmwarden run` on a shell script. `$PYTHON` is set for the script.
fn command(script: &str) -> Command {
    let mut command = shmwarden(&["run", "--place", "docker", "--report", "report.json", "--", "sh", "-c", script]);
    command.env("PYTHON", PYTHON);
    command
}

fn run(script: &str) -> Run {
    Run::of(&mut command(script))
}

fn python(code: &str) -> Run {
    std::fs::write(scratch("job.py"), format!("{PRELUDE}\n{code}")).unwrap();
    run("exec $PYTHON job.py")
}

/// The watcher samples every process and file before it prints a warning. So this fills 85% of
/// /dev/shm, and waits for the warning.
const WAIT_FOR_SAMPLE: &str = "
def wait_for_sample():
    import time
    create('filler', 54 * 2**20 // PAGE)
    while 'near a limit' not in open('said').read():
        time.sleep(0.01)
";

/// Runs the shell command `setup`, and then Python `code` that can call `wait_for_sample()`.
fn sampled_python(setup: &str, code: &str) -> Run {
    std::fs::write(scratch("job.py"), format!("{PRELUDE}{WAIT_FOR_SAMPLE}{code}")).unwrap();
    let stderr = std::fs::File::create(scratch("said")).unwrap();
    let run = Run::of(command(&format!("{setup}\ntimeout 200 $PYTHON job.py")).stderr(stderr));
    Run { said: said(), ..run }
}

/// Each finding as `cause certainty`.
fn findings(run: &Run) -> Vec<String> {
    let line = |finding: &Value| format!("{} {}", finding["cause"], finding["certainty"]).replace('"', "");
    run.report["findings"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn removal_of_a_missing_file_is_confirmed_only_if_the_file_is_known_to_have_existed() {
    sandbox::run(|| {
        assert_eq!(findings(&run("rm /dev/shm/torch_*; $PYTHON -c 'raise KeyError(1)'")), [""; 0]);
        for typo in ["open('/dev/shm/typo.npy')", "import multiprocessing.shared_memory as m\nm.SharedMemory('typo')"] {
            let run = python(typo);
            assert_eq!(findings(&run), ["removed_externally possible"]);
            assert_ne!(run.report["findings"][0]["fixes"][0]["id"], "remove_ipc");
        }
        python("open('/dev/shm/torch_7_2736277857_5')").assert_confirms("removed_externally");
        let remove = "create('frames')\nwait_for_sample()\nos.unlink('/dev/shm/frames')\nopen('/dev/shm/frames')";
        sampled_python("", remove).assert_confirms("removed_externally");
    });
}

#[test]
fn a_bus_error_beside_an_empty_mount_comes_from_another_file() {
    const TRUNCATE: &str =
        "import mmap\nf = open('data', 'w+b'); f.truncate(4096)\nm = mmap.mmap(f.fileno(), 0); f.truncate(0); m[0]";
    sandbox::run(|| {
        assert_eq!(findings(&run("exit 135")), ["not_shared_memory possible", "shm_full possible"]);
        mount_tmpfs("/dev/shm", "size=8g");
        for before in ["", "import faulthandler; faulthandler.enable()\n"] {
            let run = python(&[before, TRUNCATE].concat());
            assert_eq!(findings(&run), ["not_shared_memory likely"]);
            assert!(
                run.said.contains("outside /dev/shm")
                    && entries(&run.report, "ruled_out", "cause", "shm_full").len() == 1
            );
        }
    });
}

#[test]
fn a_mount_that_a_neighbour_filled_is_only_a_possible_cause() {
    sandbox::run(|| {
        sh("fallocate -l 62M /dev/shm/neighbour");
        for script in ["false", "timeout 0.1 sleep 9"] {
            assert_eq!(findings(&run(script)), ["shm_full possible"], "{script}");
        }
        assert_eq!(findings(&run("exit 130")), [""; 0]);
    });
}

#[test]
fn an_errno_text_is_checked_against_the_measurements() {
    sandbox::run(|| {
        assert_eq!(findings(&run("echo 'test_handles[Too many open files] PASSED'; exit 1")), [""; 0]);
        let mention = run("echo 'checking for Too many open files'; exit 1");
        assert!(["fd_limit possible", "fd_limit likely"].contains(&&*findings(&mention)[0]));
        let leak = sampled_python("ulimit -n 64", "wait_for_sample()\n[open('/dev/null') for _ in range(99)]");
        leak.assert_confirms("fd_limit");
        assert!(!leak.said.contains("shmwarden ps"), "no process is left to show");
    });
}

#[test]
fn a_refused_allocation_is_blamed_on_a_low_limit_on_address_space() {
    sandbox::run(|| {
        let run = sampled_python("ulimit -v 300000", "wait_for_sample()\nbytearray(1 << 30)");
        assert_eq!(findings(&run)[0], "address_space likely");
    });
}

#[test]
fn the_job_is_not_measured_between_fork_and_exec() {
    sandbox::run(|| {
        // A long search of PATH delays the exec.
        let path = format!("{}$PATH", "/no:".repeat(20_000));
        let said = sh(&format!("for _ in $(seq 20); do PATH={path} {BINARY} run -- sleep 0.05; done 2>&1"));
        assert!(said.contains("in sleep (pid") && !said.contains("in shmwarden (pid"), "{said}");
    });
}

#[test]
fn the_advised_gc_follows_the_configured_age() {
    sandbox::run(|| {
        sh("leave /dev/shm/torch_812_16; sleep 1.1");
        let error =
            "RuntimeError: unable to open shared memory object </torch_812_16> in read-write mode: File exists (17)";
        for (min_age, overrides_min_age) in [("1h", true), ("1s", false)] {
            std::fs::write(scratch("config.toml"), format!("[gc]\nmin_age = '{min_age}'")).unwrap();
            let flags = ["run", "--config", "config.toml", "--report", "report.json", "--"];
            let run = Run::of(shmwarden(&flags).args(["sh", "-c", "echo \"$0\" >&2; exit 1", error]));
            assert!(run.said.contains("gc --apply"));
            assert_eq!(run.said.contains("--min-age 0s"), overrides_min_age);
        }
    });
}

#[test]
fn a_sigkill_is_not_put_down_to_memory_without_an_oom_kill() {
    sandbox::run(|| {
        let count = || sh("grep ^oom_kill /proc/vmstat");
        for (end, expected) in [("exit 1", "killed likely"), ("kill -KILL $$", "killed confirmed")] {
            // Another test may cause an OOM kill on this machine meanwhile.
            let run = eventually("no OOM kill happens during the job", || {
                let before = count();
                let run = run(&format!("echo 'DataLoader worker (pid 7) is killed by signal: Killed.' >&2; {end}"));
                (count() == before).then_some(run)
            });
            assert_eq!(findings(&run), [expected]);
            assert_eq!(entries(&run.report, "ruled_out", "cause", "memory_limit").len(), 1);
        }
    });
}

#[test]
fn files_that_the_user_copies_from_another_shell_are_not_the_jobs() {
    sandbox::run(|| {
        for wait in ["true", "until [ -e copied ]; do :; done"] {
            let mut job = Job::start(&mut command(&format!("echo started; {wait}; read line")));
            job.expect("started");
            sh("head -c 40M /dev/zero >/dev/shm/psm_5f3a9c01; touch copied");
            job.resume();
            job.wait();
            let report = read_report();
            assert_eq!(report["peaks"]["job_shm_bytes"], 0, "{wait}");
            assert!(report["left_behind"]["files"][0].is_null(), "{wait}");

            for own in ["head -c 9M /dev/zero >/dev/shm/$$", "fallocate -l 9M /dev/shm/own"] {
                assert_eq!(run(own).report["left_behind"]["files"][0]["allocated_bytes"], 9 << 20, "{own}");
            }
            sh("rm /dev/shm/* copied");
        }
    });
}

#[test]
fn a_container_client_behind_a_script_runs_the_job_elsewhere() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=8g");
        let client =
            "#!/bin/sh\nsleep 1; echo 'DataLoader worker (pid 71) is killed by signal: Bus error.' >&2; exit 1";
        std::fs::write(scratch("docker"), client).unwrap();
        let run = run("chmod +x docker; ./docker run img; exit 1");
        assert_eq!(findings(&run), ["shm_full likely"]);
        assert!(run.said.contains("docker runs the job elsewhere") && run.report["peaks"]["shm_bytes"].is_null());
    });
}

#[test]
fn a_failed_jobs_diagnosis_goes_to_the_pods_termination_log() {
    sandbox::run(|| {
        sh(
            "touch null && mount --bind /dev/null null && mount -t tmpfs none /dev && touch /dev/null && mount --bind null /dev/null",
        );
        let message_after = |script: &str| {
            sh(": >/dev/termination-log");
            run(&format!("echo 'received 0 items of ancdata' >&2; {script}"));
            sh("cat /dev/termination-log")
        };
        assert!(message_after("exit 1").starts_with("shmwarden: fd_limit (confirmed)"));
        assert_eq!(message_after("echo own >/dev/termination-log; exit 1"), "own");
        assert_eq!(message_after("exit 0"), "");
    });
}
