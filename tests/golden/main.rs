//! What each command prints, and what a scrape serves, for one small node.
//!
//! The expected text is in `snapshots/`. After a deliberate change, rewrite it and read the diff:
//!
//!     INSTA_UPDATE=always cargo test --test golden

#[path = "../support/mod.rs"]
mod support;

mod node;

use nix::sys::signal::Signal;
use node::{Node, printed};
use support::agent::{ADDRESS, FAST_SCAN, get};
use support::{Agent, Job, eventually, json, sandbox, scratch, sh};

const LOG: &str = "\
ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).
RuntimeError: DataLoader worker (pid 4312) is killed by signal: Bus error.
";

/// Compares the output of each command line, as text and as JSON, with the snapshot `name`.
fn assert_output(name: &str, command_lines: &[&str]) {
    let with_json = command_lines.iter().flat_map(|line| [line.to_string(), format!("{line} --json")]);
    insta::assert_snapshot!(name, with_json.map(|line| printed(&line)).collect::<String>(), "");
}

#[test]
fn help() {
    sandbox::run(|| {
        let commands = "serve status ls ps top gc doctor explain run size incidents check-config".split(' ');
        let pages =
            [printed("--help")].into_iter().chain(commands.map(|command| printed(&format!("{command} --help"))));
        insta::assert_snapshot!("help", pages.collect::<String>(), "");
    });
}

#[test]
fn commands_that_read_the_node() {
    sandbox::run_as_root(|| {
        let node = Node::start();
        assert_output("status", &["status --probe procfs"]);
        assert_output("ls", &["ls --probe procfs"]);
        assert_output("ps", &[&format!("ps --probe procfs --pid {}", node.trainer.pid())]);
        assert_output("doctor", &["doctor --probe procfs --place docker"]);
        assert_output("gc", &["gc --probe procfs", "gc --probe procfs --min-age 0s"]);
        insta::assert_snapshot!("gc_apply", printed("gc --probe procfs --min-age 0s --apply"), "");
    });
}

#[test]
fn commands_that_need_no_node() {
    sandbox::run_as_root(|| {
        node::fix_limits();
        std::fs::write(scratch("train.log"), LOG).unwrap();
        std::fs::write(scratch("good.toml"), "[gc]\nmode = 'enforce'\n[[gc.rules]]\naction = 'protect'\nuser = 0")
            .unwrap();
        std::fs::write(scratch("bad.toml"), "[gc]\nmin_aeg = '1h'").unwrap();
        assert_output("explain", &["explain train.log --offline", "explain train.log --place kubernetes"]);
        assert_output("size", &["size --batch-bytes 19MiB --workers 8 --place docker"]);
        let checks = ["good", "bad"].map(|config| printed(&format!("check-config --config {config}.toml")));
        insta::assert_snapshot!("check_config", checks.concat(), "");
    });
}

#[test]
fn run() {
    sandbox::run_as_root(|| {
        node::fix_limits();
        std::fs::write(scratch("train.log"), LOG).unwrap();
        sh("echo 'cat train.log >&2; exit 1' >train.sh");
        insta::assert_snapshot!("run", printed("run --place docker -- sh train.sh"), "");
    });
}

#[test]
fn scrape_and_incidents() {
    sandbox::run_as_root(|| {
        let _node = Node::start();
        std::fs::write(scratch("config.toml"), format!("{FAST_SCAN}[gc]\nmin_age = 0")).unwrap();
        let agent =
            Agent::start_with(&mut support::shmwarden(&["serve", "--config", "config.toml", "--probe", "procfs"]));
        agent.wait_for("shmwarden_orphans", &[], 1.0);
        insta::assert_snapshot!("scrape", node::stable_scrape(&get(ADDRESS, "/metrics")), "");

        // The incident would get a history if the agent happened to see the job start.
        agent.job.signal(Signal::SIGSTOP);
        let _full = Job::python(
            "rename_self('loader'); os.closerange(3, 1024)
import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for _ in range(61): os.dup(0)
pause()",
        );
        agent.job.signal(Signal::SIGCONT);
        eventually("there is an incident", || json(&["incidents"])["incidents"].get(0).cloned());
        assert_output("incidents", &["incidents"]);
    });
}
