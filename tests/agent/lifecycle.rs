//! How the agent starts, stops and keeps its data fresh.

use std::io::Read;
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::support::agent::{ADDRESS, FAST_SCAN, get, request};
use crate::support::{Agent, Scrape, eventually, json, sandbox, scratch, sh, shm, shmwarden};

#[track_caller]
fn fails_with(command: &mut std::process::Command, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(expected), "{}: {message}", output.status);
}

#[test]
fn the_agent_serves_its_routes_and_exits_cleanly_on_sigterm() {
    sandbox::run(|| {
        let mut agent = Agent::start_with(&mut shmwarden(&["serve"]));
        assert!(get(ADDRESS, "/").contains("metrics"));
        get(ADDRESS, "/-/healthy");
        let mut text = String::new();
        let zipped = request(ADDRESS, "GET /metrics", "Accept-Encoding: gzip\r\n").unwrap().body;
        flate2::read::GzDecoder::new(&zipped[..]).read_to_string(&mut text).unwrap();
        assert_eq!(Scrape::parse(&text).sum("shmwarden_build_info", &[("version", env!("CARGO_PKG_VERSION"))]), 1.0);
        assert_eq!(json(&["status"])["agent"]["gc_mode"], "dry-run");

        agent.job.signal(Signal::SIGTERM);
        assert_eq!(agent.job.wait().code(), Some(0));
        assert!(agent.log().ends_with("stopped\n") && !scratch("run/agent.sock").exists());
    });
}

#[test]
fn a_second_agent_is_refused_until_the_first_is_killed() {
    sandbox::run(|| {
        let mut first = Agent::start("");
        fails_with(&mut shmwarden(&["serve", "--web.listen-address", ":10747"]), "another agent is already running");
        fails_with(
            shmwarden(&["serve"]).env("RUNTIME_DIRECTORY", scratch("other")),
            "cannot listen on 127.0.0.1:10746",
        );
        assert!(json(&["status"])["agent"].is_object());
        first.job.signal(Signal::SIGKILL);
        first.job.wait();
        assert!(json(&["status"])["agent"].is_null());
        let _second = Agent::start("[web]\nlisten_address = ':10746'");
        assert!(json(&["status"])["agent"].is_object());
    });
}

#[test]
fn a_scrape_starts_no_scan_and_a_change_in_a_quiet_mount_does() {
    sandbox::run(|| {
        let agent = Agent::start("[scan]\ninventory_interval = '1h'\ncpu_percent = 100");
        let age = |data| agent.scrape().sum("shmwarden_data_age_seconds", &[("data", data)]);
        eventually("the listing has aged", || (age("listing") > 2.0 + age("limits")).then_some(()));
        shm::leave("new");
        agent.wait_for("shmwarden_segments", &[], 1.0);
    });
}

#[test]
fn the_reported_listing_age_is_correct_even_when_a_file_is_only_renamed() {
    sandbox::run(|| {
        shm::leave("file");
        let agent = Agent::start(FAST_SCAN);
        for (name, producer) in [("nccl-Ab12Cd", "nccl"), ("torch_77777_1_1", "torch"), ("file", "other")] {
            sh(&format!("mv /dev/shm/* /dev/shm/{name}"));
            // A reading that began before the change may end after it.
            let changed = Instant::now();
            let scrape = eventually("there is a later listing", || {
                let (since, scrape) = (changed.elapsed().as_secs_f64(), agent.scrape());
                (scrape.sum("shmwarden_data_age_seconds", &[("data", "listing")]) + 2.0 < since).then_some(scrape)
            });
            assert_eq!(scrape.sum("shmwarden_segments", &[("producer", producer)]), 1.0, "{name}");
        }
    });
}
