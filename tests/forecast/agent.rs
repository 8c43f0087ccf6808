//! How a running agent reports a leak, in its metrics and in commands.

use serde_json::Value;

use crate::support::product::{as_user, shmwarden_as};
use crate::support::shm;
use crate::support::{Agent, Job, entries, entry, eventually, json, json_of, sandbox, shmwarden, stdout_of};

const SHM: [(&str, &str); 2] = [("resource", "shm_bytes"), ("mount", "/dev/shm")];

/// Leaks 100 KiB a second under a sawtooth of 4 MiB, until it is resumed.
const LEAK: &str = "
import select, time
rename_self('leaker')
kept, sawtooth = create('kept'), create('sawtooth')
print('paused', flush=True)
began = time.monotonic()
while not select.select([0], [], [], 0.1)[0]:
    passed = time.monotonic() - began
    os.posix_fallocate(kept, 0, 1 + int(passed * 102400))
    os.ftruncate(sawtooth, 0) if passed % 5 < 2.5 else os.posix_fallocate(sawtooth, 0, 4 << 20)
os.ftruncate(sawtooth, 0)
time.sleep(1000)";

#[test]
fn a_leak_beneath_a_sawtooth_is_forecast_and_named_until_it_stops() {
    sandbox::run_as_root(|| {
        let agent = Agent::start("");
        let _bystander = Job::python("create('large', 20 * (1 << 20) // PAGE); pause()");
        let mut leaker = Job::python_under(as_user(1001), LEAK);
        let scrape = eventually("the forecast is within 25% of the time left, and has a culprit", || {
            let scrape = agent.scrape();
            // The peaks reach the limit when 40 MiB have leaked.
            let bytes_left = f64::from(40 << 20) - shm::path("kept").metadata().unwrap().len() as f64;
            let forecast = scrape.sum("shmwarden_limit_exhaustion_seconds", &SHM);
            // The culprit comes from the inventory, which can lag behind the forecast.
            let has_culprit = !scrape.matching("shmwarden_limit_culprit_info", &SHM).is_empty();
            ((forecast / (bytes_left / 102_400.0) - 1.0).abs() < 0.25 && has_culprit).then_some(scrape)
        });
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
fn every_scrape_shows_a_recent_spike() {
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
