//! The collector removes everything that killed jobs have left.

use std::path::Path;
use std::time::Duration;

use crate::support::job::{container, program_path};
use crate::support::shm::{self, PAGE};
use crate::support::{
    Agent, Job, entries, entry, eventually, json, json_of, mount_tmpfs, sandbox, sh, shmwarden, tools,
};
use crate::{APPLY, ENFORCE, assert_kept, audit_records, collect};

const NONE: [&str; 0] = [];

/// A job with five files, as pid 1 of a container that shares /dev/shm.
fn start_in_container(python: &Path) -> Job {
    Job::start(container("").arg(python).arg(program_path("tensors.py")).arg("hold"))
}

/// Kills the job and its torch_shm_manager, as killing a cgroup does. Returns the files that the job leaves.
fn kill_whole_job(job: Job) -> Vec<String> {
    let (prefix, manager) = (format!("torch_{}_", job.pid()), job.child_pid());
    sh(&format!("kill -KILL {manager}"));
    job.kill();
    eventually("the manager is gone", || (!Path::new(&format!("/proc/{manager}")).exists()).then_some(()));
    shm::names(&prefix)
}

fn kill_container(mut job: Job) {
    sh(&format!("kill -KILL {}", job.child_pid()));
    job.wait();
}

#[test]
fn a_killed_jobs_files_are_removed_while_a_newer_job_of_its_user_runs() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let killed = Job::program(&python, "tensors.py", &["hold"]);
        killed.expect("paused");
        let leaked = kill_whole_job(killed);
        // A process counts as newer than an object only if it started more than two seconds later.
        std::thread::sleep(Duration::from_millis(2100));
        let mut newer = Job::program(&python, "tensors.py", &["hold"]);
        newer.expect("paused");

        let used = shm::used_bytes();
        let pass = collect();
        assert_eq!((leaked.len(), entries(&pass, "segments", "producer", "torch").len()), (5, 5));
        assert_eq!((&pass["applied"], &pass["freed_bytes"]), (&true.into(), &(used - shm::used_bytes()).into()));
        assert_eq!(shm::names("torch_"), shm::names(&format!("torch_{}_", newer.pid())));
        newer.resume();
        newer.expect("done");
    });
}

#[test]
fn with_the_agent_an_older_job_in_another_workload_does_not_prevent_removal() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let agent = Agent::start(&ENFORCE.replace("enforce", "dry-run"));
        let mut older = start_in_container(&python);
        older.expect("paused");
        let killed = Job::program(&python, "tensors.py", &["hold"]);
        killed.expect("paused");
        agent.wait_for("shmwarden_segments", &[("producer", "torch"), ("verdict", "in_use")], 10.0);
        let leaked = kill_whole_job(killed);

        let mut alone = shmwarden(&APPLY);
        assert_kept(&json_of(alone.env("RUNTIME_DIRECTORY", "/nowhere")), &leaked[0], "no agent saw which job made it");
        agent.wait_for("shmwarden_orphans", &[("producer", "torch"), ("user", "root"), ("workload", "root")], 5.0);
        assert_eq!(
            entry(&json(&["status", "--config", "config.toml"]), "orphans", "producer", "torch")["workload"],
            "root"
        );
        collect();
        assert!(!leaked.iter().any(|name| shm::exists(name)));
        let intent = audit_records().into_iter().find(|record| record["producer"] == "torch").unwrap();
        assert_eq!(intent["evidence"]["custodians_of_other_workloads"], 1);
        older.resume();
        older.expect("done");
    });
}

#[test]
fn the_agent_clears_up_after_a_job_that_was_pid_1_of_a_container() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let agent = Agent::start(ENFORCE);
        let job = start_in_container(&python);
        job.expect("paused");
        assert_eq!(shm::names("torch_1_").len(), 5);
        kill_container(job);
        let scrape = agent.wait_for("shmwarden_gc_removed_total", &[("producer", "torch")], 5.0);
        assert_eq!(scrape.sum("shmwarden_gc_freed_bytes_total", &[("producer", "torch")]), (5 * 2 * PAGE) as f64);
        assert_eq!(shm::names("torch_"), NONE);
    });
}

