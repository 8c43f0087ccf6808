//! Starts an agent, sends it HTTP requests, and parses its metrics.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use super::job::Job;
use super::product::shmwarden;
use super::sandbox::{eventually, scratch};

/// Each sandbox has its own network, so every agent can use the default address.
pub const ADDRESS: &str = "127.0.0.1:10746";

/// Config for an inventory every second. The default CPU budget would make a debug build scan rarely.
pub const FAST_SCAN: &str = "[scan]\ninventory_interval = \"1s\"\ncpu_percent = 100\n";

pub struct Agent {
    pub job: Job,
    pub config: PathBuf,
}

impl Agent {
    /// Starts `serve` with this config and waits until it is ready.
    pub fn start(config: &str) -> Self {
        std::fs::write(scratch("config.toml"), config).unwrap();
        Self::start_with(&mut shmwarden(&["serve", "--config", "config.toml"]))
    }

    pub fn start_with(command: &mut Command) -> Self {
        let mut job = Job::start(command.stderr(File::create(scratch("agent.log")).unwrap()));
        eventually("the agent is ready", || {
            assert!(!job.has_ended(), "the agent ended: {}", log());
            request(ADDRESS, "GET /-/ready", "").filter(|response| response.status == 200)
        });
        Self { job, config: scratch("config.toml") }
    }

    pub fn log(&self) -> String {
        log()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || log().contains(text).then_some(()));
    }

    pub fn scrape(&self) -> Scrape {
        Scrape::parse(&get(ADDRESS, "/metrics"))
    }

    /// Waits for an inventory that starts after this call.
    #[track_caller]
    pub fn wait_for_inventory(&self) {
        let cpu = || self.scrape().sum("shmwarden_scan_cpu_seconds_total", &[("scan", "inventory")]);
        // The first increase may come from an inventory that has already ended, and the second from one under way.
        for _ in 0..3 {
            let before = cpu();
            eventually("there is a newer inventory", || (cpu() > before).then_some(()));
        }
    }

    /// Waits until the series with these labels add up to `value`, and returns that scrape.
    #[track_caller]
    pub fn wait_for(&self, name: &str, labels: &[(&str, &str)], value: f64) -> Scrape {
        eventually(&format!("{name}{labels:?} is {value}"), || {
            Some(self.scrape()).filter(|scrape| scrape.sum(name, labels) == value)
        })
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let metrics = request(ADDRESS, "GET /metrics", "").map(|response| response.text()).unwrap_or_default();
            let series: Vec<_> = metrics.lines().filter(|line| !line.starts_with('#')).take(300).collect();
            eprintln!("--- the agent's log\n{}--- its metrics\n{}", log(), series.join("\n"));
        }
    }
}

fn log() -> String {
    std::fs::read_to_string(scratch("agent.log")).unwrap()
}

pub struct Response {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn text(&self) -> String {
        String::from_utf8(self.body.clone()).unwrap()
    }
}

/// Sends one HTTP/1.0 request. `line` is a method and a path, such as `GET /`. Each header must end with CRLF.
pub fn request(address: &str, line: &str, headers: &str) -> Option<Response> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.write_all(format!("{line} HTTP/1.0\r\nHost: {address}\r\n{headers}\r\n").as_bytes()).ok()?;
    let mut all = Vec::new();
    stream.read_to_end(&mut all).ok()?;
    let end = all.windows(4).position(|window| window == b"\r\n\r\n")?;
    let head = String::from_utf8_lossy(&all[..end]).to_lowercase();
    Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, head, body: all[end + 4..].to_vec() })
}

#[track_caller]
pub fn get(address: &str, path: &str) -> String {
    let response = request(address, &format!("GET {path}"), "").expect("no answer");
    assert_eq!(response.status, 200, "{}", response.text());
    response.text()
}

#[derive(Debug)]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

pub struct Scrape {
    pub text: String,
    pub series: Vec<Series>,
}

impl Scrape {
    pub fn parse(text: &str) -> Self {
        let series = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, mut rest) = series.split_once('{').unwrap_or((series, ""));
            let mut labels = BTreeMap::new();
            while let Some((label, quoted)) = rest.split_once('=') {
                // The format's escapes are a subset of JSON's.
                let mut values = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
                labels.insert(label.to_owned(), values.next().unwrap().unwrap());
                rest = &quoted[values.byte_offset() + 1..];
            }
            Series { name: name.to_owned(), labels, value: value.parse().unwrap() }
        });
        Self { text: text.to_owned(), series: series.collect() }
    }

    pub fn matching(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Series> {
        let has = |series: &Series, (label, value): &(&str, &str)| {
            series.labels.get(*label).map_or("", String::as_str) == *value
        };
        self.series
            .iter()
            .filter(|series| series.name == name && labels.iter().all(|label| has(series, label)))
            .collect()
    }

    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.matching(name, labels).iter().map(|series| series.value).sum()
    }
}
