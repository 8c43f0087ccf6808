//! The watcher: samples a job's processes, scans its output, and reports warnings and errors.

mod budget;
mod clients;
mod discovery;
mod evidence;
mod holdings;
mod job_files;
mod kept_tensors;
mod leftovers;
mod mount;
mod output;
mod peak;
mod process;
mod process_peaks;
mod rescued;
mod rise;
mod sampler;
mod shared_limits;
mod source;
mod tree;
mod without_watcher;
mod worker_memory;
mod workers;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use budget::{Budget, timed};
pub use clients::Client;
use output::OutputReader;
use sampler::{NEAR, Sampler};
pub use without_watcher::report_without_watcher;

use super::holders::HolderSearch;
use super::launch::{Event, Progress, WatcherContext, wait_for};
use super::rescue::Changes;
use super::{JobState, Peaks, RunReport};
use crate::diagnosis::{self, Evidence, Finding, JobLimit, JobStatus, Log, UserSettings, sizing};
use crate::model::{Cause, FileLookup, Place, Segment};
use crate::probe::{self, host};

/// PyTorch needs seconds to exit. A job that still runs this long after an error has either hung or recovered.
const EXIT_GRACE: Duration = Duration::from_secs(5);
/// If the job prints less than this after a diagnosis, the diagnosis is still on the screen.
const SCREENFUL_BYTES: usize = 1000;
/// The usage ratio at which each limit gets a warning. Healthy jobs routinely use most of their memory.
const WARNING_RATIOS: [(JobLimit, f64); 8] = [
    (JobLimit::OpenFds, NEAR),
    (JobLimit::Mappings, NEAR),
    (JobLimit::ShmBytes, NEAR),
    (JobLimit::ShmInodes, NEAR),
    (JobLimit::CgroupMemory, 0.9),
    (JobLimit::NodeMemory, 0.95),
    (JobLimit::SystemFds, 0.9),
    (JobLimit::ShmQuota, NEAR),
];

/// A job that used less of /dev/shm than this beside a client, such as `docker`, did its work elsewhere.
const MIN_LOCAL_BYTES: u64 = 1 << 20;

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
    pub command_line: &'a str,
    pub holder_search: Option<&'a HolderSearch>,
    pub rescue: Option<&'a Changes>,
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
    warnings: Vec<(JobLimit, Finding)>,
}

