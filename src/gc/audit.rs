//! Writes the audit log: one JSON line before each removal or raised limit, and one after. `docs/safety.md` has the format.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Outcome;
use super::target::Target;
use crate::analysis::Analysis;
use crate::analysis::verdicts::{Candidate, Exclusion, Shape};
use crate::model::Relief;
use crate::rotating_log::{RotatingLog, open_for_append};
use crate::{paths, probe};

const VERSION: u32 = 1;
pub(super) const FILE_NAME: &str = "audit.jsonl";
pub(super) const ROTATED_FILE_NAME: &str = "audit.jsonl.1";
/// A collector holds the lock for one batch, so this expires only if that collector is stopped or hung.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

pub struct AuditLog {
    folder: PathBuf,
    max_size: u64,
    /// The writer: `agent`, `gc` or `grow`.
    by: &'static str,
}

/// The log, locked against other writers.
pub struct OpenLog<'a> {
    log: &'a AuditLog,
    _lock: File,
}

/// A planned removal whose record is on disk. Only the log can create an `Intent`.
pub struct Intent {
    pub target: Target,
    /// The fields that identify the object. The outcome's record repeats them.
    subject: Value,
}

impl AuditLog {
    pub fn new(folder: PathBuf, max_size: u64, by: &'static str) -> Self {
        Self { folder, max_size, by }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(FILE_NAME)
    }

    pub fn open(&self) -> io::Result<OpenLog<'_>> {
        paths::create(&self.folder, 0o700)?;
        let lock = open_for_append(&self.folder.join("audit.lock"))?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(OpenLog { log: self, _lock: lock }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other(format!("another process has held the lock for {LOCK_TIMEOUT:?}")));
                }
                // Some network file systems have no locks. Each batch is still appended in one write.
                Err(TryLockError::Error(_)) => return Ok(OpenLog { log: self, _lock: lock }),
            }
        }
    }
}

impl OpenLog<'_> {
    /// Records that these orphans are about to be removed, and waits until the records are on disk.
    pub fn record_intents(&self, orphans: &[&Candidate], analysis: &Analysis) -> io::Result<Vec<Intent>> {
        let intents = orphans.iter().map(|orphan| Intent {
            target: Target::of(orphan, &analysis.snapshot),
            subject: subject(orphan, analysis),
        });
        let intents: Vec<_> = intents.collect();
        let records = orphans
            .iter()
            .zip(&intents)
            .map(|(orphan, intent)| self.record("intent", &intent.subject, evidence(orphan, analysis)));
        self.append(records)?.sync_data()?;
        Ok(intents)
    }

    /// Records the outcome of each removal.
    pub fn record_outcomes<'a>(&self, outcomes: impl Iterator<Item = (&'a Value, &'a Outcome)>) -> io::Result<()> {
        let records = outcomes.map(|(subject, outcome)| {
            self.record(
                outcome.as_str(),
                subject,
                outcome.reason().map_or(Value::Null, |reason| json!({ "reason": reason })),
            )
        });
        self.append(records).map(drop)
    }

    /// Records that an object got its name back after an interrupted removal.
    pub fn restored(&self, mount: &str, name: &str) -> io::Result<()> {
        self.append([self.record("restored", &json!({ "mount": mount, "name": name }), Value::Null)].into_iter())
            .map(drop)
    }

    /// Records that this limit is about to be raised, and waits until the record is on disk.
    pub fn record_relief_intent(&self, relief: &Relief) -> io::Result<()> {
        let mut record = self.record("relief_intent", &json!(relief), Value::Null);
        record.as_object_mut().and_then(|fields| fields.remove("outcome"));
        self.append([record].into_iter())?.sync_data()
    }

    pub fn record_relief_outcome(&self, relief: &Relief) -> io::Result<()> {
        let event = format!("relief_{}", relief.outcome.as_str());
        self.append([self.record(&event, &json!(relief), Value::Null)].into_iter()).map(drop)
    }

    fn record(&self, event: &str, subject: &Value, details: Value) -> Value {
        let mut record =
            json!({ "version": VERSION, "time": probe::now().wall.rfc3339(), "event": event, "by": self.log.by });
        if let Some(fields) = record.as_object_mut() {
            fields.extend(
                [subject.clone(), details]
                    .into_iter()
                    .filter_map(|part| serde_json::from_value::<serde_json::Map<_, _>>(part).ok())
                    .flatten(),
            );
        }
        record
    }

    fn append(&self, records: impl Iterator<Item = Value>) -> io::Result<File> {
        let lines: String = records.map(|record| format!("{record}\n")).collect();
        let current = self.log.path();
        let previous = current.with_file_name(ROTATED_FILE_NAME);
        RotatingLog { current, previous, max_file_bytes: self.log.max_size / 2 }.append(lines.as_bytes())
    }
}

impl Intent {
    pub(super) fn subject(&self) -> &Value {
        &self.subject
    }

    #[cfg(test)]
    pub(super) fn unrecorded(target: Target) -> Self {
        Self { target, subject: Value::Null }
    }
}

/// The fields that identify the object and its owner.
fn subject(orphan: &Candidate, analysis: &Analysis) -> Value {
    let (object, snapshot) = (&orphan.object, &analysis.snapshot);
    json!({
        "mount": snapshot.mount(object.id.device).map(|mount| &mount.id),
        "name": object.name.text(),
        "inode": object.id.inode,
        "device": object.id.device.to_string(),
        "ipc_namespace": object.id.ipc_namespace,
        "born_unix_nanoseconds": object.facts.born,
        "producer": analysis.inventory.catalogue.get(object.producer).name,
        "allocated_bytes": object.facts.allocated_bytes,
        "uid": object.facts.uid,
        "user": snapshot.user(object.facts.uid),
        "workload": orphan.workload.as_ref().map(|workload| &workload.name),
        "rule": analysis.inventory.policy.rule_name(orphan.rule),
    })
}

/// The fields that show why the object may be removed.
fn evidence(orphan: &Candidate, analysis: &Analysis) -> Value {
    let (object, snapshot) = (&orphan.object, &analysis.snapshot);
    let view = match &snapshot.view {
        view if view.processes_hidden => "assumed",
        view if view.whole_node => "whole_node",
        view if view.private_shm == Some(object.id.device) => "own_mount",
        _ => "assumed",
    };
    let shape = match object.shape {
        Shape::File(_) => "file",
        Shape::Folder(_) => "folder",
        Shape::Sysv(_) => "sysv",
    };
    let mut excluded: BTreeMap<Exclusion, u32> = BTreeMap::new();
    orphan.exclusions.iter().for_each(|&why| *excluded.entry(why).or_default() += 1);
    json!({
        "shape": shape,
        "files": object.members().len(),
        "size_bytes": object.facts.size_bytes,
        "evidence": {
            "view": view,
            "processes_read": snapshot.processes.len(),
            "dead_creator_pid": object.creator,
            "custodians_of_other_workloads": orphan.custodians_of_other_workloads,
            "custodians_excluded": excluded,
            "content_checked": orphan.content.is_some(),
            "born": object.facts.born.rfc3339(),
            "age_seconds": snapshot.time.wall.since(object.facts.touched).as_secs(),
            "min_age_seconds": orphan.min_age.as_secs(),
            "kernel": if shape == "sysv" { "no_attachments" } else { "lease_granted" },
        },
    })
}
