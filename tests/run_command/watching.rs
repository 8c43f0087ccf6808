//! What `run` measures and reports, for jobs that need no PyTorch.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::job::{PRELUDE, container};
use crate::support::product::shmwarden_as;
use crate::support::{Job, eventually, mount_tmpfs, sandbox, scratch, sh, shmwarden};
use crate::{BINARY, PYTHON, Run, read_report, said};

fn reporting(flags: &[&str], script: &str) -> Command {
    let mut command = shmwarden(&["run", "--report", "report.json"]);
    command.args(flags).args(["--", PYTHON, "-c", &format!("{PRELUDE}\n{script}")]);
    command
}

/// Starts the job with its standard error in the file `said`.
fn start(script: &str) -> Job {
    Job::start(reporting(&[], script).stderr(std::fs::File::create(scratch("said")).unwrap()))
}

const LEAK_SEGMENTS: &str = "
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))
def leak(count):
    for i in range(count):
        create(f'segment{i}')
        os.unlink(f'/dev/shm/segment{i}')
";

#[test]
fn a_descriptor_limit_reached_in_milliseconds_is_confirmed_without_root() {
    sandbox::run_as_root(|| {
        sh("touch report.json; chmod 666 report.json");
        // The handler simulates a framework's slow exit.
        let script =
            format!("{PRELUDE}{LEAK_SEGMENTS}import atexit, time\natexit.register(time.sleep, 0.5)\nleak(600)");
        let run = Run::of(&mut shmwarden_as(1000, &["run", "--report", "report.json", "--", PYTHON, "-c", &script]));
        run.assert_confirms("fd_limit");
        assert_eq!(run.report["peaks"]["open_fds"]["used"], 500);
    });
}

#[test]
fn a_limit_gets_one_warning_even_in_an_orphaned_grandchild() {
    sandbox::run(|| {
        let mut job = start(&format!(
            "{LEAK_SEGMENTS}
done, doing = os.pipe()
if os.fork():
    os.close(doing)
    os.read(done, 1)
    sys.exit()
if os.fork():
    os._exit(0)
rename_self('orphan\\x1b[2J')
for _ in range(2):
    leak(420)
    pause()
    os.closerange(doing + 1, 500)"
        ));
        job.expect("paused");
        eventually("the warning is printed", || said().contains("fd_limit (warning)").then_some(()));
        job.step();
        job.resume();
        assert!(job.wait().success());
        assert_eq!(said().matches("near a limit").count(), 1);
        assert!(said().contains("orphan\\u{1b}[2J (pid") && !said().contains('\u{1b}'), "{}", said());
        assert_eq!(read_report()["warnings"][0]["cause"], "fd_limit");
    });
}

#[test]
fn a_descriptor_limit_that_a_process_lowers_to_forbid_new_ones_is_no_risk() {
    sandbox::run(|| {
        let script = "
import resource, time
for limit in [0, 1, 3]:
    if os.fork() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        time.sleep(600)
time.sleep(1)
sys.exit(1)";
        let mut job = start(script);
        assert_eq!(job.wait().code(), Some(1));
        let report = read_report();
        assert_eq!([&report["warnings"], &report["findings"]], [&json!([]); 2]);
        assert_eq!(report["left_behind"]["processes"].as_array().unwrap().len(), 3);
        assert!(report["peaks"]["open_fds"]["limit"].as_u64() > Some(3));
    });
}

#[test]
fn an_error_in_a_thread_is_explained_while_the_job_hangs() {
    sandbox::run(|| {
        let mut job = start(&format!(
            "{LEAK_SEGMENTS}import threading\nthreading.Thread(target=leak, args=[600]).start()\npause()"
        ));
        job.expect("paused");
        eventually("the diagnosis is printed", || said().contains("fd_limit (confirmed)").then_some(()));
        assert!(!job.has_ended() && read_report()["state"] == "running");
        job.resume();
        assert!(job.wait().success());
        // The diagnosis is still on the screen, and its quote of the error does not count as a new error.
        assert_eq!(said().matches("(confirmed)").count(), 1, "{}", said());
        assert!(said().contains("See fd_limit above"));
        assert_eq!(read_report()["shm_size_needed_bytes"], Value::Null);
    });
}

#[test]
fn a_silent_bus_error_is_confirmed_from_the_mount() {
    sandbox::run(|| {
        let script = "fd = create('big'); os.ftruncate(fd, 80 << 20); ctypes.memset(map_fd(fd, 20480), 1, 80 << 20)";
        for flags in [&[][..], &["--direct-output"]] {
            let run = Run::of(&mut reporting(flags, script));
            run.assert_confirms("shm_full");
            assert_eq!([&run.report["signal"], &run.report["exit_code"]], [7, 135]);
            sh("rm /dev/shm/big");
        }
    });
}

#[test]
fn a_container_that_the_job_starts_is_judged_by_its_own_shm() {
    sandbox::run(|| {
        let inner = container("mount -t tmpfs -o size=8m shm /dev/shm");
        let mut command = shmwarden(&["run", "--report", "report.json", "--"]);
        command.arg(inner.get_program()).args(inner.get_args());
        command.args(["sh", "-c", "head -c 7m /dev/zero >/dev/shm/a; until grep -q warning said; do sleep 0.05; done"]);
        command.stderr(std::fs::File::create(scratch("said")).unwrap());
        assert!(Job::start(&mut command).wait().success());
        assert_eq!(read_report()["peaks"]["shm_bytes"], json!({"used": 7 << 20, "limit": 8 << 20}));
    });
}

