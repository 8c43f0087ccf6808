//! On a broken or overloaded node, the agent keeps scanning and reports what it missed.

use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::agent::{ADDRESS, FAST_SCAN, request};
use crate::support::job::container;
use crate::support::product::{as_user, shmwarden_as};
use crate::support::shm::{self, PAGE};
use crate::support::{Agent, Job, entry, eventually, json, mount_tmpfs, sandbox, scratch, sh, tools};

/// Checks that the agent still notices a new job.
fn assert_still_scans(agent: &Agent) {
    let job = Job::python("create(f'new-{os.getpid()}', 3); pause()");
    agent.wait_for("shmwarden_process_shm_bytes", &[("pid", &job.pid().to_string())], 3.0 * PAGE as f64);
}

#[test]
fn a_hung_file_system_hides_only_the_processes_that_wait_for_it() {
    if !Path::new("/dev/fuse").exists() {
        return sandbox::cannot_run("there is no /dev/fuse");
    }
    sandbox::run_as_root(|| {
        sh("mkdir /run/hung");
        let mut server = Job::program(tools::PYTHON.as_ref(), "hung_file_system.py", &["/run/hung"]);
        server.expect("paused");
        let mut reader = Job::python(
            "create('of-reader'); file = open('/run/hung/file', 'rb'); page = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
os.chdir('/run/hung'); pause(); print(page[0])",
        );
        let _rooted = Job::python("os.chroot('/run/hung'); pause()");
        server.step();
        reader.resume();

        for probe in ["procfs", "auto"] {
            let listing = json(&["ls", "--probe", probe]);
            assert_eq!(entry(&listing, "segments", "name", "of-reader")["holders"], json!([reader.pid()]));
            assert_eq!(entry(&listing, "blind_spots", "reason", "stuck_processes")["count"], 1);
        }
        // The process that could not be read might be a custodian.
        shm::leave("torch_77777_1_1");
        assert_eq!(json(&["gc", "--apply", "--min-age", "0s"])["segments"][0]["verdict"], "unknown");
        let mut agent = Agent::start(FAST_SCAN);
        agent.wait_for("shmwarden_blind_spots", &[("reason", "stuck_processes")], 1.0);
        assert_still_scans(&agent);
        server.kill();
        agent.wait_for("shmwarden_blind_spots", &[("reason", "stuck_processes")], 0.0);
        agent.job.signal(Signal::SIGTERM);
        assert!(agent.job.wait().success());
    });
}

#[test]
fn a_hung_user_lookup_falls_back_to_the_uid() {
    sandbox::run(|| {
        let _job = Job::python("create('file'); pause()");
        sh("mkfifo passwd; mount --bind passwd /etc/passwd");
        assert_eq!(entry(&json(&["ls"]), "segments", "name", "file")["user"], "0");
        Agent::start(FAST_SCAN).wait_for("shmwarden_workload_shm_bytes", &[("user", "0")], PAGE as f64);
    });
}

#[test]
fn under_hidepid_a_users_agent_sees_their_jobs_and_says_what_it_misses() {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        shm::leave_as(1001, "nccl-unheld");
        shm::leave_as(1001, "held");
        let _job = Job::start(as_user(1001).args(["sh", "-c", "exec sleep 1000 </dev/shm/held"]));
        std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
        let agent = Agent::start_with(&mut shmwarden_as(1001, &["serve", "--config", "config.toml"]));
        let scrape = agent.wait_for("shmwarden_workload_shm_bytes", &[], PAGE as f64);
        assert_eq!(scrape.sum("shmwarden_blind_spots", &[("reason", "hidden_processes")]), 1.0);
        agent.wait_for("shmwarden_unheld_segments", &[("verdict", "unknown"), ("reason", "partial_view")], 1.0);
    });
}

#[test]
fn a_stopped_process_is_read_and_a_stopped_agent_blocks_no_command() {
    sandbox::run(|| {
        let (agent, job) = (Agent::start(""), Job::python("create('file'); pause()"));
        job.signal(Signal::SIGSTOP);
        agent.job.signal(Signal::SIGSTOP);
        assert_eq!(json(&["status"])["workloads"][0]["shm_bytes"], PAGE);
    });
}

