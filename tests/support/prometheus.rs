//! Starts a real Prometheus inside the sandbox, and queries it.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::agent::{ADDRESS as AGENT, get, request};
use super::job::Job;
use super::sandbox::{eventually, scratch};

pub const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus(Job);

impl Prometheus {
    /// Scrapes the agent every second, as the job `shmwarden`.
    pub fn scraping_agent() -> Self {
        Self::start(&format!(
            "global: {{scrape_interval: 1s}}\nscrape_configs: [{{job_name: shmwarden, static_configs: [{{targets: ['{AGENT}']}}]}}]"
        ))
    }

    pub fn start(config: &str) -> Self {
        std::fs::write(scratch("prometheus.yml"), config).unwrap();
        let mut job = Job::start(
            Command::new("prometheus")
                .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--log.level=warn"])
                .arg(format!("--web.listen-address={ADDRESS}"))
                .stderr(Stdio::inherit()),
        );
        eventually("Prometheus is ready", || {
            assert!(!job.has_ended(), "Prometheus ended");
            request(ADDRESS, "GET /-/ready", "").filter(|response| response.status == 200)
        });
        Self(job)
    }

    /// The result of an instant query: each entry has `metric` and `value`.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer: Value = serde_json::from_str(&get(ADDRESS, &format!("/api/v1/query?query={encoded}"))).unwrap();
        answer["data"]["result"].as_array().unwrap().clone()
    }

    /// Waits until the query has a result.
    #[track_caller]
    pub fn wait_for(&self, query: &str) -> Vec<Value> {
        eventually(query, || Some(self.query(query)).filter(|result| !result.is_empty()))
    }
}