#[test]
fn the_summary_has_the_jobs_own_peak_and_what_it_left() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=1g");
        sh("head -c 100m /dev/zero >/dev/shm/earlier");
        let mut job = start(
            "import subprocess, time
create('kept\\n', 256)
create('held', 2560); os.unlink('/dev/shm/held')
subprocess.Popen(['sleep', '600'])
pause()
time.sleep(1)",
        );
        job.expect("paused");
        let _neighbour =
            Job::python("os.write(os.open('/dev/shm', os.O_TMPFILE | os.O_RDWR), bytes(200 << 20)); pause()");
        job.resume();
        assert!(job.wait().success());
        let report = read_report();
        assert_eq!(report["peaks"]["job_shm_bytes"], 11 << 20, "{report:#}");
        assert_eq!(report["peaks"]["shm_bytes"]["used"], 311 << 20);
        let file = json!({"name": "kept\n", "producer": "other", "size_bytes": 1 << 20, "allocated_bytes": 1 << 20});
        assert_eq!(report["left_behind"]["files"], json!([file]));
        assert_eq!(report["left_behind"]["processes"][0]["command"], "sleep");
        for words in
            ["succeeded", "311 MiB of 1.0 GiB (30%), 11 MiB of it this job's", "--shm-size=", "kept\\n", "sleep (pid"]
        {
            assert!(said().contains(words), "{words}: {}", said());
        }
    });
}

#[test]
fn an_unrelated_failure_is_not_blamed_on_shared_memory() {
    sandbox::run(|| {
        let run = Run::of(&mut reporting(&[], "sys.stderr.write('no newline'); sys.exit(3)"));
        assert_eq!((run.status.code(), &run.report["findings"]), (Some(3), &json!([])));
        assert!(run.said.starts_with("no newline\nshmwarden: the job failed with status 3"));
        assert!(run.said.contains("Nothing points to shared memory"));
        assert_eq!(Run::of(&mut reporting(&["--quiet"], "sys.exit(3)")).said, "");
    });
}

#[test]
fn an_error_is_found_after_a_flood_of_output_in_a_pipe_or_a_file() {
    sandbox::run(|| {
        let job = "yes step 1 loss 0.5 | head -c 50000000; echo RuntimeError: received 0 items of ancdata; exit 1";
        for redirection in ["| tail -1 >log", ">log", ">>log"] {
            sh(&format!("{BINARY} run --report report.json -- sh -c '{job}' 2>said {redirection} || true"));
            assert_eq!(read_report()["findings"][0]["cause"], "fd_limit", "{redirection}");
        }
        // An earlier job's lines in the same file are ignored.
        sh(&format!("{BINARY} run --report report.json -- false >>log 2>&1 || true"));
        assert_eq!(read_report()["findings"], json!([]));
    });
}

#[test]
fn an_error_before_a_flood_in_a_file_is_found_and_skipped_output_is_reported() {
    sandbox::run(|| {
        let flood = "yes step 1 loss 0.5 | head -c 6000000";
        // Stopping the watcher makes sure that it falls behind.
        let job = format!(
            "pkill -STOP -x shmwarden-watch; seq 30000; echo RuntimeError: received 0 items of ancdata; {flood}; \
             pkill -CONT -x shmwarden-watch; exit 1"
        );
        sh(&format!("{BINARY} run --report report.json -- sh -c '{job}' >log 2>said || true"));
        assert_eq!(read_report()["findings"][0]["cause"], "fd_limit");
        sh(&format!("{BINARY} run --report report.json -- sh -c '{job}' 2>said | tail -1"));
        assert!(read_report()["output_skipped"] == true && said().contains("too fast to be searched"));
    });
}

#[test]
fn a_bad_report_path_or_config_is_refused_before_the_job_starts() {
    sandbox::run(|| {
        for flag in ["--report", "--config"] {
            let output = shmwarden(&["run", flag, "no/such/file", "--", "touch", "ran"]).output().unwrap();
            assert_eq!(output.status.code(), Some(2));
            assert!(String::from_utf8_lossy(&output.stderr).contains("no/such/file") && !scratch("ran").exists());
        }
    });
}

#[test]
fn a_broken_config_of_the_node_does_not_keep_a_job_from_starting() {
    sandbox::run(|| {
        let broken = "mount -t tmpfs none /etc; mkdir /etc/shmwarden; echo '[gc' >/etc/shmwarden/config.toml";
        assert_eq!(sh(&format!("{broken}; {BINARY} run -- echo ran 2>said")), "ran");
        assert!(said().contains("the job succeeded"), "{}", said());
    });
}

#[test]
fn a_report_on_standard_output_follows_the_jobs_output() {
    sandbox::run(|| {
        for flag in ["--json", "--report /dev/stdout"] {
            let printed = sh(&format!("echo before >out; {BINARY} run {flag} -- echo job >>out; cat out"));
            let report: Value = serde_json::from_str(printed.strip_prefix("before\njob\n").unwrap()).unwrap();
            assert_eq!((&report["state"], &report["version"]), (&json!("succeeded"), &json!(1)));
        }
    });
}

#[test]
fn a_report_on_a_shared_stream_has_a_line_of_its_own() {
    sandbox::run(|| {
        for rest in [
            "--json -- printf abc | cat",
            "--json -- printf abc >out; cat out",
            "--json -- printf abc 2>&1",
            "--json --direct-output -- printf abc",
            "--report /dev/stderr -- sh -c 'printf abc >&2' 2>&1 >/dev/null",
        ] {
            let printed = sh(&format!("{BINARY} run --quiet {rest}"));
            assert!(printed.starts_with("abc\n{\"version\""), "{rest}: {printed}");
        }
    });
}
