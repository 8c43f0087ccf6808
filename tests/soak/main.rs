//! Runs the agent in `enforce` mode for half an hour while jobs start and end. Run it with `tests/soak/run`; CI does
//! not.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use support::product::shmwarden_as;
use support::{Agent, Job, Prometheus, eventually, json_of, sandbox, sh, tools};

/// The times are much shorter than the defaults, so that every job has objects that are old enough to be removed.
/// `assume_full_view` is set because some jobs mount their own /dev/shm, of which a sandbox has only a partial view.
const CONFIG: &str = "[gc]\nmode = \"enforce\"\nmin_age = \"2s\"\ninterval = \"3s\"\nassume_full_view = true\n";
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// Each figure that must not grow, and the fraction by which its median may rise from the second third of the run to
/// the last.
const FIGURES: [(&str, f64); 4] = [("heap KiB", 0.05), ("descriptors", 0.0), ("threads", 0.0), ("series", 0.05)];

fn sample(agent: &Agent) -> [u64; 4] {
    let folder = format!("/proc/{}", agent.job.pid());
    let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    let descriptors = std::fs::read_dir(format!("{folder}/fd")).unwrap().count();
    [field("RssAnon:"), descriptors as u64, field("Threads:"), agent.scrape().series.len() as u64]
}

fn watch(agent: &Agent, duration: Duration) -> Vec<[u64; 4]> {
    let (began, mut samples) = (Instant::now(), Vec::new());
    while began.elapsed() < duration {
        std::thread::sleep(SAMPLE_INTERVAL);
        samples.push(sample(agent));
        // Once a minute, reload the config and query the agent as an ordinary user.
        if samples.len() % 12 == 0 {
            agent.job.signal(Signal::SIGHUP);
            for command in ["status", "incidents"] {
                json_of(&mut shmwarden_as(1001, &[command]));
            }
        }
    }
    samples
}

/// Prints each figure's median and highest value in each third, and returns the figures that grew.
fn growing(samples: &[[u64; 4]]) -> Vec<&'static str> {
    let mut grown = Vec::new();
    for (index, (name, allowed)) in FIGURES.into_iter().enumerate() {
        let thirds = samples.chunks(samples.len().div_ceil(3)).map(|third| {
            let mut values: Vec<u64> = third.iter().map(|sample| sample[index]).collect();
            values.sort_unstable();
            (values[values.len() / 2], values[values.len() - 1])
        });
        let thirds: Vec<_> = thirds.collect();
        println!("{name}, (median, highest) in each third: {thirds:?}");
        if thirds[2].0 as f64 > thirds[1].0 as f64 * (1.0 + allowed) {
            grown.push(name);
        }
    }
    grown
}

#[test]
#[ignore = "takes half an hour"]
fn the_agent_does_not_grow_and_no_job_fails() {
    let (Some(torch), Some(_)) = (tools::torch(), tools::program("prometheus")) else { return };
    let minutes: u64 = std::env::var("SHMWARDEN_SOAK_MINUTES").map_or(30, |text| text.parse().expect("a number"));
    sandbox::run_as_root(|| {
        let agent = Agent::start(CONFIG);
        let prometheus = Prometheus::scraping_agent();
        let mut jobs = Job::start(Command::new(torch).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/soak/jobs.py")));
        jobs.expect("ready");
        let samples = watch(&agent, Duration::from_secs(60 * minutes));
        jobs.resume();
        let outcome: Value = serde_json::from_str(&jobs.line()).unwrap();
        println!("jobs in {minutes} minutes: {outcome}");
        let grown = growing(&samples);
        eventually("what the killed jobs left is removed", || {
            sh("ls /dev/shm | grep -E '^(torch_|sem.mp-)' || :").is_empty().then_some(())
        });

        let scrape = agent.scrape();
        let total = |name: &str| scrape.sum(&format!("shmwarden_{name}_total"), &[]);
        for name in ["gc_passes", "gc_removed", "gc_freed_bytes", "incidents", "agent_cpu_seconds"] {
            println!("{name}: {}", total(name));
        }
        assert_eq!(outcome["failed"], serde_json::json!({}));
        assert_eq!(prometheus.query("min_over_time(up[1d])")[0]["value"][1], "1", "a scrape has failed");
        prometheus.wait_for(&format!("sum(shmwarden_gc_freed_bytes_total) >= {}", total("gc_freed_bytes")));
        assert_eq!(grown, [""; 0]);
        assert_eq!([total("errors"), total("gc_errors")], [0.0; 2]);
        let finished = |kind: &str| outcome["finished"][kind].as_f64().unwrap();
        assert!(total("gc_removed") >= finished("killed"), "the killed jobs left too little to test collection");
        assert_eq!(total("incidents"), finished("at_limit"), "each job that hit its limit is one incident");
    });
}
