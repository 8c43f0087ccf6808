//! The format and the levels of the agent's log.

use crate::support::agent::FAST_SCAN;
use crate::support::product::BINARY;
use crate::support::{Agent, Job, json, sandbox, scratch, shmwarden};

#[test]
fn shmwarden_log_chooses_the_level() {
    sandbox::run(|| {
        std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
        let start =
            |filter| Agent::start_with(shmwarden(&["serve", "--config", "config.toml"]).env("SHMWARDEN_LOG", filter));
        let stop = |mut agent: Agent| {
            agent.job.signal(nix::sys::signal::Signal::SIGTERM);
            agent.job.wait();
            agent.log()
        };

        let agent = start("debug");
        json(&["status"]);
        for line in ["reading the limits took", "new inventory: ", "GET /-/ready from", "uid 0 asks for AgentStatus"] {
            agent.wait_for_log(&format!("debug: {line}"));
        }
        stop(agent);

        let log = stop(start("shmwarden::export=debug"));
        assert!(log.contains("debug: GET") && log.contains("info: ready") && !log.contains("debug: reading"), "{log}");

        let log = stop(start("debgu"));
        assert!(log.contains("ignoring SHMWARDEN_LOG=debgu") && log.contains("info: ready"), "{log}");
        assert!(!log.contains("debug: "), "{log}");
    });
}

#[test]
fn under_the_journal_lines_have_a_priority_and_no_time() {
    sandbox::run(|| {
        let start = format!("JOURNAL_STREAM=$(stat -c %d:%i agent.log) exec {BINARY} serve");
        let agent = Agent::start_with(std::process::Command::new("sh").args(["-c", &start]));
        let _forger = Job::python(
            "import resource; rename_self('a\\n<0>forged'); resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
while libc.dup(0) > 0: pass
pause()",
        );
        agent.wait_for_log("<4>incident fd_limit: a\\n<0>forged");
        assert!(agent.log().lines().all(|line| line.starts_with("<6>") || line.starts_with("<4>")), "{}", agent.log());
    });
}
