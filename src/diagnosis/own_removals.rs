//! Explains an error about a file that shmwarden itself removed.

use std::time::Duration;

use super::evidence::Evidence;
use super::finding::{Fix, Language};
use super::incident_matching::{JobLocation, LogOrigin};
use super::log::LogMatch;
use crate::model::Removal;
use crate::producers::torch_name::is_generated;
use crate::text;

/// The record is written after a whole batch of removals, so it can be later than the job's error.
const MAX_RECORD_DELAY: Duration = Duration::from_secs(10);
/// A fixed name is created again and again. An older removal of it was probably of an earlier file.
const MAX_AGE_FOR_FIXED_NAME: Duration = Duration::from_secs(24 * 3600);

pub const SUMMARY: &str = "shmwarden removed the file as an orphan, and the job needed it afterwards.";

/// Keeps the removals that can have caused the log's errors, newest first. `removals` have names from the log.
pub fn match_removals(mut removals: Vec<Removal>, origin: LogOrigin, location: JobLocation) -> Vec<Removal> {
    let is_jobs_mount = |removal: &Removal| match (location.named, location.shm) {
        (Some(name), _) => removal.workload.as_ref().is_some_and(|workload| name.matches(workload)),
        // Seen from inside a container, the container's /dev/shm has the same id as the host's.
        (None, Some(shm)) => {
            removal.id().map_or(removal.mount.as_deref() == Some(&shm.id), |id| id.device == shm.device)
        }
        (None, None) => false,
    };
    removals.retain(|removal| {
        let is_recent = origin.last_written.since(removal.time) <= MAX_AGE_FOR_FIXED_NAME;
        removal.time.since(origin.last_written) <= MAX_RECORD_DELAY
            && (is_generated(&removal.name) || is_recent && is_jobs_mount(removal))
    });
    removals.sort_by_key(|removal| std::cmp::Reverse(removal.time));
    removals
}

/// The latest removal of a file that these errors name.
pub fn find<'a>(matches: &[&LogMatch], evidence: &'a Evidence) -> Option<&'a Removal> {
    let names = || matches.iter().flat_map(|found| &found.names);
    // A file that is older than the removal and still exists is a namesake in another mount.
    let survived = |removal: &Removal| evidence.file(&removal.name).is_some_and(|file| file.born < removal.time);
    evidence.removals.iter().find(|removal| names().any(|name| removal.covers(name)) && !survived(removal))
}

pub fn describe(removal: &Removal) -> String {
    format!(
        "The audit log shows that {} removed {}{} ({}, user {}) at {}, under {}. A removal is final.",
        if removal.by == Removal::BY_AGENT { "shmwarden's agent" } else { "the command `shmwarden gc`" },
        removal.name,
        removal.mount.as_ref().map(|mount| format!(" from {mount}")).unwrap_or_default(),
        text::bytes(removal.allocated_bytes),
        removal.user,
        removal.time.rfc3339(),
        removal.rule,
    )
}

pub fn fixes(removal: &Removal) -> Vec<Fix> {
    let rule = format!("[[gc.rules]]\naction = \"protect\"\nproducer = {:?}\nuser = {}", removal.producer, removal.uid);
    vec![
        Fix::new("protect_rule", "To keep such files, put this rule before the other rules in shmwarden's config")
            .paste(Language::Config, rule)
            .by_admin(),
        Fix::new(
            "hold_open",
            "Or keep the file open or mapped for as long as the job needs it; a held file is never removed",
        ),
        Fix::new("gc_history", "See what else was removed")
            .shell(format!("shmwarden gc --history --user {}", removal.uid)),
    ]
}
