//! What `explain` and `doctor` gain from a running agent.

use serde_json::Value;

use super::doctor::{doctor, make_healthy};
use super::support::agent::FAST_SCAN;
use super::support::job::container;
use super::support::product::BINARY;
use super::support::{Agent, Job, entry, eventually, json, mount_tmpfs, sandbox, scratch, sh};
use super::{assert_first, causes, json_from, shell, snippet};

#[test]
fn an_incident_confirms_what_the_machine_no_longer_shows() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=8m");
        let mut agent = Agent::start(FAST_SCAN);
        let job = Job::python("fd = create('a', 8 * 2**20 // PAGE)\nos.unlink('/dev/shm/a')\npause()");
        eventually("the agent records an incident", || {
            shell("test -s state/incidents.jsonl").status.success().then_some(())
        });
        job.kill();
        sh("echo 'RuntimeError: DataLoader worker (pid 31000) is killed by signal: Bus error.' >job.log");
        let explain = |flags| json_from(&shell(&format!("shmwarden explain --json {flags} job.log")));
        let result = explain("");
        assert_first(&result, "shm_full", "confirmed");
        assert!(result["findings"][0]["evidence"].to_string().contains("The agent recorded"), "{result:#}");
        assert_first(&explain("--offline"), "shm_full", "likely");

        assert_eq!(json_from(&shell("shmwarden incidents --json -w 'nobody/*'"))["incidents"], serde_json::json!([]));

        // The stored incidents are used after the agent has stopped.
        agent.job.signal(nix::sys::signal::SIGTERM);
        agent.job.wait();
        assert_first(&explain(""), "shm_full", "confirmed");
        sh("touch -d '1 hour ago' job.log");
        assert_first(&explain(""), "shm_full", "likely");
    });
}

/// Runs `explain` on `error` in the container of `job`.
fn explain_inside(job: &Job, error: &str) -> Value {
    std::fs::write(scratch("job.log"), error).unwrap();
    let (target, log) = (job.child_pid(), scratch("job.log"));
    json_from(&shell(&format!("nsenter -t {target} --mount --pid shmwarden explain --json {}", log.display())))
}

fn only_incident() -> Value {
    eventually("the agent records an incident", || json(&["incidents"])["incidents"].get(0).cloned())
}

const OWN_SHM: &str = "mount -t tmpfs -o size=8m shm /dev/shm";

#[test]
fn an_incident_confirms_only_in_its_own_container() {
    sandbox::run(|| {
        let _agent = Agent::start(FAST_SCAN);
        let stranger = Job::python_under(container(OWN_SHM), "pause()");
        let mut job = Job::python_under(
            container(OWN_SHM),
            "import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
try:
    while True: os.dup(0)
except OSError: pause()
os.closerange(3, 64)
pause()",
        );
        let incident = only_incident();
        job.step();
        let error = "RuntimeError: unable to open shared memory object </torch_1_5310> in read-write mode";
        assert_eq!(explain_inside(&stranger, error)["findings"][0]["certainty"], "likely");
        assert_first(&explain_inside(&job, error), "fd_limit", "confirmed");
        assert_eq!([&incident["pid"], &incident["own_pid"]], [job.child_pid(), 1]);

        let on_the_host = |flags: &str| json_from(&shell(&format!("shmwarden explain --json {flags} job.log")));
        let flag = format!("--workload {}", incident["workload"].as_str().unwrap());
        assert_first(&on_the_host(""), "fd_limit", "likely");
        assert!(on_the_host("")["findings"][0]["evidence"].to_string().contains("--workload"));
        assert_first(&on_the_host(&flag), "fd_limit", "confirmed");
        assert_first(&on_the_host("--workload another"), "fd_limit", "likely");
        let is_unknown = |flags| on_the_host(flags)["notes"].to_string().contains("no incident matches --workload");
        assert!(is_unknown("--workload another") && !is_unknown(&flag));
    });
}

#[test]
fn a_full_mount_confirms_the_cause_only_in_containers_that_share_it() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=8m");
        let _agent = Agent::start(FAST_SCAN);
        let [private, sharing] = [OWN_SHM, ""].map(|setup| Job::python_under(container(setup), "pause()"));
        sh("head -c 8M /dev/zero >/dev/shm/data");
        only_incident();
        sh("rm /dev/shm/data");
        let error = "RuntimeError: DataLoader worker (pid 31000) is killed by signal: Bus error.";
        assert_first(&explain_inside(&private, error), "shm_full", "likely");
        assert_first(&explain_inside(&sharing, error), "shm_full", "confirmed");
    });
}

#[test]
fn doctor_reports_the_agent_and_its_forecast() {
    sandbox::run(|| {
        make_healthy();
        assert!(doctor("", "").0["agent"].is_null());
        let _agent = Agent::start(FAST_SCAN);
        let (result, _) = doctor("", "");
        assert!(causes(&result).is_empty() && result["agent"]["gc_mode"] == "dry-run", "{result:#}");
        assert!(result["agent"]["probe_reason"].as_str().is_some_and(|reason| !reason.is_empty()));
        let screen = String::from_utf8(shell("shmwarden doctor").stdout).unwrap();
        let screen = Vec::from_iter(screen.split_whitespace()).join(" ");
        for once in [result["probe"]["reason"].as_str().unwrap(), "processes outside this container"] {
            assert_eq!(screen.matches(once).count(), 1, "{screen}");
        }

        let _job = Job::python(
            "import time\nfd = create('a')\nprint('paused', flush=True)\nwhile True:\n    os.write(fd, bytes(2**19))\n    time.sleep(0.1)",
        );
        let is_the_agents = |finding: &Value| finding["evidence"].to_string().contains("limit to be reached in");
        let growing = eventually("doctor shows a forecast", || {
            doctor("", "").0["findings"].get(0).cloned().filter(is_the_agents)
        });
        assert_eq!(growing["cause"], "shm_full");
    });
}

#[test]
fn doctor_reports_enforce_without_the_privilege_to_delete() {
    sandbox::run_as_root(|| {
        make_healthy();
        std::fs::write(scratch("enforce.toml"), "[gc]\nmode = 'enforce'\ninterval = '1s'").unwrap();
        let problem = |flags| {
            let (result, status) = doctor("", flags);
            (status == 0 && !causes(&result).is_empty()).then(|| entry(&result, "findings", "cause", "agent_limited"))
        };
        assert!(problem("--config enforce.toml").unwrap()["evidence"].to_string().contains("no agent answers"));

        let mut command = std::process::Command::new("setpriv");
        let _agent =
            Agent::start_with(command.args(["--bounding-set=-fowner", BINARY, "serve", "--config", "enforce.toml"]));
        let finding = eventually("the agent has tried a pass", || problem(""));
        assert!(finding["evidence"].to_string().contains("CAP_FOWNER"), "{finding:#}");
        assert!(snippet(&finding, "agent_rights").contains("enforce.conf"));
    });
}
