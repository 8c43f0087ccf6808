//! Files that an earlier version stored must still open, and new files must keep their fields.
//!
//! `cc9bb5f/` has the files that `write.sh` produced with the binary of that commit. Do not edit them.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::Value;

use support::product::BINARY;
use support::{Agent, Job, eventually, json, sandbox, scratch, sh, shm, shmwarden, stdout_of};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored_data");

fn old_file(name: &str) -> String {
    fs::read_to_string(format!("{FOLDER}/cc9bb5f/{name}")).unwrap()
}

fn new_file(name: &str) -> String {
    fs::read_to_string(scratch(name)).unwrap()
}

fn records(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn install_old_state() {
    sh(&format!("cp -r '{FOLDER}/cc9bb5f/state' state"));
}

fn write_with_current_binary(kind: &str) {
    sh(&format!("PATH='{}':$PATH sh '{FOLDER}/write.sh' {kind}", Path::new(BINARY).parent().unwrap().display()));
}

fn listed_incidents() -> Vec<Value> {
    json(&["incidents"])["incidents"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_old_incidents_are_in(listed: &[Value]) {
    for old in records(&old_file("state/incidents.jsonl")) {
        let has_every_field =
            |new: &Value| old.as_object().unwrap().iter().all(|(field, value)| new.get(field) == Some(value));
        assert!(listed.iter().any(has_every_field), "{old} is not in {listed:#?}");
    }
}

/// The paths of the fields of `old` that `new` lacks, or has with another type. A `null` in `old` allows
/// any type. Each entry of an old list is compared with the new entry that fits it best.
fn lost_fields(old: &Value, new: Option<&Value>, path: &str) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Some(Value::Object(new))) => {
            old.iter().flat_map(|(field, old)| lost_fields(old, new.get(field), &format!("{path}.{field}"))).collect()
        }
        (Value::Array(old), Some(Value::Array(new))) => {
            let path = format!("{path}[]");
            let best_fit = |old| new.iter().map(|new| lost_fields(old, Some(new), &path)).min_by_key(Vec::len);
            // An empty list of strings has lost no field.
            let if_empty = |old: &Value| if old.is_object() { vec![path.clone()] } else { Vec::new() };
            old.iter().flat_map(|old| best_fit(old).unwrap_or_else(|| if_empty(old))).collect()
        }
        (Value::Number(old), Some(Value::Number(new))) if old.is_f64() == new.is_f64() => Vec::new(),
        (Value::Null, Some(_))
        | (Value::Bool(_), Some(Value::Bool(_)))
        | (Value::String(_), Some(Value::String(_))) => Vec::new(),
        _ => vec![path.into()],
    }
}

/// Compares each record of the old file `name` with the new record that has the same values in `keys`.
#[track_caller]
fn assert_no_field_is_lost(name: &str, keys: &[&str]) {
    let new_records = records(&new_file(name));
    for old in records(&old_file(name)) {
        let new = new_records.iter().find(|new| keys.iter().all(|key| new[key] == old[key]));
        assert_eq!(lost_fields(&old, new, ""), [""; 0], "old: {old:#}\nnew: {new_records:#?}");
    }
}

#[test]
fn every_old_incident_is_listed_with_all_of_its_fields() {
    sandbox::run(|| {
        install_old_state();
        let listed = listed_incidents();
        let causes = Vec::from_iter(listed.iter().map(|incident| &incident["cause"]));
        assert_eq!(causes, ["map_count", "fd_limit", "shm_inodes", "shm_full"]);
        assert_old_incidents_are_in(&listed);
        let screen = stdout_of(&mut shmwarden(&["incidents", "--details"]));
        assert!(listed.iter().all(|incident| screen.contains(incident["cause"].as_str().unwrap())), "{screen}");
    });
}

#[test]
fn the_agent_appends_to_an_old_state_directory_and_loses_no_record() {
    sandbox::run(|| {
        install_old_state();
        shm::leave("torch_77777_1_2");
        let mut agent = Agent::start("[gc]\nmode = 'enforce'\nmin_age = 0\ninterval = '1s'");
        agent.wait_for("shmwarden_gc_removed_total", &[], 1.0);
        let _filler = Job::python("create('data', (64 << 20) // PAGE); pause()");
        let served = eventually("there is a new incident", || Some(listed_incidents()).filter(|all| all.len() == 5));
        assert_old_incidents_are_in(&served);
        agent.job.signal(Signal::SIGTERM);
        assert!(agent.job.wait().success());

        assert_eq!(listed_incidents(), served);
        // A removal has two records: the intent and the outcome.
        for (name, added) in [("state/incidents.jsonl", 1), ("state/audit.jsonl", 2)] {
            let appended = new_file(name).strip_prefix(&old_file(name)).map(records);
            assert_eq!(appended.map(|records| records.len()), Some(added), "{name}");
        }
    });
}

#[test]
fn the_audit_log_keeps_every_old_field_and_its_type() {
    sandbox::run(|| {
        write_with_current_binary("audit");
        assert_no_field_is_lost("state/audit.jsonl", &["version", "event", "producer", "shape"]);
    });
}

#[test]
fn the_run_report_keeps_every_old_field_and_its_type() {
    sandbox::run(|| {
        write_with_current_binary("reports");
        assert_no_field_is_lost("run-reports.jsonl", &["version", "state"]);
    });
}
