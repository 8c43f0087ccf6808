//! The thread that reads the limits once a second, and publishes a report if anything has changed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::heap;
use super::logging::LogOnce;
use super::shared::Shared;
use crate::analysis::Analysis;
use crate::analysis::top_processes::TopProcesses;
use crate::config::Config;
use crate::export::report::{AgentReport, OwnUsage};
use crate::incidents::{Detector, Incident, Recorder, Store};
use crate::model::{BlindSpot, Moment, Snapshot};
use crate::monitor::Monitor;
use crate::{paths, probe, text};

const TICK: Duration = Duration::from_secs(1);
/// Even a quiet node gets a new report this often, so that forecasts see time pass and small changes show.
const MAX_REPORT_AGE: Duration = Duration::from_millis(4500);
/// The minimum pause after a slow tick, so that the agent never runs without a break.
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// Short, so that the agent is ready as soon as the first inventory is.
const FIRST_INVENTORY_POLL: Duration = Duration::from_millis(10);
/// How often to retry saving incidents after a disk error.
const SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub fn run(shared: &Shared, mut monitor: Monitor) -> Result<(), String> {
    monitor.scanner.watch_limit_hits();
    let mut reporter = Reporter::new(shared);
    let mut errors = LogOnce::default();
    let mut due = Instant::now();
    while shared.sleep_until(due) {
        let Some(inventory) = shared.inventory() else {
            due = Instant::now() + FIRST_INVENTORY_POLL;
            continue;
        };
        let report = shared.report();
        let is_new_inventory =
            report.as_ref().is_none_or(|report| !Arc::ptr_eq(&report.analysis.inventory, &inventory.inventory));
        let is_old =
            report.as_ref().is_none_or(|report| probe::now().since(report.analysis.snapshot.time) >= MAX_REPORT_AGE);
        let reusable = report.filter(|report| reporter.may_reuse(report));
        let started = Instant::now();
        let result = monitor.read_limits(&inventory, reusable.as_ref().map(|report| &report.analysis));
        drop(reusable);
        tracing::debug!("reading the limits took {:.1?}", started.elapsed());
        match result {
            Ok(Some(analysis)) => {
                reporter.end_unchanged_period();
                reporter.report(analysis, &monitor, &shared.config());
            }
            Ok(None) if is_old => reporter.report(monitor.last_limits(&inventory), &monitor, &shared.config()),
            Ok(None) => reporter.note_unchanged(),
            Err(error) => {
                shared.health().errors.scan += 1;
                if errors.should_log(error.to_string()) {
                    tracing::error!("{error}; serving the last result until a scan succeeds");
                }
            }
        }
        if is_new_inventory {
            heap::release_unused();
        }
        due = (due + TICK).max(Instant::now() + MIN_PAUSE);
    }
    reporter.finish();
    Ok(())
}

/// Turns an analysis into a report. It adds what depends on earlier readings: forecasts, incidents and top processes.
struct Reporter<'a> {
    shared: &'a Shared,
    top_processes: TopProcesses,
    detector: Detector,
    recorder: Recorder,
    store: Store,
    incidents: Arc<[Arc<Incident>]>,
    blind_spots: LogOnce<BlindSpot>,
    /// The last reading that found no change since the latest report.
    unchanged_at: Option<Moment>,
}

impl<'a> Reporter<'a> {
    fn new(shared: &'a Shared) -> Self {
        let store = Store::open(paths::state_folder(), SAVE_RETRY_INTERVAL);
        Self {
            shared,
            top_processes: TopProcesses::default(),
            detector: Detector::default(),
            recorder: Recorder::new(store.clone()),
            incidents: store.all().into(),
            store,
            blind_spots: LogOnce::default(),
            unchanged_at: None,
        }
    }

    /// Whether `report` stays true for as long as the node does not change.
    fn may_reuse(&self, report: &AgentReport) -> bool {
        report.metrics_config == self.shared.config().metrics
            && report.limit_statuses.iter().all(|status| status.forecast.is_none())
            && !self.detector.has_pending()
    }

    fn note_unchanged(&mut self) {
        self.shared.health().unchanged_at = self.unchanged_at.insert(probe::now()).uptime;
    }

    /// Tells the forecaster for how long the latest report stayed true. A step would otherwise look like a slope.
    fn end_unchanged_period(&mut self) {
        if let Some((time, report)) = self.unchanged_at.zip(self.shared.report()) {
            let Analysis { snapshot, limits, inventory } = &report.analysis;
            let snapshot = Snapshot { time, limit_hits: Vec::new(), ..snapshot.clone() };
            self.shared.forecaster().observe(&snapshot, limits, &inventory.contents);
        }
    }

    fn report(&mut self, analysis: Analysis, monitor: &Monitor, config: &Config) {
        self.unchanged_at = None;
        let snapshot = &analysis.snapshot;
        let (limit_statuses, incidents) = {
            let mut forecaster = self.shared.forecaster();
            let limit_statuses = forecaster.observe(snapshot, &analysis.limits, &analysis.inventory.contents);
            let incidents = self.detector.observe(snapshot, &limit_statuses, &forecaster);
            (limit_statuses, incidents)
        };
        // On a slow disk, the stored incidents may load after the first reports.
        if self.recorder.record(incidents, snapshot) || self.incidents.is_empty() {
            self.incidents = self.store.all().into();
        }
        self.shared.health().errors.incidents = self.store.errors();
        if self.shared.report().is_none() {
            tracing::info!("{}", ready_message(snapshot, config));
        }
        for (spot, count) in snapshot.blind_spots.iter() {
            if spot != BlindSpot::PendingProcesses && self.blind_spots.should_log(spot) {
                tracing::warn!("not visible: {}", spot.describe(count));
            }
        }
        self.shared.publish(AgentReport {
            top_processes: self.top_processes.update(&analysis, config.metrics.max_processes),
            analysis,
            limit_statuses,
            metrics_config: config.metrics,
            incident_counts: self.recorder.counts().clone(),
            incidents: self.incidents.clone(),
            scan_cost: monitor.scanner.cost(),
            own_usage: own_usage(),
        });
    }

    fn finish(mut self) {
        if let Some(report) = self.shared.report() {
            let incidents = self.detector.finish(&report.analysis.snapshot, &self.shared.forecaster());
            self.recorder.record(incidents, &report.analysis.snapshot);
        }
        self.store.settle();
    }
}

fn ready_message(snapshot: &Snapshot, config: &Config) -> String {
    format!(
        "ready: {}, {} and {}, read through {} ({}); gc.mode is {}",
        text::counted(snapshot.mounts.len() as u64, "mount"),
        text::counted(snapshot.inventory.segments.len() as u64, "segment"),
        text::counted(snapshot.processes.len() as u64, "process"),
        snapshot.probe.kind.as_str(),
        snapshot.probe.reason,
        config.gc.mode,
    )
}

fn own_usage() -> OwnUsage {
    let own = procfs::process::Process::myself().ok();
    OwnUsage {
        cpu: clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default(),
        resident_bytes: own.as_ref().and_then(|own| Some(own.statm().ok()?.resident * procfs::page_size())),
        open_fds: own.and_then(|own| Some(own.fd_count().ok()? as u64)),
    }
}
