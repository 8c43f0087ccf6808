//! Checks `config/alerts.yml` with promtool, and checks that each alert has test cases and a runbook.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use regex::Regex;
use serde_json::Value;

use crate::support::tools;
use crate::{assert_passes, list, read, repository, text, yaml};

pub fn rules(file: &str) -> Vec<Value> {
    list(&yaml(file)["groups"]).iter().flat_map(|group| list(&group["rules"])).cloned().collect()
}

pub fn alerts() -> Vec<Value> {
    rules("config/alerts.yml")
}

fn case_files() -> Vec<PathBuf> {
    std::fs::read_dir(repository("tests/alerts/cases")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn promtool_accepts_the_example_config_and_its_rules() {
    let Some(promtool) = tools::program("promtool") else { return };
    assert_passes(
        Command::new(promtool).args(["check", "config", "--lint-fatal"]).arg(repository("config/prometheus.yml")),
    );
}

#[test]
fn promtool_cases_pass() {
    let Some(promtool) = tools::program("promtool") else { return };
    assert_passes(Command::new(promtool).args(["test", "rules"]).args(case_files()));
}

#[test]
fn every_alert_has_a_case_that_fires_and_one_that_stays_quiet() {
    let files: Vec<_> = case_files().iter().map(yaml).collect();
    let checks = files.iter().flat_map(|file| list(&file["tests"])).flat_map(|test| list(&test["alert_rule_test"]));
    let covered: BTreeSet<_> =
        checks.map(|check| (text(&check["alertname"]), list(&check["exp_alerts"]).is_empty())).collect();
    let alerts = alerts();
    let wanted = alerts.iter().flat_map(|alert| [true, false].map(|quiet| (text(&alert["alert"]), quiet))).collect();
    // A subset check is not enough, because promtool passes a quiet case whose alert is misspelt.
    assert_eq!(covered, wanted);
}

#[test]
fn every_alert_links_to_its_own_runbook_and_is_listed_in_the_docs() {
    let (runbooks, overview, alerts) = (read("docs/runbooks.md"), read("docs/alerts.md"), alerts());
    let sections: Vec<_> = runbooks.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    assert_eq!(sections.len(), alerts.len());
    for alert in &alerts {
        let name = text(&alert["alert"]);
        assert!(sections.contains(&name), "{name} has no runbook");
        let url = format!("file:///usr/share/doc/shmwarden/runbooks.md#{}", name.to_lowercase());
        assert_eq!(alert["annotations"]["runbook_url"], url);
        assert!(overview.contains(&format!("`{}`", name.trim_start_matches("Shmwarden"))), "{name} is not listed");
    }
}

#[test]
fn links_within_the_runbooks_lead_to_a_heading() {
    let runbooks = read("docs/runbooks.md");
    let headings = runbooks.lines().filter_map(|line| Some(line.strip_prefix('#')?.trim_start_matches(['#', ' '])));
    let anchors: Vec<_> = headings.map(|heading| heading.to_lowercase().replace(' ', "-")).collect();
    for link in Regex::new(r"\]\(#([^)]*)\)").unwrap().captures_iter(&runbooks) {
        assert!(anchors.contains(&link[1].to_owned()), "{}", &link[0]);
    }
}
