//! Runs the collector's passes, in the mode that the config gives.
//!
//! The latest report says only whether a pass is worth its cost. A pass that removes anything reads
//! the node afresh, and takes from the agent nothing but what it has seen of each object.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::logging::Told;
use super::shared::Shared;
use crate::analysis::verdicts::Candidate;
use crate::analysis::{Amount, Analysis, Origin};
use crate::config::{Config, GcMode};
use crate::gc::{self, AuditLog, Collector, GcError, Outcome, Pass, Rights, Stage};
use crate::model::{HashSet, SegmentId, WallTime};
use crate::monitor::Monitor;
use crate::probe::ProbeChoice;
use crate::{paths, text};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Under pressure a pass does not wait for the interval, but it is still a whole scan.
const INTERVAL_UNDER_PRESSURE: Duration = Duration::from_secs(10);
const MOST_LINES_A_PASS: usize = 20;

type Failure = (Stage, String);

pub fn run(shared: &Shared, probe: ProbeChoice) -> Result<(), String> {
    let collector = Collector::until(shared.stopping.clone());
    let (announced, notes) = Default::default();
    let mut passes = Passes { shared, probe, collector, rights: Rights::own(), announced, notes };
    let mut failures = Told::default();
    let mut last: Option<(Instant, GcMode)> = None;
    let mut rest = Duration::ZERO;
    while shared.sleep_until(Instant::now() + rest) {
        let config = shared.config();
        rest = LOOK_EVERY.min(config.gc.interval.0);
        let Some(report) = shared.report() else { continue };
        let pressed = is_pressed(&report.analysis) && shared.health().collection.failure.is_none();
        let interval = config.gc.interval.0.min(if pressed { INTERVAL_UNDER_PRESSURE } else { Duration::MAX });
        if last.is_some_and(|(at, mode)| mode == config.gc.mode && at.elapsed() < interval) {
            continue;
        }
        let result = match config.gc.mode {
            GcMode::Off => Ok(()),
            GcMode::DryRun => {
                passes.dry_run(&report.analysis);
                Ok(())
            }
            GcMode::Enforce => passes.enforce(&report.analysis, &config),
        };
        last = Some((Instant::now(), config.gc.mode));
        if let Some((_, message)) = result.as_ref().err().filter(|(stage, _)| failures.is_news(*stage)) {
            tracing::error!("{message}");
        }
        let collection = &mut shared.health().collection;
        collection.passes += u64::from(config.gc.mode != GcMode::Off);
        collection.failure = result.err().map(|(stage, message)| {
            *collection.errors.entry(stage).or_default() += 1;
            message
        });
    }
    Ok(())
}

fn is_pressed(analysis: &Analysis) -> bool {
    analysis.ledger.verdicts.orphans.iter().any(|orphan| analysis.ledger.policy.is_for_pressure(orphan.rule))
}

struct Passes<'a> {
    shared: &'a Shared,
    probe: ProbeChoice,
    collector: Collector,
    rights: Rights,
    /// The orphans that a dry run has logged.
    announced: HashSet<(SegmentId, WallTime)>,
    notes: Told<()>,
}

impl Passes<'_> {
    fn dry_run(&mut self, analysis: &Analysis) {
        let key = |orphan: &Candidate| (orphan.object.id, orphan.object.facts.born);
        let orphans = &analysis.ledger.verdicts.orphans;
        let earlier = std::mem::replace(&mut self.announced, orphans.iter().map(key).collect());
        log_orphans("dry run: would remove", orphans.iter().filter(|orphan| !earlier.contains(&key(orphan))), analysis);
    }

    fn enforce(&mut self, latest: &Analysis, config: &Config) -> Result<(), Failure> {
        let rights = self.rights;
        // A fresh scan may know fewer names, so what a rule protects by name must be free in both.
        let candidates: HashSet<_> = latest.ledger.verdicts.candidates.iter().collect();
        let removable = |Candidate { object, .. }: &Candidate, _: &Analysis| {
            candidates.contains(&object.id) && rights.may_remove_objects_of(object.facts.uid)
        };
        if latest.ledger.verdicts.orphans.iter().any(|orphan| removable(orphan, latest)) || has_set_aside(latest) {
            let log = AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, "agent");
            let monitor = Monitor::new(config, self.probe, latest.ledger.sightings.clone());
            let mut monitor = monitor.map_err(|error| failure_of(error.into()))?;
            let pass = self.collector.collect(|| monitor.scan(), &log, removable).map_err(failure_of)?;
            self.count_removed(&pass);
            if let Some(note) = pass.unrestored.first().filter(|_| self.notes.is_news(())) {
                tracing::warn!("{note}");
            }
            pass.failure().map_or(Ok(()), Err)?;
        }
        rights.shortfall().map_or(Ok(()), |missing| Err((Stage::Permission, missing)))
    }

    fn count_removed(&self, pass: &Pass) {
        let removed = || pass.outcomes().filter(|(_, outcome)| **outcome == Outcome::Removed).map(|(orphan, _)| orphan);
        log_orphans("removed", removed(), &pass.analysis);
        let mut totals = self.shared.health().collection.removed.clone();
        for orphan in removed() {
            let producer = pass.analysis.ledger.catalogue.get(orphan.object.producer).name.clone();
            totals.entry(producer).or_default().add(orphan.object.facts.allocated_bytes);
        }
        self.shared.health().collection.removed = totals;
    }
}

/// Whether a collector was killed in the middle of a removal.
fn has_set_aside(analysis: &Analysis) -> bool {
    let inventory = &analysis.snapshot.inventory;
    let folders = inventory.listings.values().flat_map(|listing| listing.plain_folders.keys());
    inventory
        .segments
        .iter()
        .map(|segment| &segment.name)
        .chain(folders)
        .any(|name| gc::is_set_aside(name.root_entry()))
}

fn failure_of(error: GcError) -> Failure {
    (error.stage(), error.to_string())
}

/// A line for each mount, producer and owner, since one leak can be thousands of files.
fn log_orphans<'a>(verb: &str, orphans: impl Iterator<Item = &'a Candidate>, analysis: &Analysis) {
    let mut groups: BTreeMap<Origin, (Amount, &Candidate)> = BTreeMap::new();
    for orphan in orphans {
        groups.entry(orphan.origin()).or_insert((Amount::default(), orphan)).0.add(orphan.object.facts.allocated_bytes);
    }
    let (snapshot, ledger) = (&analysis.snapshot, &analysis.ledger);
    for (origin, (amount, first)) in groups.iter().take(MOST_LINES_A_PASS) {
        tracing::info!(
            "{verb} {} ({}){} of user {}{}, under {}: {}{}",
            text::counted(amount.count, &format!("{} orphan", ledger.catalogue.get(origin.producer).name)),
            text::bytes(amount.bytes),
            snapshot.mount(origin.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default(),
            snapshot.user(origin.uid),
            origin.workload.as_ref().map(|workload| format!(", left by {workload}")).unwrap_or_default(),
            ledger.policy.rule_name(first.rule),
            first.object.name.text(),
            if amount.count > 1 { " and others" } else { "" },
        );
    }
    let rest: u64 = groups.values().skip(MOST_LINES_A_PASS).map(|(amount, _)| amount.count).sum();
    if rest > 0 {
        tracing::info!("{verb} {} of other owners and mounts", text::counted(rest, "orphan"));
    }
}
