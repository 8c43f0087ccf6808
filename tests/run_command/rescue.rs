//! `--rescue` gets a job through a small /dev/shm, leaves nothing behind, and does not hide a leak.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::agent::FAST_SCAN;
use crate::support::job::{PRELUDE, container, program_path};
use crate::support::product::{as_user, shmwarden_as};
use crate::support::{
    Agent, Job, entries, eventually, json, mount_tmpfs, sandbox, scratch, sh, shmwarden, stdout_of, tools,
};
use crate::{BINARY, PYTHON, Run, read_report, said, send};

/// The calls that PyTorch makes under `file_system`, without the cost of importing it.
const CALLS: &str = "
from _posixshmem import shm_open, shm_unlink
def put(name, data):
    fd = shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.write(fd, data)
    os.close(fd)
def get(name):
    try: fd = shm_open(name, os.O_RDWR, 0o600)
    except FileNotFoundError: return None
    with open(fd) as file: return os.pread(file.fileno(), 99, 0)
";

fn script(code: &str) -> String {
    format!("{PRELUDE}{CALLS}{code}")
}

/// `run --rescue` after the shell commands `setup`.
fn rescue(setup: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-ec", &format!("{setup}\nexec {BINARY} run --rescue --report report.json -- \"$@\""), "bash"]);
    bash.env("OMP_NUM_THREADS", "1");
    bash
}

#[track_caller]
fn passes(command: &mut Command) -> Run {
    let run = Run::of(command);
    assert!(run.status.success() && run.report["findings"][0].is_null() && !run.said.contains("ld.so"));
    run
}

fn servers() -> String {
    sh("pgrep -r R,S,D,T -x rescue-server || true")
}

#[track_caller]
fn assert_nothing_remains() {
    eventually("the server exits", || servers().is_empty().then_some(()));
    assert_eq!(sh("find /dev/shm -name 'torch_*' -o -name '*shmwarden*'"), "");
}

fn check_loaders(python: &Path, jobs: &[(&str, &str)]) {
    mount_tmpfs("/dev/shm", "size=2m");
    for (strategy, method) in jobs {
        passes(rescue("").arg(python).args([&program_path("rescued.py"), *strategy, method]));
    }
    assert_nothing_remains();
}

#[test]
fn a_job_that_fails_is_offered_rescue_and_passes_with_it_under_torchrun() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        check_loaders(&python, &[("file_system", "spawn")]);
        let torchrun = "-m torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1".split(' ');
        passes(rescue("").arg(&python).args(torchrun).args([&program_path("rescued.py"), "file_descriptor", "fork"]));

        let mut plain = shmwarden(&["run", "--report", "report.json", "--"]);
        let failed = Run::of(plain.arg(&python).args(["-c", "import torch; torch.ones(1 << 20).share_memory_()"]));
        assert!(!failed.status.success() && failed.said.contains("shmwarden run --rescue -- "));
    });
}

#[test]
fn each_strategy_and_start_method_passes_in_old_pytorch() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        for strategy in ["file_descriptor", "file_system"] {
            check_loaders(&python, &["fork", "spawn", "forkserver"].map(|method| (strategy, method)));
        }
    });
}

#[test]
fn a_leak_shows_in_the_report_and_in_the_agent() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        const BYTES: u64 = 40 << 22;
        let agent = Agent::start(FAST_SCAN);
        for strategy in ["file_descriptor", "file_system"] {
            // Under `file_descriptor` the job also needs more than this soft limit.
            let mut command = rescue("ulimit -Sn 48");
            command.arg(&python).args([&program_path("rescued.py"), strategy, "fork", "40"]);
            let mut job = Job::start(command.stderr(File::create(scratch("said")).unwrap()));
            job.expect("paused");
            agent.wait_for("shmwarden_segments", &[("kind", "memfd"), ("producer", "torch")], 40.0);
            let tensors = entries(&json(&["ls"]), "segments", "producer", "torch");
            assert!(tensors.iter().map(|tensor| tensor["allocated_bytes"].as_u64().unwrap()).sum::<u64>() >= BYTES);
            job.resume();
            assert!(job.wait().success(), "{}", said());

            let report = read_report();
            let rescued = report["peaks"]["rescued_bytes"].as_u64().unwrap();
            assert!((BYTES * 9 / 10..BYTES * 11 / 10).contains(&rescued), "{rescued}");
            // Which limit comes first depends on the machine, but /dev/shm is not one of them.
            let warning = &report["warnings"][0];
            assert!(warning["cause"] != "shm_full" && warning["fixes"][0]["id"] == "copy_tensors", "{}", said());
            assert!(report["shm_size_needed_bytes"].is_null());
        }
    });
}

#[test]
fn the_needed_size_includes_more_named_tensors_than_a_process_has_descriptors() {
    const JOB: &str = "
names = [f'/torch_{os.getpid()}_{index}' for index in range(300)]
for name in names: put(name, name.encode().ljust(1 << 19))
if os.fork() == 0: os._exit(any(get(name).strip() != name.encode() for name in names))
assert os.wait()[1] == 0 and not os.listdir('/dev/shm')
# The warning for these shows that the watcher has taken a sample.
files = [open('/dev/null') for _ in range(110)]
pause()
for name in names: shm_unlink(name)
assert not any(map(get, names))
";
    sandbox::run(|| {
        let said_file = File::create(scratch("said")).unwrap();
        let mut job = Job::start(rescue("ulimit -n 128").args([PYTHON, "-c", &script(JOB)]).stderr(said_file));
        job.expect("paused");
        eventually("run warns", || said().contains("fd_limit (warning)").then_some(()));
        job.resume();
        assert!(job.wait().success(), "{}", said());
        let report = read_report();
        assert_eq!(report["peaks"]["rescued_bytes"], 150 << 20);
        assert!(report["shm_size_needed_bytes"].as_u64() > Some(150 << 20));
        assert_nothing_remains();
    });
}

