//! `run` claims no more than it has seen.

use serde_json::Value;

use crate::support::job::PRELUDE;
use crate::support::{entries, mount_tmpfs, sandbox, scratch, sh, shmwarden};
use crate::{BINARY, PYTHON, Run};

/// Runs a shell script that has `$PYTHON`.
fn run(script: &str) -> Run {
    let arguments = ["run", "--place", "docker", "--report", "report.json", "--", "sh", "-c", script];
    Run::of(shmwarden(&arguments).env("PYTHON", PYTHON))
}

fn python(code: &str) -> Run {
    std::fs::write(scratch("job.py"), format!("{PRELUDE}\n{code}")).unwrap();
    run("exec $PYTHON job.py")
}

/// Each finding as `cause certainty`.
fn findings(run: &Run) -> Vec<String> {
    let told = |one: &Value| format!("{} {}", one["cause"].as_str().unwrap(), one["certainty"].as_str().unwrap());
    run.report["findings"].as_array().unwrap().iter().map(told).collect()
}

#[test]
fn a_missing_file_was_removed_only_if_it_is_known_to_have_existed() {
    sandbox::run(|| {
        assert_eq!(findings(&run("rm /dev/shm/torch_*; $PYTHON -c 'raise KeyError(1)'")), [""; 0]);
        for typo in ["open('/dev/shm/typo.npy')", "import multiprocessing.shared_memory as m\nm.SharedMemory('typo')"] {
            let run = python(typo);
            assert_eq!(findings(&run), ["removed_externally possible"]);
            assert_ne!(run.report["findings"][0]["fixes"][0]["id"], "remove_ipc");
        }
        python("open('/dev/shm/torch_7_2736277857_5')").assert_confirms("removed_externally");
        python(
            "import time\ncreate('frames', 512)\ntime.sleep(2)\nos.unlink('/dev/shm/frames')\nopen('/dev/shm/frames')",
        )
        .assert_confirms("removed_externally");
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
fn an_errnos_words_are_weighed_against_the_measurements() {
    sandbox::run(|| {
        assert_eq!(findings(&run("echo 'test_handles[Too many open files] PASSED'; exit 1")), [""; 0]);
        let said = run("echo 'checking for Too many open files'; exit 1");
        assert!(["fd_limit possible", "fd_limit likely"].contains(&&*findings(&said)[0]));
        let leak =
            run("ulimit -n 64; $PYTHON -c 'import time; time.sleep(0.3); [open(\"/dev/null\") for _ in range(99)]'");
        leak.assert_confirms("fd_limit");
        assert!(!leak.said.contains("shmwarden ps"), "nothing is left to look at");
    });
}

#[test]
fn a_refused_allocation_is_put_down_to_a_low_limit_on_address_space() {
    sandbox::run(|| {
        let run = run("ulimit -v 300000; $PYTHON -c 'import time; time.sleep(0.5); bytearray(1 << 30)'");
        assert_eq!(findings(&run)[0], "address_space likely");
    });
}

#[test]
fn the_job_is_not_measured_before_it_has_replaced_the_supervisors_copy() {
    sandbox::run(|| {
        // A long search for the command holds the copy there.
        let path = format!("{}$PATH", "/no:".repeat(20_000));
        let said = sh(&format!("for _ in $(seq 20); do PATH={path} {BINARY} run -- sleep 0.05; done 2>&1"));
        assert!(said.contains("in sleep (pid") && !said.contains("in shmwarden (pid"), "{said}");
    });
}

#[test]
fn the_advised_gc_goes_by_the_configured_age() {
    sandbox::run(|| {
        sh("leave /dev/shm/torch_812_16; sleep 1.1");
        let error =
            "RuntimeError: unable to open shared memory object </torch_812_16> in read-write mode: File exists (17)";
        for (min_age, is_shortened) in [("1h", true), ("1s", false)] {
            std::fs::write(scratch("config.toml"), format!("[gc]\nmin_age = '{min_age}'")).unwrap();
            let flags = ["run", "--config", "config.toml", "--report", "report.json", "--"];
            let run = Run::of(shmwarden(&flags).args(["sh", "-c", "echo \"$0\" >&2; exit 1", error]));
            assert!(run.said.contains("gc --apply"));
            assert_eq!(run.said.contains("--min-age 0s"), is_shortened);
        }
    });
}