/// Watches until the job ends or the supervisor is gone.
pub fn watch(context: WatcherContext, options: WatchOptions) {
    let mut watcher = Watcher {
        sampler: Sampler::new(nix::unistd::getppid().as_raw() as u32, options.settings.catalogue.clone()),
        options,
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
    watcher.sampler.tree.source.add(watcher.options.command_line, std::process::id());
    watcher.sampler.wait_for_file_clock();
    let mut passed_on = watcher.sampler.shared_limits.memory_record();
    context.link.send(Progress::Measured(passed_on));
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
        let memory = watcher.sampler.shared_limits.memory_record();
        if std::mem::replace(&mut passed_on, memory) != memory {
            context.link.send(Progress::Measured(memory));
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
        self.warn();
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

    /// The client that runs the job elsewhere, if there is one. The measurements here are then not the job's.
    fn client(&self) -> Option<Client> {
        Client::find(self.options.command_line).or_else(|| self.descendant_client())
    }

    fn descendant_client(&self) -> Option<Client> {
        let Sampler { tree, mounts, started, .. } = &self.sampler;
        let is_near = |limit| self.sampler.trackers(limit).iter().any(|tracker| tracker.ratio() >= NEAR);
        // A job may also call `ssh` or `docker` to set something up, and then run here.
        let (_, client, _) = tree.client.as_ref().filter(|(_, _, seen)| {
            seen.elapsed() < probe::now().wall.since(*started) / 2 + Duration::from_secs(1)
                && mounts.iter().all(|shm| shm.share.peak() < MIN_LOCAL_BYTES)
                && ![JobLimit::OpenFds, JobLimit::Mappings].into_iter().any(is_near)
        })?;
        Some(client.clone())
    }

    fn is_local(&self) -> bool {
        self.client().is_none()
    }

    /// The job's output, with what its source adds.
    fn log(&self) -> Log {
        let mut log = self.output.log();
        log.add_source(self.sampler.tree.source.as_log(), !self.is_local());
        log
    }

    fn warn(&mut self) {
        for (limit, threshold) in WARNING_RATIOS {
            let near = self.sampler.trackers(limit).into_iter().find(|tracker| tracker.ratio() >= threshold).copied();
            let is_new = self.warnings.iter().all(|(warned, _)| *warned != limit);
            let Some(tracker) = near.filter(|_| is_new && self.is_local()) else { continue };
            self.sampler.gather_evidence();
            // Read the latest output first, so that a job that has already failed gets no warning.
            self.output.catch_up();
            let log = self.log();
            let evidence = self.evidence(&log, &self.sampler.list_files(), JobStatus::Running);
            let mut finding = diagnosis::near_limit_warning(limit, &log, &evidence);
            if let Some((rate, usage)) = tracker.steady_rate().zip(tracker.peak) {
                let growth = diagnosis::describe_growth(limit.resource(), usage, rate);
                finding.evidence.insert(finding.evidence.len().min(1), growth);
            }
            self.react_to(&log);
            if self.diagnosis_due.is_none() && !self.printed_causes.contains(&finding.cause) {
                self.announce(WatchEvent::Warning(&finding));
            }
            self.warnings.push((limit, finding));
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

    fn evidence(&mut self, log: &Log, files: &(Vec<Segment>, Vec<Segment>), status: JobStatus) -> Evidence {
        let mut settings = self.options.settings.clone();
        if let Some(Client { place, .. }) = self.client() {
            settings.place = settings.place.or(Some(place).filter(|place| *place != Place::Unknown));
            return Evidence { settings, ..Evidence::default() };
        }
        self.look_up_new_names(log);
        evidence::build(&self.sampler, log, &self.named_files, files, status, settings)
    }

    fn report(&mut self, status: JobStatus) -> RunReport {
        let duration = probe::now().wall.since(self.sampler.started);
        self.output.catch_up();
        let (log, files) = (self.log(), self.sampler.list_files());
        let evidence = self.evidence(&log, &files, status);
        let job_shm_bytes = evidence.usage().shm_bytes.and(self.sampler.main_mount()).map(|shm| shm.share.peak());

        let mut report = RunReport::from_status(status);
        report.duration_seconds = Some(duration.as_secs_f64());
        (report.watched_throughout, report.output_skipped) = (true, self.output.has_skipped);
        report.unread_output.clone_from(&self.unread_output);
        // Symptoms and warnings alone get no diagnosis: a job that succeeds, such as a test suite, may print many.
        if report.state == JobState::Failed || log.has_error() {
            report.diagnosis = diagnosis::diagnose(&log, &evidence);
        }
        report.warnings.near_limit = self.warnings.iter().map(|(_, finding)| finding.clone()).collect();
        if status != JobStatus::Running && report.diagnosis.findings.is_empty() {
            report.warnings.growth = diagnosis::growth_warnings(&log, &evidence);
        }
        // If the command itself is a client, its notice was printed before the job started.
        if Client::find(self.options.command_line).is_none() {
            report.diagnosis.notes.extend(self.descendant_client().map(|client| client.notice()));
        }
        report.holders = self.options.holder_search.and_then(HolderSearch::result);
        report.rescue = self.options.rescue.cloned();
        report.peaks = Peaks::new(&evidence, job_shm_bytes, self.sampler.tree.peak_processes);
        let keeps_tensors = evidence.growth.tensors.is_some() && !report.warnings.growth.is_empty();
        // A job that keeps its batches needs more the longer it runs.
        if report.state == JobState::Succeeded && !log.has_error() && !keeps_tensors {
            let rescued = evidence.rescued_bytes().unwrap_or(0);
            report.shm_size_needed_bytes =
                job_shm_bytes.map(|bytes| sizing::shm_size_for_peak(bytes.saturating_add(rescued)));
        }
        if status != JobStatus::Running && self.is_local() {
            report.left_behind = Some(leftovers::left_behind(files.0, &self.sampler.tree, &self.sampler.catalogue));
        }
        report
    }
}