#[test]
fn other_names_and_other_jobs_files_stay_in_dev_shm() {
    const JOB: &str = "
put('/torch_model', b'own')
assert get('/torch_7_1') == b'first'
shm_unlink('/torch_7_1')
put('/torch_7_2', b'own')
assert get('/torch_7_2') == b'own'
shm_unlink('/torch_7_2')
";
    sandbox::run(|| {
        sh("printf first >/dev/shm/torch_7_1; printf second >/dev/shm/torch_7_2");
        passes(rescue("").args([PYTHON, "-c", &script(JOB)]));
        assert_eq!(sh("cd /dev/shm; grep -r . | sort"), "torch_7_2:second\ntorch_model:own");
    });
}

#[test]
fn a_process_that_outlives_run_keeps_its_tensors_and_the_library() {
    const JOB: &str = "
import subprocess, time
put('/torch_1_1', b'kept')
if os.fork() == 0:
    os.setsid()
    pause()
    # The server would have exited by now if it had missed this process.
    time.sleep(3)
    print(get('/torch_1_1'), subprocess.run('true', stderr=subprocess.PIPE).stderr, flush=True)
    os._exit(0)
os.wait()
";
    sandbox::run(|| {
        let mut job = Job::start(rescue("").args([PYTHON, "-c", &script(JOB)]).process_group(0));
        job.expect("paused");
        send(-(job.pid() as i32), Signal::SIGKILL);
        job.wait();
        job.resume();
        job.expect("b'kept' b''");
        assert_nothing_remains();
    });
}

#[test]
fn a_job_whose_server_was_killed_goes_on_in_dev_shm() {
    sandbox::run(|| {
        let code =
            script("pause(); put('/torch_1_1', b'late'); assert os.listdir('/dev/shm'); shm_unlink('/torch_1_1')");
        let mut job = Job::start(rescue("").args([PYTHON, "-c", &code]));
        job.expect("paused");
        send(servers().parse().unwrap(), Signal::SIGKILL);
        assert_nothing_remains();
        job.resume();
        assert!(job.wait().success());
        assert_nothing_remains();
    });
}

#[test]
fn an_ordinary_user_needs_no_folder_and_shares_nothing_with_other_users() {
    sandbox::run_as_root(|| {
        mount_tmpfs("/dev/shm", "size=64m,noexec");
        let code = script("put('/torch_1_1', b'x'); assert not os.listdir('/dev/shm'); pause()");
        let mut command = shmwarden_as(1234, &["run", "--rescue", "--", PYTHON, "-c", &code]);
        let job = Job::start(command.env("TMPDIR", "/missing").env_remove("HOME"));
        job.expect("paused");
        let list = format!("ls -L /proc/{}/fd/*", servers());
        let can_reach = |uid| as_user(uid).args(["sh", "-c", &list]).output().unwrap().status.success();
        assert_eq!([can_reach(1234), can_reach(1235)], [true, false]);
        job.kill();
        assert_nothing_remains();
    });
}

#[test]
fn the_users_preload_comes_first_and_a_nested_run_adds_nothing() {
    sandbox::run(|| {
        let nested = [BINARY, "run", "--rescue", "--", "printenv", "LD_PRELOAD"];
        let run = passes(rescue("export LD_PRELOAD=libm.so.6").args(nested));
        assert!(
            run.printed.starts_with("libm.so.6:/proc/") && run.printed.matches(':').count() == 1,
            "{}",
            run.printed
        );
        assert!(run.said.contains("--rescue is already in effect"));
        assert_nothing_remains();
    });
}

#[test]
fn a_large_dev_shm_stays_in_use_and_only_the_limit_rises() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=50%");
        let run = passes(rescue("ulimit -Sn 100; ulimit -Hn 900").args(["sh", "-c", "echo $(ulimit -n) $LD_PRELOAD"]));
        assert_eq!(run.printed, "900\n");
        assert!(run.report["rescue"]["moves_tensors"] == false && run.report["rescue"]["open_fds_limit"] == 900);
    });
}

#[test]
fn it_also_works_as_a_containers_first_process_and_for_an_unwatched_job() {
    sandbox::run(|| {
        let code = script("put('/torch_1_1', b'x'); print(get('/torch_1_1'), os.listdir('/dev/shm'))");
        let arguments = ["run", "--rescue", "--report", "report.json", "--", PYTHON, "-c", &code];
        assert_eq!(stdout_of(container("").arg(BINARY).args(arguments).current_dir(scratch(""))), "b'x' []\n");
        assert_eq!(read_report()["watched_throughout"], true);
        let unwatched = passes(rescue("sleep 600 >/dev/null 2>&1 &").args([PYTHON, "-c", &code]));
        assert!(unwatched.printed == "b'x' []\n" && unwatched.report["watched_throughout"] == false);
        assert_nothing_remains();
    });
}

#[test]
fn a_static_command_is_named() {
    let Some(ldconfig) = tools::program("/sbin/ldconfig") else { return };
    sandbox::run(|| {
        let run = passes(rescue("").arg(ldconfig).arg("--version"));
        assert!(run.said.contains("cannot help ldconfig, which is statically linked"));
    });
}

#[test]
fn a_low_limit_on_file_size_is_named_and_the_job_runs() {
    sandbox::run(|| {
        let said = sh(&format!("ulimit -f 4; {BINARY} run --rescue -- echo ran 2>&1"));
        assert!(said.contains("(ulimit -f) is too low") && said.contains("ran\n"), "{said}");
    });
}
