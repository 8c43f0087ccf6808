//! Runs the collector's passes, in the mode that the config gives.
//!
//! The latest report says only where a pass is worth its cost. A pass that removes anything lists
//! those mounts afresh, and reads the processes after that.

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
use crate::config::{Config, GcMode};
use crate::gc::{AuditLog, Capabilities, Collector, GcError, Outcome, Pass};
use crate::model::GcStage;
use crate::model::{HashSet, SegmentId, WallTime};
use crate::monitor::Monitor;
use crate::paths;
use crate::probe::{self, Depth, guard};

const POLL_EVERY: Duration = Duration::from_secs(1);

type Failure = (GcStage, String);

pub fn run(shared: &Shared, monitor: Monitor) -> Result<(), String> {
    let (collector, schedule) = (Collector::until(shared.stopping.clone()), Schedule::new());
    let (announced, notes, failures) = Default::default();
    let mut passes =
        Passes { shared, monitor, collector, schedule, capabilities: Capabilities::own(), announced, notes, failures };
    let (mut config, mut interval_began, mut rest) = (None::<Arc<Config>>, None::<Instant>, Duration::ZERO);
    while shared.sleep_until(Instant::now() + rest) {
        let current = shared.config();
        rest = POLL_EVERY.min(current.gc.interval.0);
        let Some(report) = shared.report() else { continue };
        if config.replace(current.clone()).is_none_or(|earlier| !Arc::ptr_eq(&earlier, &current)) {
            passes.monitor.reconfigure(&current);
            interval_began = None;
        }
        if current.gc.mode == GcMode::Enforce && passes.enforce(&report.analysis, &current) {
            rest = Duration::ZERO;
        }
        if interval_began.is_none_or(|began| began.elapsed() >= current.gc.interval.0) {
            interval_began = Some(Instant::now());
            passes.each_interval(&report.analysis, &current);
        }
    }
    Ok(())
}

struct Passes<'a> {
    shared: &'a Shared,
    monitor: Monitor,
    collector: Collector,
    schedule: Schedule,
    capabilities: Capabilities,
    /// The orphans that a dry run has logged.
    announced: HashSet<(SegmentId, WallTime)>,
    notes: LogOnce<()>,
    failures: LogOnce<GcStage>,
}

impl Passes<'_> {
    fn each_interval(&mut self, latest: &Analysis, config: &Config) {
        if config.gc.mode == GcMode::DryRun {
            let key = |orphan: &Candidate| (orphan.object.id, orphan.object.facts.born);
            let orphans = &latest.inventory.verdicts.orphans;
            let earlier = std::mem::replace(&mut self.announced, orphans.iter().map(key).collect());
            log_orphans(
                "dry run: would remove",
                orphans.iter().filter(|orphan| !earlier.contains(&key(orphan))),
                latest,
            );
        }
        // A failure stands until a pass succeeds, or there is nothing left to fail on.
        let has_work = !devices_with_work(latest, |orphan| self.capabilities.may_remove(&orphan.object)).is_empty();
        if config.gc.mode != GcMode::Enforce || !has_work || self.capabilities.missing(&config.gc).is_some() {
            self.conclude(Ok(()), config);
        }
        self.shared.health().collection.passes += u64::from(config.gc.mode != GcMode::Off);
    }

    /// Returns whether any mount was due.
    fn enforce(&mut self, latest: &Analysis, config: &Config) -> bool {
        let (capabilities, is_failing) = (self.capabilities, self.shared.health().collection.failure.is_some());
        let Some(batch) =
            self.schedule.next(latest, config, is_failing, |orphan| capabilities.may_remove(&orphan.object))
        else {
            return false;
        };
        let (began, before) = (probe::now().uptime, guard::cpu_spent());
        self.schedule.note(&batch.devices, None, false, began);
        let mut removed = 0;
        match self.collect(&batch, config, began) {
            Ok(None) => {}
            Ok(Some(pass)) => {
                removed = pass.total(&Outcome::Removed).count;
                self.record(&pass);
                self.conclude(pass.failure().map_or(Ok(()), Err), config);
            }
            Err(error) => self.conclude(Err((error.stage(), error.to_string())), config),
        }
        heap::release_unused();
        let cost = guard::cpu_spent() - before;
        let of_budget = self.schedule.charge(&batch, cost, removed, config, probe::now().uptime);
        self.monitor.scanner.charge_collection(cost, of_budget);
        true
    }

    /// `None` if a first look shows nothing to do.
    fn collect(&mut self, batch: &Batch, config: &Config, began: Duration) -> Result<Option<Pass>, GcError> {
        let capabilities = self.capabilities;
        let may_remove = |orphan: &Candidate| capabilities.may_remove(&orphan.object);
        let mut devices = batch.devices.clone();
        if !batch.has_known_work {
            let found = self.monitor.scan_for_orphans(&devices, Depth::Routine)?;
            self.schedule.note(&devices, Some(&found), false, began);
            devices = devices_with_work(&found, may_remove).into_iter().collect();
        }
        if devices.is_empty() {
            return Ok(None);
        }
        let log = AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, "agent");
        let scan = || self.monitor.scan_for_orphans(&devices, Depth::Thorough);
        // A rule that was added during the pass may protect what was found.
        let is_current = || std::ptr::eq(&*self.shared.config(), config);
        let pass = self.collector.collect(scan, &log, |orphan, _| may_remove(orphan) && is_current())?;
        let has_limit = pass.total(&Outcome::Deferred).count > 0;
        let is_unfinished = pass.analysis.inventory.verdicts.unexamined > 0 && !has_limit && pass.failure().is_none();
        self.schedule.note(&devices, Some(&pass.analysis), is_unfinished, began);
        Ok(Some(pass))
    }

    fn record(&mut self, pass: &Pass) {
        let removed = || pass.outcomes().filter(|(_, outcome)| **outcome == Outcome::Removed).map(|(orphan, _)| orphan);
        log_orphans("removed", removed(), &pass.analysis);
        if let Some(note) = pass.unrestored.first().filter(|_| self.notes.is_news(())) {
            tracing::warn!("{note}");
        }
        let mut totals = self.shared.health().collection.removed.clone();
        for orphan in removed() {
            let producer = pass.analysis.inventory.catalogue.get(orphan.object.producer).name.clone();
            totals.entry(producer).or_default().add(orphan.object.facts.allocated_bytes);
        }
        self.shared.health().collection.removed = totals;
    }

    fn conclude(&mut self, result: Result<(), Failure>, config: &Config) {
        let missing = self.capabilities.missing(&config.gc).filter(|_| config.gc.mode == GcMode::Enforce);
        let failure = result.err().or(missing.map(|missing| (GcStage::Permission, missing.problem())));
        match failure.as_ref().filter(|(stage, _)| self.failures.is_news(*stage)).map(|failure| (failure, missing)) {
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
