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
fn the_level_flag_overrides_the_variable_except_for_its_modules() {
    sandbox::run(|| {
        let mut serve = shmwarden(&["serve", "--log.level", "ERROR"]);
        let agent = Agent::start_with(serve.env("SHMWARDEN_LOG", "debug,shmwarden::export=debug"));
        agent.wait_for_log("debug: GET /-/ready");
        assert!(agent.log().lines().all(|line| line.contains("debug: GET")), "{}", agent.log());
    });
}

#[test]
fn every_line_is_json_or_logfmt_on_request_also_a_fatal_error() {
    sandbox::run(|| {
        let agent = Agent::start_with(&mut shmwarden(&["serve", "--log.format=json", "--log.level=info"]));
        let lines: Vec<serde_json::Value> =
            agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let ready = lines.iter().find(|line| line["msg"].as_str().unwrap().starts_with("ready: ")).unwrap();
        assert_eq!([&ready["level"], &ready["source"]], ["INFO", "shmwarden::agent::reporting"]);
        assert!(humantime::parse_rfc3339(ready["time"].as_str().unwrap()).is_ok(), "{ready}");

        let output = shmwarden(&["serve", "--log.format=logfmt", "--config", "a \"b\"\nc"]).output().unwrap();
        let line = String::from_utf8(output.stderr).unwrap();
        let expected = r#" level=ERROR source=shmwarden::agent msg="cannot read the config a \"b\"\\nc: No such"#;
        assert!(line.starts_with("time=") && line.contains(expected) && line.lines().count() == 1, "{line}");
        assert_eq!(output.status.code(), Some(2));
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