#[test]
fn a_pytorch_1_10_job_that_fails_on_a_stale_name_runs_after_a_pass() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let first = start_in_container(&python);
        first.expect("paused");
        kill_container(first);
        let second = container("").arg(&python).arg(program_path("tensors.py")).arg("hold").output().unwrap();
        assert!(String::from_utf8_lossy(&second.stderr).contains("unable to open shared memory object </torch_1_0>"));
        collect();
        let mut third = start_in_container(&python);
        third.expect("paused");
        third.resume();
        third.expect("done");
    });
}

#[test]
fn files_of_a_containers_pid_1_are_removed_although_the_hosts_pid_1_runs() {
    sandbox::run(|| {
        sh("cd /dev/shm; leave __KMP_REGISTERED_LIB_1_0 sem.loky-1-abcd1234; mkdir joblib_memmapping_folder_1_0f_1");
        collect();
        assert_eq!(shm::names(""), NONE);
    });
}

/// The mount is made as NVIDIA's device plugin makes it, and the files are fixtures.
#[test]
fn in_the_mount_of_mps_pods_only_a_dead_pods_leftovers_are_removed() {
    sandbox::run(|| {
        mount_tmpfs("/run/nvidia/mps/shm", "size=4m");
        let pod = |script| Job::python_under(container("mount --bind /run/nvidia/mps/shm /dev/shm"), script);
        let _live = pod("create_leftover('nccl-Live01'); os.close(create('cuda.shm.0.7777.1')); pause()");
        kill_container(pod("create_leftover('nccl-Dead01'); pause()"));
        // A sandbox has a full view of its own /dev/shm only.
        assert_kept(&collect(), "nccl-Dead01", "processes outside this container may use the mount");
        json(&[&APPLY[..], &["--assume-full-view"]].concat());
        assert_eq!(sh("LC_ALL=C ls /run/nvidia/mps/shm"), "cuda.shm.0.7777.1\nnccl-Live01");
    });
}

#[test]
fn a_folder_is_removed_completely_or_not_at_all() {
    sandbox::run(|| {
        let [idle, empty, used] = ["a", "b", "c"].map(|tail| format!("joblib_memmapping_folder_77777_0f_{tail}"));
        sh(&format!(
            "cd /dev/shm; mkdir {idle} {empty} {used}; for f in {idle} {used}; do echo >$f/1.pkl; echo >$f/2.pkl; done"
        ));
        let _reader = Job::python(&format!("file = open('/dev/shm/{used}/1.pkl'); pause()"));
        let pass = collect();
        assert_eq!(entry(&pass, "segments", "name", empty)["outcome"], "removed");
        assert_kept(&pass, &format!("{used}/2.pkl"), "another file of its group is in use");
        assert_eq!((shm::names(""), shm::used_bytes()), (vec![used], 2 * PAGE));
    });
}

#[test]
fn one_pass_clears_twenty_thousand_orphans() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=128m");
        (0..20_000).for_each(|number| shm::leave(format!("torch_77777_1_{number}")));
        assert_eq!(collect()["freed_bytes"], 20_000 * PAGE);
        assert_eq!(shm::names(""), NONE);
    });
}

#[test]
fn a_full_mount_is_freed_by_the_default_policy_without_waiting_ten_minutes() {
    sandbox::run(|| {
        sh("umask 077; head -c 100M /dev/zero >/dev/shm/torch_77777_1_1 || true");
        let agent = Agent::start("[gc]\nmode = 'enforce'");
        assert_eq!(agent.scrape().sum("shmwarden_limit_usage_ratio", &[("resource", "shm_bytes")]), 1.0);
        agent.wait_for("shmwarden_gc_freed_bytes_total", &[], f64::from(64 << 20));
        let record = &audit_records()[0];
        assert!(
            record["rule"] == "the pressure rule" && record["evidence"]["age_seconds"].as_u64() >= Some(30),
            "{record}"
        );
    });
}

#[test]
fn passes_share_one_thread_while_the_user_lookup_hangs() {
    sandbox::run(|| {
        sh("mkfifo passwd; mount --bind passwd /etc/passwd");
        let agent = Agent::start(ENFORCE);
        for number in 1..=3 {
            shm::leave(format!("torch_77777_1_{number}"));
            agent.wait_for("shmwarden_gc_removed_total", &[], number.into());
        }
        assert_eq!(sh(&format!("cat /proc/{}/task/*/comm | grep -c users", agent.job.pid())), "1");
    });
}
