//! Real PyTorch jobs fail under `run`, are diagnosed, and then pass with a fix that `run` printed.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal::SIGTERM;
use serde_json::Value;

use crate::support::job::{container, program_path};
use crate::support::{Job, entries, entry, eventually, mount_tmpfs, sandbox, scratch, sh, tools};
use crate::{BINARY, Run, read_report, said};

/// `SETUP; shmwarden run -- python failing_jobs.py JOB`, as the arguments of `wrapper`.
fn command(mut wrapper: Command, python: &Path, setup: &str, job: &str) -> Command {
    let (python, program) = (python.display(), program_path("failing_jobs.py"));
    let run = format!("{BINARY} run --all --place shell --report report.json -- {python} {program} {job}");
    wrapper.args(["bash", "-ec", &format!("{setup}\nexec {run}")]).env("OMP_NUM_THREADS", "1");
    wrapper
}

fn run(python: &Path, setup: &str, job: &str) -> Run {
    Run::of(&mut command(Command::new("env"), python, setup, job))
}

/// The snippet of the first finding's fix `id`, which must also have been printed.
#[track_caller]
fn printed_fix(report: &Value, said: &str, id: &str) -> String {
    let snippet = entry(&report["findings"][0], "fixes", "id", id)["snippet"].as_str().unwrap().to_owned();
    assert!(snippet.lines().all(|line| said.contains(line)), "{id} was not printed");
    snippet
}

fn apply_python_fix(failed: &Run, id: &str) {
    std::fs::write(scratch("fix.py"), printed_fix(&failed.report, &failed.said, id)).unwrap();
}

#[track_caller]
fn assert_passes(run: &Run) {
    assert_eq!((run.status.code(), run.printed.lines().last()), (Some(0), Some("finished")));
    assert_eq!(run.report["findings"], Value::Array(vec![]));
}

#[test]
fn sharing_a_few_models_runs_out_of_descriptors() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let failed = run(&python, "ulimit -Sn 1024", "share_models");
        failed.assert_confirms("fd_limit");
        assert!(failed.report["peaks"]["open_fds"]["used"].as_u64() > Some(1000));
        assert!(failed.said.contains("PyTorch tensors that the process moved to shared memory itself"));

        let raise = printed_fix(&failed.report, &failed.said, "ulimit");
        assert_passes(&run(&python, &format!("ulimit -Sn 1024\n{raise}"), "share_models"));
        apply_python_fix(&failed, "share_one_buffer");
        assert_passes(&run(&python, "ulimit -Sn 1024", "share_models"));
    });
}

#[test]
fn keeping_a_pools_results_runs_out_of_mappings_and_hangs() {
    let Some(python) = tools::torch() else { return };
    let limit: u64 = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    if !(65_530..=2 << 20).contains(&limit) {
        return sandbox::cannot_run("vm.max_map_count is below the kernel's default, or too high to reach");
    }
    // The job runs fix.py first, which uses up every mapping above the kernel's default limit of 65,530.
    let fill = format!("import mmap\nspare = [mmap.mmap(-1, 4096) for _ in range({})]\n", limit - 65_530);
    sandbox::run(|| {
        std::fs::write(scratch("fix.py"), &fill).unwrap();
        mount_tmpfs("/dev/shm", "size=1g");
        let mut job = Job::start(&mut command(Command::new("env"), &python, "exec 2>said", "keep_pool_results"));
        // The job pauses near the limit, because a job that has already failed gets no warning.
        job.expect("paused");
        eventually("the warning comes", || said().contains("map_count (warning)").then_some(()));
        job.resume();
        // The pool's thread dies of the error, and the main thread waits for it forever.
        let said =
            eventually("the diagnosis comes", || Some(said()).filter(|said| said.contains("What will not help")));
        let report = read_report();
        assert!(!job.has_ended() && report["state"] == "running", "{said}");
        assert_eq!([&report["findings"][0]["cause"], &report["findings"][0]["certainty"]], ["map_count", "confirmed"]);
        assert!(said.contains("PyTorch tensors received from other processes"), "{said}");
        job.signal(SIGTERM);
        job.wait();
        assert_eq!(read_report()["findings"][0]["cause"], "map_count");

        std::fs::write(scratch("fix.py"), fill.clone() + &printed_fix(&report, &said, "copy_tensors")).unwrap();
        mount_tmpfs("/dev/shm", "size=1g");
        assert_passes(&run(&python, "", "keep_pool_results"));
    });
}

#[test]
fn a_data_loader_fills_a_containers_shm() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let failed = run(&python, "", "load_images");
        failed.assert_confirms("shm_full");

        apply_python_fix(&failed, "fewer_workers");
        mount_tmpfs("/dev/shm", "size=64m");
        assert_passes(&run(&python, "", "load_images"));

        sh("rm fix.py");
        let passed = run(&python, &printed_fix(&failed.report, &failed.said, "remount"), "load_images");
        assert_passes(&passed);
        // Four workers hold eight to ten batches of 9.2 MiB.
        let peak = passed.report["peaks"]["job_shm_bytes"].as_u64().unwrap();
        assert!((64 << 20..=102 << 20).contains(&peak), "{peak}");
        assert!(passed.report["shm_size_needed_bytes"].as_u64() > Some(peak));
    });
}

/// PyTorch 1.10 prints this message whenever it cannot create a segment, whatever the cause.
const GENERIC_ERROR: &str = "please report a bug to PyTorch. unable to open shared memory object";

#[test]
fn pytorch_1_10_fails_on_the_names_that_a_killed_job_left() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        // A restarted container gives out the same pids again.
        let in_container = |job| Run::of(&mut command(container(""), &python, "", job));
        let killed = in_container("leak_names 3");
        assert_eq!(entries(&killed.report["left_behind"], "files", "producer", "torch").len(), 3);
        let failed = in_container("share_tensors 5");
        assert!(failed.said.contains(GENERIC_ERROR));
        failed.assert_confirms("stale_name");

        apply_python_fix(&failed, "skip_stale_names");
        assert_passes(&in_container("share_tensors 5"));
    });
}

#[test]
fn pytorch_1_10_prints_one_message_for_descriptors_and_for_inodes() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        for (setup, cause) in
            [("ulimit -Sn 256", "fd_limit"), ("mount -t tmpfs -o nr_inodes=200 shm /dev/shm", "shm_inodes")]
        {
            let failed = run(&python, setup, "share_tensors 300");
            assert!(failed.said.contains(GENERIC_ERROR));
            failed.assert_confirms(cause);
            assert_eq!(failed.report["findings"].as_array().unwrap().len(), 1);
        }
    });
}