#[test]
fn the_agent_recovers_after_running_out_of_descriptors() {
    sandbox::run(|| {
        let _job = Job::python("create('steady'); pause()");
        let agent = Agent::start(FAST_SCAN);
        sh(&format!("prlimit --pid {} --nofile=4:", agent.job.pid()));
        agent.wait_for_log("Too many open files");
        sh(&format!("prlimit --pid {} --nofile=1000:", agent.job.pid()));
        eventually("the agent answers again", || {
            request(ADDRESS, "GET /-/healthy", "").filter(|response| response.status == 200)
        });
        assert_still_scans(&agent);
        agent.wait_for("shmwarden_segments", &[("verdict", "in_use")], 1.0);
    });
}

#[test]
fn the_agent_runs_with_dev_shm_full_and_nowhere_to_write() {
    sandbox::run(|| {
        sh("head -c 100M /dev/zero >/dev/shm/filler || true");
        ["state", "run"].into_iter().for_each(|folder| mount_tmpfs(scratch(folder), "ro"));
        let agent = Agent::start(FAST_SCAN);
        agent.wait_for("shmwarden_incidents_total", &[("cause", "shm_full")], 1.0);
        agent.wait_for_log("cannot make a socket");
        assert_eq!(entry(&json(&["status"]), "mounts", "id", "/dev/shm")["named_bytes"], 64 << 20);
        sh("rm /dev/shm/filler");
        assert_still_scans(&agent);
    });
}

#[test]
fn one_users_million_files_do_not_hide_other_users_files() {
    sandbox::run_as_root(|| {
        mount_tmpfs("/dev/shm", "size=64m,nr_inodes=2m");
        shm::leave_as(1001, "nccl-before");
        let flood = std::fs::File::open("/dev/shm").unwrap();
        for number in 0..1_000_000 {
            let (file, mode) = (rustix::fs::FileType::RegularFile, rustix::fs::Mode::RUSR);
            rustix::fs::mknodat(&flood, format!("torch_77777_1_{number}"), file, mode, 0).unwrap();
        }
        shm::leave_as(1002, "nccl-behind");
        let agent = Agent::start("");
        let scrape = agent.scrape();
        assert_eq!(scrape.sum("shmwarden_segments", &[("producer", "nccl")]), 2.0);
        assert_eq!(scrape.sum("shmwarden_segments", &[("producer", "torch")]), 130_000.0);
        assert_eq!(scrape.sum("shmwarden_blind_spots", &[("reason", "unlisted_files")]), 870_000.0);
        let peak: u64 = sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", agent.job.pid())).parse().unwrap();
        assert!(peak < 256 << 10, "{peak} KiB is more than half of the unit's MemoryMax");
    });
}

#[test]
fn many_containers_are_folded_and_still_add_up() {
    sandbox::run(|| {
        let hold = |pages| {
            format!("mount -t tmpfs shm /dev/shm; head -c {}k /dev/zero >/dev/shm/f; exec 3</dev/shm/f", pages * 4)
        };
        let _containers: Vec<_> =
            (1..=100).map(|pages| Job::start(container(&hold(pages)).args(["sleep", "1000"]))).collect();
        let agent = Agent::start(FAST_SCAN);
        let total = (5050 * PAGE) as f64;
        let scrape = agent.wait_for("shmwarden_workload_shm_bytes", &[], total);
        for name in ["shmwarden_mount_used_bytes", "shmwarden_mount_named_bytes", "shmwarden_segment_bytes"] {
            assert_eq!(scrape.sum(name, &[]), total, "{name}");
        }
        assert_eq!(scrape.sum("shmwarden_folded", &[("what", "mounts")]), 101.0 - 24.0);
        assert!(scrape.sum("shmwarden_mount_used_bytes", &[("mount", "(other)")]) > 0.0);
        assert!(scrape.series.len() <= 2000, "{}", scrape.series.len());
    });
}
