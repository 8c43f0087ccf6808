//! The watcher: samples a job's processes, scans its output, and reports warnings and errors.

mod budget;
mod evidence;
mod holdings;
mod leftovers;
mod mount;
mod output;
mod peak;
mod process;
mod sampler;
mod shared_limits;
mod tree;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use budget::{Budget, timed};
use output::OutputReader;
use sampler::{NEAR, Sampler};

use super::launch::{Event, Progress, WatcherContext, wait_for};
use super::{JobState, Peaks, RunReport};
use crate::diagnosis::{self, Evidence, Finding, JobStatus, Log, UserSettings, sizing};
use crate::model::{Cause, FileLookup, Resource, Segment};
use crate::probe::{self, host};
use crate::producers::Catalogue;

/// PyTorch needs seconds to exit. A job that still runs this long after an error has either hung or recovered.
const EXIT_GRACE: Duration = Duration::from_secs(5);
/// If the job prints less than this after a diagnosis, the diagnosis is still on the screen.
const SCREENFUL_BYTES: usize = 1000;
/// The usage ratio at which each limit gets a warning. Healthy jobs routinely use most of their memory.
const WARNING_RATIOS: [(Resource, f64); 7] = [
    (Resource::OpenFds, NEAR),
    (Resource::Mappings, NEAR),
    (Resource::ShmBytes, NEAR),
    (Resource::ShmInodes, NEAR),
    (Resource::CgroupMemory, 0.9),
    (Resource::NodeMemory, 0.95),
    (Resource::SystemFds, 0.9),
];

pub enum WatchEvent<'a> {
    Warning(&'a Finding),
    /// The job has printed an error and still runs.
    Error(&'a RunReport),
    /// The job has closed its standard error, and the watcher is about to close it too.
    StderrClosed,
    Ended {
        report: &'a RunReport,
        /// The report's diagnosis was printed earlier, and is still on the screen.
        just_printed: bool,
        /// Whether standard output and standard error may have stopped in the middle of a line.
        mid_line: [bool; 2],
    },
}

pub struct WatchOptions<'a> {
    pub settings: UserSettings,
    /// False for a command such as `ssh`, which runs the job elsewhere. Measurements are then not used.
    pub job_is_local: bool,
    /// Returns the message to write to standard error.
    pub on_event: &'a dyn Fn(WatchEvent) -> Vec<u8>,
}

struct Watcher<'a> {
    options: WatchOptions<'a>,
    sampler: Sampler,
    output: OutputReader<'a>,
    unread_output: Vec<&'static str>,
    /// For scanning output. Bounds the cost of a job that prints very fast.
    scan_budget: Budget,
    /// For an extra sample when the job prints, because the output may be a fatal error.
    reaction_budget: Budget,
    has_unchecked_output: bool,
    /// How many kinds of error and symptom the job has printed.
    match_count: usize,
    /// The files that the job's errors name, as they were just after the error. A custodian or an exit
    /// handler may remove them before the job ends.
    named_files: FileLookup,
    diagnosis_due: Option<Instant>,
    printed_causes: Vec<Cause>,
    warnings: Vec<(Resource, Finding)>,
}

/// Watches until the job ends or the supervisor is gone.
pub fn watch(context: WatcherContext, catalogue: Catalogue, options: WatchOptions) {
    let mut watcher = Watcher {
        options,
        sampler: Sampler::new(nix::unistd::getppid().as_raw() as u32, catalogue),
        output: OutputReader::new(context.taps),
        unread_output: context.unread_output,
        scan_budget: Budget::new(0.05, Duration::from_secs(2)),
        reaction_budget: Budget::new(0.005, Duration::from_millis(50)),
        has_unchecked_output: false,
        match_count: 0,
        named_files: FileLookup::default(),
        diagnosis_due: None,
        printed_causes: Vec::new(),
        warnings: Vec::new(),
    };
    watcher.sampler.wait_for_file_clock();
    context.link.send(Progress::Ready);
    // Until the first event, which follows the exec, the job is still a copy of the supervisor.
    let Some(Event::Started(job)) = context.link.wait() else { return };
    watcher.sampler.tree.add(job, Instant::now());
    let mut job_is_running = true;
    loop {
        let mut sources = vec![context.link.as_fd()];
        if watcher.scan_budget.has_credit() || !job_is_running {
            sources.extend(watcher.output.sources());
        }
        wait_for(&sources, job_is_running.then(|| watcher.timeout()));
        match context.link.receive(Duration::ZERO) {
            Ok(Some(Event::JobExited)) => {
                job_is_running = false;
                watcher.sampler.gather_evidence();
            }
            Ok(Some(Event::Ended(exit))) => {
                watcher.report_end(exit.into());
                return context.link.send(Progress::Reported);
            }
            Ok(Some(Event::OutputSkipped)) => watcher.output.has_skipped = true,
            Ok(Some(Event::StderrStalled)) => watcher.output.stderr_is_stalled = true,
            Ok(Some(Event::StderrClosed)) => {
                watcher.announce(WatchEvent::StderrClosed);
                super::launch::close([], &[2]);
            }
            Ok(_) if job_is_running => watcher.step(),
            // The job has ended, so reading without a budget cannot slow it.
            Ok(_) => watcher.output.catch_up(),
            Err(_) => return,
        }
    }
}

