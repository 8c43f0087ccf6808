//! The agent's collector thread: runs passes in the mode that `gc.mode` sets.
//!
//! The latest report only selects the mounts that are worth a pass. A pass that removes anything lists those mounts
//! again, and reads the processes after that.

mod log;
mod schedule;

use std::sync::Arc;
use std::time::{Duration, Instant};

use log::log_orphans;
use schedule::{Batch, Schedule, devices_with_work};

use super::heap;
use super::logging::LogOnce;
use super::shared::Shared;
use crate::analysis::Analysis;
use crate::analysis::verdicts::Candidate;
use crate::config::{Config, Mode};
use crate::gc::{AuditFollower, AuditLog, Capabilities, Chunk, Collector, GcError, Outcome, Pass};
use crate::model::{GcStage, HashSet, Removal, SegmentId, WallTime};
use crate::monitor::Monitor;
use crate::paths;
use crate::probe::{self, Depth, timeout_runner};

/// How often the thread checks for a new config and for mounts that are due.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

type Failure = (GcStage, String);

pub fn run(shared: &Shared, monitor: Monitor) -> Result<(), String> {
    let (collector, schedule) = (Collector::with_stop_flag(shared.stopping.clone()), Schedule::new());
    let (logged_orphans, restore_warnings, failures) = Default::default();
    let mut passes = Passes {
        shared,
        monitor,
        collector,
        schedule,
        capabilities: Capabilities::own(),
        logged_orphans,
        restore_warnings,
        failures,
    };
    let (mut config, mut interval_began, mut pause) = (None::<Arc<Config>>, None::<Instant>, Duration::ZERO);
    let mut audit_log = AuditFollower::at_end(&paths::state_folder());
    while shared.sleep_until(Instant::now() + pause) {
        count_changes_by_commands(shared, &mut audit_log);
        let current = shared.config();
        pause = POLL_INTERVAL.min(current.gc.interval.0);
        let Some(report) = shared.report() else { continue };
        if config.replace(current.clone()).is_none_or(|earlier| !Arc::ptr_eq(&earlier, &current)) {
            passes.monitor.reconfigure(&current);
            interval_began = None;
        }
        if current.gc.mode == Mode::Enforce && passes.enforce(&report.analysis, &current) {
            pause = Duration::ZERO;
        }
        if interval_began.is_none_or(|began| began.elapsed() >= current.gc.interval.0) {
            interval_began = Some(Instant::now());
            passes.each_interval(&report.analysis, &current);
        }
    }
    Ok(())
}

/// Counts what `gc --apply` has removed, as in a Slurm epilog, and what `grow` has enlarged. The agent may never have
/// seen those objects.
fn count_changes_by_commands(shared: &Shared, audit_log: &mut AuditFollower) {
    while let Some(Chunk { mut removals, grown }) = audit_log.next_chunk() {
        grown.into_iter().for_each(|relief| shared.record_relief(relief));
        removals.retain(|removal| removal.by == Removal::BY_COMMAND);
        let now = probe::now().uptime;
        shared.update_ledger(|ledger| removals.iter().for_each(|removal| ledger.observe_removal(removal, now)));
        let totals = &mut shared.health().collection.removed;
        removals
            .into_iter()
            .for_each(|removal| totals.entry(removal.producer).or_default().add(removal.allocated_bytes));
    }
}

struct Passes<'a> {
    shared: &'a Shared,
    monitor: Monitor,
    collector: Collector,
    schedule: Schedule,
    capabilities: Capabilities,
    /// The orphans that a dry run has logged.
    logged_orphans: HashSet<(SegmentId, WallTime)>,
    restore_warnings: LogOnce<()>,
    failures: LogOnce<GcStage>,
}

