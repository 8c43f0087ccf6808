//! A job that fits its resource limits without `run` also fits them under `run`.

use crate::guest::Guest;
use crate::support::product::shmwarden_as;
use crate::support::{sandbox, scratch, sh, stdout_of};
use crate::{BINARY, compare_bash, read_report, said};

#[test]
fn a_job_that_uses_its_whole_process_limit_passes() {
    sandbox::run_as_root(|| {
        // Copies the binary to where another user can run it.
        stdout_of(&mut shmwarden_as(1000, &["--version"]));
        // The kernel counts a user's processes on the whole machine, so use a uid that no other process has.
        let uid = fastrand::u32(1 << 20..1 << 30);
        // Each entry is PROCESSES:SOFT_LIMIT[:HARD_LIMIT], where PROCESSES is how many the job needs.
        let printed = compare_bash(&format!(
            r#"for pair in 4:4 4:5 4:6 4:7 4:8 60:60 252:256 4:1024 4:2048 4:4:12 60:60:100; do
                prlimit --nproc=${{pair#*:}} setpriv --reuid={uid} --regid={uid} --clear-groups \
                    ${{RUN:+./shmwarden run --}} $PYTHON -c "
import os, sys
reader, writer = os.pipe()
for _ in range(${{pair%%:*}} - 1):
    if os.fork() == 0:
        os.close(writer)
        os._exit(len(os.read(reader, 1)))
os.close(writer)
print(sum(os.wait()[1] for _ in range(${{pair%%:*}} - 1)), end=' ')"
            done 2>said"#
        ));
        assert_eq!(printed, "0 ".repeat(11));
        let said = said();
        assert_eq!(said.matches("shmwarden: the job runs unwatched: its process limit (ulimit -u)").count(), 8);
        assert_eq!(said.matches("shmwarden: the job succeeded").count(), 3, "{said}");
    });
}

#[test]
fn a_job_runs_unwatched_in_a_cgroup_with_room_for_few_processes() {
    sandbox::run(|| {
        let run = format!("exec {BINARY} run --report report.json -- sh -c 'echo $$' 2>said");
        for (max, current, is_watched) in [("max", 2, true), ("4096", 2, true), ("8", 2, false), ("4096", 4090, false)]
        {
            // In the sandbox, /sys/fs/cgroup is a tmpfs. The link `pids` gives the path that cgroup v1 uses.
            sh(&format!("cd /sys/fs/cgroup; ln -sfn . pids; echo {max} >pids.max; echo {current} >pids.current"));
            let pids = sh(&format!("echo $$; {run}"));
            let (launched, job) = pids.split_once('\n').unwrap();
            assert_eq!(launched != job, is_watched, "{max}, {current}");
            assert_eq!(said().contains("runs unwatched: its cgroup's process limit (pids.max)"), !is_watched);
            assert_eq!(read_report()["watched_throughout"], is_watched);
        }
    });
}

#[test]
fn json_gives_a_report_before_the_output_of_an_unwatched_job() {
    sandbox::run(|| {
        sh("cd /sys/fs/cgroup; ln -sfn . pids; echo 8 >pids.max; echo 2 >pids.current");
        let printed = sh(&format!("{BINARY} run --json -- echo output"));
        let (report, output) = printed.split_once('\n').unwrap();
        let report: serde_json::Value = serde_json::from_str(report).unwrap();
        assert!(
            report["watched_throughout"] == false && report["state"] == "running" && output == "output",
            "{printed}"
        );
    });
}

#[test]
#[ignore = "boots a guest"]
fn in_a_guest_a_job_that_uses_its_whole_pids_max_passes() {
    let printed = Guest::with_shmwarden().run("tests/run_command/resource_limits_guest.sh");
    assert_eq!(printed.matches("passed").count(), 4, "{printed}");
    assert_eq!(printed.matches("the job runs unwatched").count(), 3, "{printed}");
    assert_eq!(printed.matches("the job succeeded").count(), 1, "{printed}");
}

#[test]
fn a_job_passes_with_few_descriptors_and_inherits_no_helper_as_a_child() {
    sandbox::run(|| {
        let printed = compare_bash(
            r#"for limit in $(seq 4 32); do
                prlimit --nofile=$limit $RUN grep -c . /proc/thread-self/children /etc/passwd 2>&1 | grep children:
            done"#,
        );
        assert_eq!(printed, "/proc/thread-self/children:0\n".repeat(29));
    });
}

#[test]
fn a_job_passes_with_little_address_space_or_no_room_for_files() {
    sandbox::run(|| {
        // Start from the smallest address space in which shmwarden itself loads.
        let loads =
            |mib: &u64| sh(&format!("prlimit --as={} {BINARY} run --help || true", mib << 20)).contains("Usage");
        let least = (Vec::from_iter(1..1024).partition_point(|mib| !loads(mib)) + 1) as u64;
        // Each limit has its own script, and so its own timeout: on a busy machine one run can take half a minute.
        for more in [1, 2, 3, 4, 6, 8, 12, 16, 64] {
            let job = format!("prlimit --as={} $RUN head -c 6000000 /dev/zero", (least + more) << 20);
            assert_eq!(compare_bash(&format!("{job} | wc -c; echo ${{PIPESTATUS[0]}}")), "6000000\n0\n");
        }
        let no_room =
            "for limit in --nofile=1024 --nofile=5; do prlimit --fsize=0 $limit $RUN true 2>said; echo $?; done";
        assert_eq!(compare_bash(no_room), "0\n0\n");
        assert!(!scratch("core").exists());
    });
}
