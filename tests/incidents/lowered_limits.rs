//! A limit that was lowered on purpose, to forbid something, is not reported as a risk.

use std::process::Command;

use crate::helpers::{list, stop, wait_for_incidents};
use crate::support::{Agent, Job, entries, entry, json, mount_tmpfs, sandbox, shmwarden, stdout_of};

/// `limit` is a Python expression. It may use `count`, the number of open descriptors.
fn job_that_lowers_its_limit(extra_files: u32, limit: &str) -> Job {
    Job::python(&format!(
        "import resource
os.closerange(3, 1 << 16)
for _ in range({extra_files}): os.dup(0)
count = len(os.listdir('/proc/self/fd')) - 1
resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
pause()"
    ))
}

/// The job also inherits one descriptor above the limit, as it would from a script that uses `flock`.
fn job_that_fills_its_limit(limit: u32) -> Job {
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("exec 200</dev/null; ulimit -n {limit}; exec \"$@\""), "sh"]);
    Job::python_under(shell, "try:\n    while True: os.dup(0)\nexcept OSError: pause()")
}

/// The summaries of `doctor`'s findings about high usage of a limit.
fn doctor_summaries(cause: &str) -> Vec<String> {
    let report = serde_json::from_slice(&shmwarden(&["doctor", "--json"]).output().unwrap().stdout).unwrap();
    let findings = entries(&report, "findings", "cause", cause);
    let summaries = findings.iter().map(|finding| finding["summary"].as_str().unwrap().to_owned());
    summaries.filter(|summary| !summary.starts_with("A process started here")).collect()
}

#[test]
fn a_process_that_forbids_itself_new_descriptors_is_no_risk() {
    sandbox::run(|| {
        let cases = [(0, "1"), (0, "0"), (0, "count"), (0, "count + 1"), (40, "count"), (40, "count + 1"), (40, "32")];
        let jobs = cases.map(|(extra_files, limit)| job_that_lowers_its_limit(extra_files, limit));
        let agent = Agent::start("");

        let scrape = agent.scrape();
        for metric in ["shmwarden_limit_usage_ratio", "shmwarden_limit_peak_usage_ratio"] {
            let ratios = scrape.matching(metric, &[("resource", "open_fds")]);
            assert!(!ratios.is_empty() && ratios.iter().all(|series| series.value < 0.5), "{ratios:?}");
        }
        assert_eq!(doctor_summaries("fd_limit"), [""; 0]);
        for command in ["ps", "status"] {
            let text = stdout_of(&mut shmwarden(&[command]));
            assert!(!text.contains("100%") && !text.contains("98%"), "{text}");
        }
        // The first job has a limit of 1, as in OpenSSH's sandbox.
        let openssh = entry(&json(&["ps"]), "processes", "pid", jobs[0].pid());
        assert_eq!([&openssh["open_fds"], &openssh["open_fds_limit"]], [3, 1]);
        stop(agent);
        assert_eq!(list(&json(&["incidents"])).len(), 0);
    });
}

#[test]
fn a_job_that_fills_a_small_limit_is_a_risk() {
    sandbox::run(|| {
        let (agent, _openssh) = (Agent::start(""), job_that_lowers_its_limit(0, "1"));
        for (index, limit) in [32, 64, 50].into_iter().enumerate() {
            let job = job_that_fills_its_limit(limit);
            let incident = wait_for_incidents(index + 1).remove(0);
            assert_eq!((&incident["pid"], &incident["usage"]["limit"]), (&job.pid().into(), &limit.into()));
            agent.wait_for("shmwarden_limit_usage_ratio", &[("resource", "open_fds")], 1.0);
            assert!(doctor_summaries("fd_limit")[0].contains(&format!(" of {limit} open files")));
            assert!(stdout_of(&mut shmwarden(&["ps", "--pid", &job.pid().to_string()])).contains("100%"));
            job.kill();
        }
    });
}

#[test]
fn a_mount_that_allows_no_files_is_no_risk() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "ro,nr_blocks=1,nr_inodes=1");
        let agent = Agent::start("");
        assert_eq!(agent.scrape().sum("shmwarden_limit_usage_ratio", &[("resource", "shm_inodes")]), 0.0);
        assert_eq!(doctor_summaries("shm_inodes"), [""; 0]);
        assert_eq!(
            doctor_summaries("permission").len(),
            1,
            "doctor must still warn that a job cannot write to the mount"
        );
        stop(agent);
        assert_eq!(list(&json(&["incidents"])).len(), 0);
    });
}
