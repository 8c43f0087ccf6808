//! What a running agent says of a leak, to scrapers and to commands.

use std::time::Instant;

use serde_json::Value;

use crate::support::product::{as_user, shmwarden_as};
use crate::support::{Agent, Job, entries, entry, eventually, json, json_of, sandbox, shmwarden, stdout_of};

const SHM: [(&str, &str); 2] = [("resource", "shm_bytes"), ("mount", "/dev/shm")];

/// 100 KiB a second by the clock, beneath teeth of 4 MiB, until told to stop.
const LEAK: &str = "
import select, time
rename_self('leaker')
kept, tooth = create('kept'), create('tooth')
print('paused', flush=True)
began = time.monotonic()
while not select.select([0], [], [], 0.1)[0]:
    passed = time.monotonic() - began
    os.posix_fallocate(kept, 0, 1 + int(passed * 102400))
    os.ftruncate(tooth, 0) if passed % 5 < 2.5 else os.posix_fallocate(tooth, 0, 4 << 20)
os.ftruncate(tooth, 0)
time.sleep(1000)";

#[test]
fn a_leak_beneath_a_sawtooth_is_forecast_and_named_until_it_stops() {
    sandbox::run_as_root(|| {
        let agent = Agent::start("");
        let _bystander = Job::python("create('large', 20 * (1 << 20) // PAGE); pause()");
        let mut leaker = Job::python_under(as_user(1001), LEAK);
        let began = Instant::now();
        let scrape = eventually("the leak is forecast", || {
            Some(agent.scrape())
                .filter(|scrape| !scrape.matching("shmwarden_limit_exhaustion_seconds", &SHM).is_empty())
        });
        // The teeth touch the limit when 40 MiB have leaked.
        let expected = 409.6 - began.elapsed().as_secs_f64();
        let forecast = scrape.sum("shmwarden_limit_exhaustion_seconds", &SHM);
        assert!((forecast / expected - 1.0).abs() < 0.25, "{forecast} s, not {expected} s");
        let culprit = &scrape.matching("shmwarden_limit_culprit_info", &SHM)[0].labels;
        assert_eq!([&culprit["pid"], &culprit["command"]], [&leaker.pid().to_string(), "leaker"]);

        let culprit_seen_by =
            |status: Value| entry(&status, "forecasts", "mount", "/dev/shm")["culprit"]["pid"].clone();
        assert_eq!(culprit_seen_by(json(&["status"])), leaker.pid());
        assert_eq!(culprit_seen_by(json_of(&mut shmwarden_as(1001, &["status"]))), leaker.pid());
        assert_eq!(culprit_seen_by(json_of(&mut shmwarden_as(1002, &["status"]))), Value::Null);
        let screen = stdout_of(&mut shmwarden(&["status"]));
        assert!(screen.contains(&format!("leaker (pid {}", leaker.pid())), "{screen}");

        leaker.resume();
        eventually("the forecast ends", || {
            agent.scrape().matching("shmwarden_limit_exhaustion_seconds", &SHM).is_empty().then_some(())
        });
        assert_eq!(entries(&json(&["status"]), "forecasts", "mount", "/dev/shm"), [] as [Value; 0]);
    });
}

#[test]
fn a_spike_that_is_over_shows_to_every_scraper() {
    sandbox::run(|| {
        let agent = Agent::start("");
        let mut job =
            Job::python("fd = create('spike', 48 * (1 << 20) // PAGE); pause(); os.ftruncate(fd, 0); pause()");
        agent.wait_for("shmwarden_limit_usage_ratio", &SHM, 0.75);
        job.step();
        agent.wait_for("shmwarden_limit_usage_ratio", &SHM, 0.0);
        for _ in 0..3 {
            let scrape = agent.scrape();
            assert_eq!(scrape.sum("shmwarden_limit_peak_usage_ratio", &SHM), 0.75);
            assert!(scrape.matching("shmwarden_limit_exhaustion_seconds", &SHM).is_empty());
        }
    });
}