impl Watcher<'_> {
    fn timeout(&self) -> Duration {
        let until_sample = self.sampler.next_sample - Instant::now();
        if self.output.is_behind() { until_sample.min(self.scan_budget.wait()) } else { until_sample }
    }

    fn announce(&mut self, event: WatchEvent) {
        self.output.print((self.options.on_event)(event));
    }

    fn step(&mut self) {
        if self.scan_budget.has_credit() && self.scan_budget.spend(|| self.output.fetch()) {
            if self.reaction_budget.has_credit() {
                self.reaction_budget.spend(|| self.sampler.sample(true));
            }
            self.scan_budget.spend(|| self.output.scan());
            self.has_unchecked_output = true;
        }
        if self.has_unchecked_output && self.reaction_budget.has_credit() {
            let (log, cost) = timed(|| self.output.log());
            self.reaction_budget.charge(cost);
            self.react_to(&log);
        }
        self.sampler.tick();
        if self.options.job_is_local {
            self.warn();
        }
        if self.diagnosis_due.take_if(|due| *due <= Instant::now()).is_some() {
            self.report_error();
        }
    }

    /// Gathers evidence when a new kind of error appears. The kinds are few, so the cost is bounded.
    fn react_to(&mut self, log: &Log) {
        self.has_unchecked_output = false;
        if std::mem::replace(&mut self.match_count, log.matches.len()) == log.matches.len() {
            return;
        }
        self.look_up_new_names(log);
        self.sampler.gather_evidence();
        if log.has_error() {
            self.diagnosis_due.get_or_insert(Instant::now() + EXIT_GRACE);
        }
    }

    fn look_up_new_names(&mut self, log: &Log) {
        let found = host::look_up_files(log.names().into_iter().filter(|name| !self.named_files.contains(name)));
        self.named_files.present.extend(found.present);
        self.named_files.absent.extend(found.absent);
    }

    fn warn(&mut self) {
        for (resource, threshold) in WARNING_RATIOS {
            let near =
                self.sampler.trackers(resource).into_iter().find(|tracker| tracker.ratio() >= threshold).copied();
            let Some(tracker) = near.filter(|_| self.warnings.iter().all(|(warned, _)| *warned != resource)) else {
                continue;
            };
            self.sampler.gather_evidence();
            let evidence = self.evidence(&Log::default(), &[], JobStatus::Running);
            let mut finding = diagnosis::near_limit_warning(resource, &evidence);
            if let Some((rate, usage)) = tracker.steady_rate().zip(tracker.peak) {
                finding.evidence.push(diagnosis::describe_growth(resource, usage, rate));
            }
            // Read the latest output first, so that a job that has already failed gets no warning.
            self.output.catch_up();
            let log = self.output.log();
            self.react_to(&log);
            if self.diagnosis_due.is_none() && !self.printed_causes.contains(&finding.cause) {
                self.announce(WatchEvent::Warning(&finding));
            }
            self.warnings.push((resource, finding));
        }
    }

    fn report_error(&mut self) {
        self.sampler.gather_evidence();
        let report = self.report(JobStatus::Running);
        if let Some(first) =
            report.diagnosis.findings.first().filter(|first| !self.printed_causes.contains(&first.cause))
        {
            self.printed_causes.push(first.cause);
            self.announce(WatchEvent::Error(&report));
        }
    }

    fn report_end(&mut self, status: JobStatus) {
        self.sampler.take_last_sample();
        let report = self.report(status);
        let just_printed = self.output.bytes_since_message < SCREENFUL_BYTES
            && report.diagnosis.findings.first().is_some_and(|first| self.printed_causes.last() == Some(&first.cause));
        let mid_line = self.output.mid_line();
        self.announce(WatchEvent::Ended { report: &report, just_printed, mid_line });
    }

    fn evidence(&mut self, log: &Log, new_files: &[Segment], status: JobStatus) -> Evidence {
        let settings = self.options.settings.clone();
        if !self.options.job_is_local {
            return Evidence { settings, ..Evidence::default() };
        }
        self.look_up_new_names(log);
        evidence::build(&self.sampler, log, &self.named_files, new_files, status, settings)
    }

    fn report(&mut self, status: JobStatus) -> RunReport {
        let duration = probe::now().wall.since(self.sampler.started);
        self.output.catch_up();
        let log = self.output.log();
        let Sampler { started, tree, catalogue, .. } = &self.sampler;
        let list = |shm: &mount::WatchedMount| leftovers::new_files(&shm.mount, *started, tree, catalogue);
        let new_files = self.sampler.main_mount().map(list).unwrap_or_default();
        let evidence = self.evidence(&log, &new_files, status);
        let job_shm_bytes = evidence.usage().shm_bytes.and(self.sampler.main_mount()).map(|shm| shm.share.peak());

        let mut report = RunReport::from_status(status);
        report.duration_seconds = Some(duration.as_secs_f64());
        (report.watched_throughout, report.output_skipped) = (true, self.output.has_skipped);
        report.unread_output.clone_from(&self.unread_output);
        // Symptoms and warnings alone get no diagnosis: a job that succeeds, such as a test suite, may print many.
        if report.state == JobState::Failed || log.has_error() {
            report.diagnosis = diagnosis::diagnose(&log, &evidence);
        }
        report.warnings = self.warnings.iter().map(|(_, finding)| finding.clone()).collect();
        report.peaks = Peaks::new(&evidence, job_shm_bytes, self.sampler.tree.peak_processes);
        if report.state == JobState::Succeeded && !log.has_error() {
            report.shm_size_needed_bytes = job_shm_bytes.map(sizing::shm_size_for_peak);
        }
        if status != JobStatus::Running && self.options.job_is_local {
            report.left_behind = Some(leftovers::left_behind(new_files, &self.sampler.tree, &self.sampler.catalogue));
        }
        report
    }
}
