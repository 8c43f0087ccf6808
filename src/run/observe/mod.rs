//! The watcher: follows a job's processes and output, and speaks when there is something to say.

mod budget;
mod climb;
mod evidence;
mod holdings;
mod leftovers;
mod member;
mod memory;
mod output;
mod sampler;
mod shm;
mod tree;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use budget::{Budget, timed};
use evidence::NamedFiles;
use output::Output;
use sampler::{NEAR, Sampler};

use super::launch::{Event, Progress, WatcherContext, wait_for};
use super::{Peaks, Report, State};
use crate::diagnosis::{self, Finding, JobStatus, Log, Measured, machine, sizing};
use crate::forecast::Forecast;
use crate::model::{Cause, Resource, Segment};
use crate::producers::Catalogue;
use crate::{probe, text};

/// A job that prints an error and is still there after this long has hung, or carries on.
const DYING_TIME: Duration = Duration::from_secs(5);
/// With less output than this after a diagnosis, it is still on the screen when the job ends.
const SCREENFUL: usize = 1000;
/// The usage ratio at which each limit is warned of. Memory is routinely run fuller than the rest.
const WARNINGS: [(Resource, f64); 7] = [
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
    Error(&'a Report),
    /// The job has closed its standard error, and the watcher is about to close it too.
    StderrClosed,
    /// With `just_told`, its diagnosis is the one that was printed last.
    Ended {
        report: &'a Report,
        just_told: bool,
        /// Whether standard output and standard error may have stopped in the middle of a line.
        mid_line: [bool; 2],
    },
}

/// Whoever started the watcher.
pub trait Client {
    /// Corrects what was measured by what the user has said.
    fn adjust(&self, measured: &mut Measured);
    /// False if the command only asks for the job to be run, so that measurements say nothing of it.
    fn job_is_here(&self) -> bool;
    /// Returns what to write to standard error.
    fn tell(&self, news: WatchEvent) -> Vec<u8>;
}

struct Watcher<'a> {
    client: &'a dyn Client,
    sampler: Sampler,
    output: Output<'a>,
    unread_output: Vec<&'static str>,
    job_is_here: bool,
    /// For scanning output, so that a flood of it costs no more than this.
    reading: Budget,
    /// For looking at the job at once when it prints, since it may be printing its last words.
    reacting: Budget,
    has_unseen_output: bool,
    /// The kinds of error and symptom that the job has printed.
    sightings: usize,
    named_files: NamedFiles,
    diagnosis_due: Option<Instant>,
    told: Vec<Cause>,
    warnings: Vec<(Resource, Finding)>,
}

/// Watches until the job ends or the supervisor is gone.
pub fn watch(context: WatcherContext, catalogue: Catalogue, client: &dyn Client) {
    let mut watcher = Watcher {
        client,
        sampler: Sampler::new(nix::unistd::getppid().as_raw() as u32, catalogue),
        output: Output::new(context.taps),
        unread_output: context.unread_output,
        job_is_here: client.job_is_here(),
        reading: Budget::new(0.05, Duration::from_secs(2)),
        reacting: Budget::new(0.005, Duration::from_millis(50)),
        has_unseen_output: false,
        sightings: 0,
        named_files: NamedFiles::default(),
        diagnosis_due: None,
        told: Vec::new(),
        warnings: Vec::new(),
    };
    watcher.sampler.let_file_times_catch_up();
    context.link.send(Progress::Ready);
    // Until the first event, which follows the exec, the job is still a copy of the supervisor.
    let Some(Event::Started(job)) = context.link.wait() else { return };
    watcher.sampler.tree.add(job, Instant::now());
    let mut job_runs = true;
    loop {
        let mut sources = vec![context.link.as_fd()];
        if watcher.reading.has_credit() || !job_runs {
            sources.extend(watcher.output.sources());
        }
        wait_for(&sources, job_runs.then(|| watcher.timeout()));
        match context.link.receive(Duration::ZERO) {
            Ok(Some(Event::JobStatus)) => {
                job_runs = false;
                watcher.sampler.gather_evidence();
            }
            Ok(Some(Event::Ended(exit))) => {
                watcher.conclude(exit.into());
                return context.link.send(Progress::Reported);
            }
            Ok(Some(Event::OutputSkipped)) => watcher.output.has_skipped = true,
            Ok(Some(Event::StderrStalled)) => watcher.output.stderr_is_stalled = true,
            Ok(Some(Event::StderrClosed)) => {
                watcher.output.say(client.tell(WatchEvent::StderrClosed));
                super::launch::close([], &[2]);
            }
            Ok(_) if job_runs => watcher.step(),
            // There is no job left to take CPU time from.
            Ok(_) => watcher.output.catch_up(),
            Err(_) => return,
        }
    }
}

