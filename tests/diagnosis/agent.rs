//! What `explain` and `doctor` gain from a running agent.

use super::doctor::{doctor, make_healthy};
use super::support::agent::EAGER;
use super::support::product::BINARY;
use super::support::{Agent, Job, entry, eventually, mount_tmpfs, sandbox, scratch, sh};
use super::{assert_first, causes, json_from, shell, snippet};

#[test]
fn an_incident_confirms_what_the_machine_no_longer_shows() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=8m");
        let mut agent = Agent::start(EAGER);
        let job = Job::python("fd = create('a', 8 * 2**20 // PAGE)\nos.unlink('/dev/shm/a')\npause()");
        eventually("the agent records it", || shell("test -s state/incidents.jsonl").status.success().then_some(()));
        job.kill();
        sh("echo 'RuntimeError: DataLoader worker (pid 31000) is killed by signal: Bus error.' >job.log");
        let explain = |flags| json_from(&shell(&format!("shmwarden explain --json {flags} job.log")));
        let result = explain("");
        assert_first(&result, "shm_full", "confirmed");
        assert!(result["findings"][0]["evidence"].to_string().contains("The agent recorded"), "{result:#}");
        assert_first(&explain("--offline"), "shm_full", "likely");

        assert_eq!(json_from(&shell("shmwarden incidents --json -w 'nobody/*'"))["incidents"], serde_json::json!([]));

        // Its records outlast it.
        agent.job.signal(nix::sys::signal::SIGTERM);
        agent.job.wait();
        assert_first(&explain(""), "shm_full", "confirmed");
        sh("touch -d '1 hour ago' job.log");
        assert_first(&explain(""), "shm_full", "likely");
    });
}

#[test]
fn doctor_tells_of_the_agent_and_its_forecast() {
    sandbox::run(|| {
        make_healthy();
        assert!(doctor("", "").0["agent"].is_null());
        let _agent = Agent::start(EAGER);
        let (result, _) = doctor("", "");
        assert!(causes(&result).is_empty() && result["agent"]["gc_mode"] == "dry-run", "{result:#}");
        assert!(result["agent"]["probe_reason"].as_str().is_some_and(|reason| !reason.is_empty()));

        let _job = Job::python(
            "import time\nfd = create('a')\nprint('paused', flush=True)\nwhile True:\n    os.write(fd, bytes(2**19))\n    time.sleep(0.1)",
        );
        let growing = eventually("a forecast is told", || doctor("", "").0["findings"].get(0).cloned());
        assert!(
            growing["cause"] == "shm_full" && growing["evidence"].to_string().contains("run out in"),
            "{growing:#}"
        );
    });
}

#[test]
fn doctor_names_enforce_without_the_right_to_delete() {
    sandbox::run_as_root(|| {
        make_healthy();
        std::fs::write(scratch("enforce.toml"), "[gc]\nmode = 'enforce'\ninterval = '1s'").unwrap();
        let trouble = |flags| {
            let (result, status) = doctor("", flags);
            (status == 0 && !causes(&result).is_empty()).then(|| entry(&result, "findings", "cause", "agent_limited"))
        };
        assert!(trouble("--config enforce.toml").unwrap()["evidence"].to_string().contains("no agent answers"));

        let mut command = std::process::Command::new("setpriv");
        let _agent =
            Agent::start_with(command.args(["--bounding-set=-fowner", BINARY, "serve", "--config", "enforce.toml"]));
        let finding = eventually("the agent has tried a pass", || trouble(""));
        assert!(finding["evidence"].to_string().contains("CAP_FOWNER"), "{finding:#}");
        assert!(snippet(&finding, "agent_rights").contains("enforce.conf"));
    });
}