impl Passes<'_> {
    /// Runs once per `gc.interval`: logs a dry run's new orphans, updates the failure state and counts a pass.
    fn each_interval(&mut self, latest: &Analysis, config: &Config) {
        if config.gc.mode == Mode::DryRun {
            let key = |orphan: &Candidate| (orphan.object.id, orphan.object.facts.born);
            let orphans = &latest.inventory.verdicts.orphans;
            let earlier = std::mem::replace(&mut self.logged_orphans, orphans.iter().map(key).collect());
            log_orphans(
                "dry run: would remove",
                orphans.iter().filter(|orphan| !earlier.contains(&key(orphan))),
                latest,
            );
        }
        // A failure is reported until a pass succeeds, or until there is nothing left to remove.
        let has_work = !devices_with_work(latest, |orphan| self.capabilities.may_remove(&orphan.object)).is_empty();
        if config.gc.mode != Mode::Enforce || !has_work || self.capabilities.missing(&config.gc).is_some() {
            self.report_result(Ok(()), config);
        }
        self.shared.health().collection.passes += u64::from(config.gc.mode != Mode::Off);
    }

    /// Runs a pass on the next batch of mounts. Returns whether any mount was due.
    fn enforce(&mut self, latest: &Analysis, config: &Config) -> bool {
        let (capabilities, is_failing) = (self.capabilities, self.shared.health().collection.failure.is_some());
        let Some(batch) =
            self.schedule.next(latest, config, is_failing, |orphan| capabilities.may_remove(&orphan.object))
        else {
            return false;
        };
        let (began, before) = (probe::now().uptime, timeout_runner::cpu_spent());
        self.schedule.record_scan(&batch.devices, None, false, began);
        let mut removed = 0;
        match self.collect(&batch, config, began) {
            Ok(None) => {}
            Ok(Some(pass)) => {
                removed = pass.total(&Outcome::Removed).count;
                self.record_removals(&pass);
                self.report_result(pass.failure().map_or(Ok(()), Err), config);
            }
            Err(error) => self.report_result(Err((error.stage(), error.to_string())), config),
        }
        heap::release_unused();
        let cost = timeout_runner::cpu_spent() - before;
        let charged = self.schedule.charge(&batch, cost, removed, config, probe::now().uptime);
        self.monitor.scanner.charge_collection(cost, charged);
        true
    }

    /// Removes the batch's orphans. Returns `None` if a routine scan finds nothing to remove.
    fn collect(&mut self, batch: &Batch, config: &Config, began: Duration) -> Result<Option<Pass>, GcError> {
        let capabilities = self.capabilities;
        let may_remove = |orphan: &Candidate| capabilities.may_remove(&orphan.object);
        let mut devices = batch.devices.clone();
        if !batch.has_known_work {
            let found = self.monitor.scan_for_orphans(&devices, Depth::Routine)?;
            self.schedule.record_scan(&devices, Some(&found), false, began);
            devices = devices_with_work(&found, may_remove).into_iter().collect();
        }
        if devices.is_empty() {
            return Ok(None);
        }
        let log = AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, Removal::BY_AGENT);
        let scan = || self.monitor.scan_for_orphans(&devices, Depth::Thorough);
        // Stop if the config is reloaded during the pass: a new rule may protect these orphans.
        let is_current = || std::ptr::eq(&*self.shared.config(), config);
        let pass = self.collector.collect(scan, &log, |orphan, _| may_remove(orphan) && is_current())?;
        let was_limited = pass.total(&Outcome::Deferred).count > 0;
        let is_unfinished = pass.analysis.inventory.verdicts.unchecked > 0 && !was_limited && pass.failure().is_none();
        self.schedule.record_scan(&devices, Some(&pass.analysis), is_unfinished, began);
        Ok(Some(pass))
    }

    fn record_removals(&mut self, pass: &Pass) {
        let removed = || pass.outcomes().filter(|(_, outcome)| **outcome == Outcome::Removed).map(|(orphan, _)| orphan);
        self.shared.update_ledger(|ledger| ledger.observe_orphans(&pass.analysis));
        log_orphans("removed", removed(), &pass.analysis);
        if let Some(note) = pass.unrestored.first().filter(|_| self.restore_warnings.should_log(())) {
            tracing::warn!("{note}");
        }
        let mut totals = self.shared.health().collection.removed.clone();
        for orphan in removed() {
            let producer = pass.analysis.inventory.catalogue.get(orphan.object.producer).name.clone();
            totals.entry(producer).or_default().add(orphan.object.facts.allocated_bytes);
        }
        self.shared.health().collection.removed = totals;
    }

    fn report_result(&mut self, result: Result<(), Failure>, config: &Config) {
        let missing = self.capabilities.missing(&config.gc).filter(|_| config.gc.mode == Mode::Enforce);
        let failure = result.err().or(missing.map(|missing| (GcStage::Permission, missing.problem())));
        match failure.as_ref().filter(|(stage, _)| self.failures.should_log(*stage)).map(|failure| (failure, missing)) {
            Some(((GcStage::Permission, message), Some(missing))) => {
                tracing::error!("{message}; under systemd, run: {}", missing.command());
            }
            Some(((_, message), _)) => tracing::error!("{message}"),
            None => {}
        }
        let collection = &mut self.shared.health().collection;
        collection.failure = failure.map(|(stage, message)| {
            *collection.errors.entry(stage).or_default() += 1;
            message
        });
    }
}