impl Watcher<'_> {
    fn timeout(&self) -> Duration {
        let until_look = self.sampler.next_look - Instant::now();
        if self.output.is_behind() { until_look.min(self.reading.wait()) } else { until_look }
    }

    fn step(&mut self) {
        if self.reading.has_credit() && self.reading.spend(|| self.output.fetch()) {
            if self.reacting.has_credit() {
                self.reacting.spend(|| self.sampler.look(true));
            }
            self.reading.spend(|| self.output.scan());
            self.has_unseen_output = true;
        }
        if self.has_unseen_output && self.reacting.has_credit() {
            let (log, cost) = timed(|| self.output.log());
            self.reacting.charge(cost);
            self.react_to(&log);
        }
        self.sampler.work();
        if self.job_is_here {
            self.warn();
        }
        if self.diagnosis_due.take_if(|due| *due <= Instant::now()).is_some() {
            self.speak_up();
        }
    }

    /// There are only so many kinds of error, so what this costs is bounded.
    fn react_to(&mut self, log: &Log) {
        self.has_unseen_output = false;
        if std::mem::replace(&mut self.sightings, log.sightings.len()) == log.sightings.len() {
            return;
        }
        self.named_files.note(&machine::measure(log));
        self.sampler.gather_evidence();
        if log.has_error() {
            self.diagnosis_due.get_or_insert(Instant::now() + DYING_TIME);
        }
    }

    fn warn(&mut self) {
        for (resource, threshold) in WARNINGS {
            let is_near = self.sampler.climbs(resource).into_iter().find(|climb| climb.ratio() >= threshold).copied();
            let Some(climb) = is_near.filter(|_| self.warnings.iter().all(|(warned, _)| *warned != resource)) else {
                continue;
            };
            self.sampler.gather_evidence();
            let measured = self.measure(&Log::default(), &[], JobStatus::Running);
            let mut finding = diagnosis::nearing(resource, &measured);
            if let Some((rate, usage)) = climb.steady_rate().zip(climb.peak) {
                let exhaustion_seconds = usage.free() as f64 / rate;
                let forecast = Forecast { exhaustion_seconds, growth_per_second: rate, usage, shared_memory: false };
                let (growth, left) = (forecast.growth_text(resource), text::duration(forecast.time_left()));
                finding.evidence.push(format!("It has been gaining {growth}, and at that rate is full in {left}."));
            }
            // It is too late to warn a job that has already failed.
            self.output.catch_up();
            let log = self.output.log();
            self.react_to(&log);
            if self.diagnosis_due.is_none() && !self.told.contains(&finding.cause) {
                self.output.say(self.client.tell(WatchEvent::Warning(&finding)));
            }
            self.warnings.push((resource, finding));
        }
    }

    fn speak_up(&mut self) {
        self.sampler.gather_evidence();
        let report = self.report(JobStatus::Running);
        if let Some(first) = report.diagnosis.findings.first().filter(|first| !self.told.contains(&first.cause)) {
            self.told.push(first.cause);
            self.output.say(self.client.tell(WatchEvent::Error(&report)));
        }
    }

    fn conclude(&mut self, ending: JobStatus) {
        self.sampler.take_last_look();
        let report = self.report(ending);
        let just_told = self.output.bytes_since_speaking < SCREENFUL
            && report.diagnosis.findings.first().is_some_and(|first| self.told.last() == Some(&first.cause));
        let mid_line = self.output.mid_line();
        self.output.say(self.client.tell(WatchEvent::Ended { report: &report, just_told, mid_line }));
    }

    fn measure(&mut self, log: &Log, new_files: &[Segment], ending: JobStatus) -> Measured {
        let mut measured = evidence::measure(&self.sampler, log, &mut self.named_files, new_files, ending);
        self.client.adjust(&mut measured);
        measured
    }

    fn report(&mut self, ending: JobStatus) -> Report {
        let duration = probe::now().wall.since(self.sampler.started);
        self.output.catch_up();
        let log = self.output.log();
        let new_files =
            self.sampler.main_mount().map(|shm| leftovers::new_files(&self.sampler, shm)).unwrap_or_default();
        let measured = self.measure(&log, &new_files, ending);
        let job_shm_bytes = measured.shm_bytes.and(self.sampler.main_mount()).map(|shm| shm.share.peak());

        let mut report = Report::bare(ending);
        report.duration_seconds = Some(duration.as_secs_f64());
        (report.watched_throughout, report.output_skipped) = (true, self.output.has_skipped);
        report.unread_output.clone_from(&self.unread_output);
        // A job that succeeds may print any number of symptoms and warnings, such as a test suite's.
        if report.state == State::Failed || log.has_error() {
            report.diagnosis = diagnosis::diagnose(&log, &measured);
        }
        report.warnings = self.warnings.iter().map(|(_, finding)| finding.clone()).collect();
        report.peaks = Peaks::new(&measured, job_shm_bytes, self.sampler.tree.most_processes);
        if report.state == State::Succeeded && !log.has_error() {
            report.shm_size_needed_bytes = job_shm_bytes.map(sizing::shm_size_for_peak);
        }
        report.left_behind =
            (ending != JobStatus::Running && self.job_is_here).then(|| leftovers::list(&self.sampler, new_files));
        report
    }
}
