//! From what a log says and what was measured to ranked findings.

use nix::sys::signal::Signal;

use super::fixes::Case;
use super::log::{Log, LogMatch, Role};
use super::weigh::{self, Lean};
use super::{Certainty, Diagnosis, Finding, JobStatus, Measured, RuledOut, Severity, advice};
use crate::model::{Cause, Resource, Usage};
use crate::text;

/// How many of a cause's error lines are quoted.
const QUOTES: usize = 2;

struct Candidate<'a> {
    cause: Cause,
    certainty: Certainty,
    sightings: Vec<&'a LogMatch>,
    evidence: Vec<String>,
    against: Vec<String>,
    /// It comes from the first error, and so competes with that error's other readings.
    of_first_error: bool,
    doubted: bool,
}

impl<'a> Candidate<'a> {
    fn new(cause: Cause, certainty: Certainty, sightings: Vec<&'a LogMatch>) -> Self {
        Self {
            cause,
            certainty,
            sightings,
            evidence: Vec::new(),
            against: Vec::new(),
            of_first_error: false,
            doubted: false,
        }
    }

    fn is_proved_by_text(&self) -> bool {
        self.sightings.iter().any(|sighting| sighting.role == Role::Error && sighting.message.proves(self.cause))
    }

    /// Whether a watched job's own words confirm it. An errno's words alone may be anyone's, so they
    /// must come as Python's exception does, and agree with the measurements.
    fn is_confirmed_by_printing(&self, lean: Lean) -> bool {
        let is_enough =
            |one: &&LogMatch| !one.message.is_bare_errno() || lean != Lean::Doubts && one.quote.contains("[Errno ");
        self.of_first_error && self.is_proved_by_text() && self.sightings.iter().any(is_enough)
    }
}

/// Why the job that wrote `log` failed.
pub fn diagnose(log: &Log, measured: &Measured) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let mut candidates = from_text(log, measured, &mut diagnosis.notes);
    add_from_measurements(&mut candidates, log, measured);
    candidates.retain_mut(|candidate| {
        let weight = weigh::weigh(candidate.cause, &candidate.sightings, measured);
        let watched = measured.job.is_some();
        let only_an_errno = candidate.sightings.iter().all(|sighting| sighting.message.is_bare_errno());
        match weight.lean {
            _ if watched && candidate.is_confirmed_by_printing(weight.lean) => {
                candidate.certainty = Certainty::Confirmed
            }
            Lean::Confirms => candidate.certainty = Certainty::Confirmed,
            Lean::Supports => candidate.certainty = Certainty::Likely,
            // The log may be from another day or machine.
            _ if candidate.is_proved_by_text() && !(watched && only_an_errno) => {}
            Lean::Neutral => {}
            Lean::Doubts => (candidate.certainty, candidate.doubted) = (Certainty::Possible, true),
            Lean::RulesOut => {
                diagnosis.ruled_out.push(RuledOut { cause: candidate.cause, reason: weight.against.join(" ") });
                return false;
            }
        }
        candidate.evidence.extend(weight.evidence);
        candidate.against = weight.against;
        true
    });
    candidates.sort_by_key(|candidate| (candidate.certainty, candidate.doubted));
    promote_by_elimination(&mut candidates);
    drop_rivals_of_confirmed(&mut candidates, &mut diagnosis.ruled_out);
    let unsure_of_mappings = |best: &Candidate| best.cause == Cause::MapCount && best.certainty != Certainty::Confirmed;
    if log.hints.contains("pin_memory") && candidates.first().is_some_and(unsure_of_mappings) {
        diagnosis.notes.push(advice::PINNING.into());
    }
    diagnosis.findings = candidates.into_iter().map(|candidate| finding(candidate, log, measured)).collect();
    if let Some(symptom) = first_error(log).filter(|first| first.role == Role::Symptom) {
        let quote = quote(symptom, measured);
        if !diagnosis.findings.iter().any(|finding| finding.evidence.contains(&quote)) {
            diagnosis.notes.insert(0, format!("{quote} {}", symptom.message.meaning));
        }
    }
    diagnosis
}

/// The warning for a job that nears the limit on `resource`.
pub fn nearing(resource: Resource, measured: &Measured) -> Finding {
    let cause = cause_of(resource);
    let case = Case::new(measured);
    Finding {
        cause,
        certainty: Certainty::Confirmed,
        severity: Severity::Warning,
        summary: advice::nearing(resource).into(),
        evidence: weigh::weigh(cause, &[], measured).evidence,
        check: None,
        fixes: case.fixes(cause),
        will_not_help: advice::will_not_help(cause),
    }
}

fn cause_of(resource: Resource) -> Cause {
    match resource {
        Resource::ShmBytes => Cause::ShmFull,
        Resource::ShmInodes => Cause::ShmInodes,
        Resource::OpenFds => Cause::FdLimit,
        Resource::Mappings => Cause::MapCount,
        Resource::CgroupMemory => Cause::MemoryLimit,
        Resource::NodeMemory => Cause::NodeMemory,
        Resource::SystemFds => Cause::SystemFdLimit,
    }
}

/// A name that was closed or taken leads to none of the errors that leave no doubt. So if one of
/// those comes later, the job went on.
fn was_survived(sighting: &LogMatch, log: &Log) -> bool {
    let usual = sighting.message.causes().next().map(|(cause, _)| cause);
    let is_another_error = |later: &LogMatch| {
        let proves_another = |(cause, _)| later.message.proves(cause) && Some(cause) != usual;
        later.role == Role::Error && !later.message.is_errno() && later.message.causes().any(proves_another)
    };
    sighting.message.is_errno()
        && usual.is_some_and(|cause| {
            matches!(cause, Cause::Permission | Cause::StaleName) && !sighting.message.proves(cause)
        })
        && log.sightings.iter().skip_while(|other| !std::ptr::eq(*other, sighting)).any(is_another_error)
}

/// Of equal roles this takes the earliest.
fn first_error(log: &Log) -> Option<&LogMatch> {
    log.sightings.iter().filter(|sighting| !was_survived(sighting, log)).min_by_key(|sighting| sighting.role)
}

fn from_text<'a>(log: &'a Log, measured: &Measured, notes: &mut Vec<String>) -> Vec<Candidate<'a>> {
    let Some(first) = first_error(log) else { return Vec::new() };
    let unknown = log.sightings.iter().find(|sighting| sighting.role == Role::Unknown);
    let unknown = unknown.filter(|unknown| match first.role {
        Role::Error => false,
        Role::FollowOn | Role::Symptom => unknown.line <= first.line,
        _ => true,
    });
    if let Some(unknown) = unknown {
        notes.push(format!("{} {}", quote(unknown, measured), unknown.message.meaning));
        if first.role >= Role::Symptom {
            return Vec::new();
        }
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for (cause, certainty) in first.message.causes() {
        let certainty = if unknown.is_some() { Certainty::Possible } else { certainty };
        candidates.push(Candidate { of_first_error: true, ..Candidate::new(cause, certainty, vec![first]) });
    }
    let later =
        log.sightings.iter().filter(|sighting| !std::ptr::eq(*sighting, first) && sighting.role < Role::Symptom);
    for sighting in later.filter(|sighting| !was_survived(sighting, log)) {
        let Some((cause, certainty)) = sighting.message.causes().next() else { continue };
        match candidates.iter().position(|candidate| candidate.cause == cause) {
            Some(index) => {
                // A later error can give the reason that the first one left out.
                let open = !candidates.iter().any(|other| other.of_first_error && other.is_proved_by_text());
                if open
                    && sighting.role == Role::Error
                    && sighting.message.proves(cause)
                    && candidates[index].of_first_error
                {
                    candidates.iter_mut().for_each(|other| other.certainty = Certainty::Possible);
                    candidates[index].certainty = certainty;
                }
                candidates[index].sightings.push(sighting);
            }
            None if sighting.role == first.role => {
                let evidence = vec!["It comes after the first error, and may only follow from that.".into()];
                candidates.push(Candidate { evidence, ..Candidate::new(cause, Certainty::Possible, vec![sighting]) });
            }
            None => {}
        }
    }
    candidates
}

/// A job can die without a word, or swallow the error that mattered.
fn add_from_measurements(candidates: &mut Vec<Candidate>, log: &Log, measured: &Measured) {
    let unexplained = candidates.is_empty() && !log.sightings.iter().any(|sighting| sighting.role == Role::Unknown);
    let silent = !log.sightings.iter().any(|sighting| sighting.role == Role::Error);
    let has_symptom = log.sightings.iter().any(|sighting| sighting.role < Role::Unknown);
    let of_shm = candidates.iter().find(|candidate| candidate.cause == Cause::ShmFull);
    let bus_errors = of_shm.map(|candidate| candidate.sightings.clone()).unwrap_or_default();
    if (silent || of_shm.is_some())
        && weigh::is_bus_error(&bus_errors, measured)
        && weigh::lean_of_idle_shm(measured) != Lean::Neutral
        && candidates.iter().all(|candidate| candidate.cause != Cause::NotSharedMemory)
    {
        candidates.push(Candidate::new(Cause::NotSharedMemory, Certainty::Possible, bus_errors));
    }
    let mut add = |cause, certainty| {
        if !candidates.iter().any(|candidate| candidate.cause == cause) {
            candidates.push(Candidate::new(cause, certainty, Vec::new()));
        }
    };
    if measured.job.is_some() || has_symptom {
        measured.hits.iter().for_each(|hit| add(hit.cause, Certainty::Confirmed));
    }
    let Some(job) = measured.job.filter(|job| job.ending.failed() && silent) else { return };
    if job.ending.by_signal(Signal::SIGBUS) {
        add(Cause::ShmFull, Certainty::Likely);
    }
    if job.ending.by_signal(Signal::SIGINT) {
        return;
    }
    // 124 is timeout(1)'s. A job that was stopped may have hung on a limit, but did not die of one.
    let stopped = job.ending == JobStatus::Exited(124)
        || [Signal::SIGTERM, Signal::SIGHUP].into_iter().any(|signal| job.ending.by_signal(signal));
    let took_no_part = |cause| match cause {
        Cause::ShmFull => measured.own_shm_bytes() == Some(0),
        Cause::ShmInodes => measured.shm_inodes.map(|peak| peak.used) <= measured.shm_inodes_at_start,
        _ => false,
    };
    let killed = job.ending.by_signal(Signal::SIGKILL);
    let of_process = |process: &Option<super::ProcessUsage>| process.as_ref().map(|process| process.usage);
    let peaks = [
        (Cause::ShmFull, measured.shm_bytes),
        (Cause::ShmInodes, measured.shm_inodes),
        (Cause::FdLimit, of_process(&measured.fds)),
        (Cause::MapCount, of_process(&measured.mappings)),
        (Cause::MemoryLimit, measured.memory.filter(|_| killed)),
        (Cause::NodeMemory, measured.node_memory.filter(|_| killed)),
    ];
    for (cause, _) in peaks.into_iter().filter(|(_, peak)| peak.map_or(0.0, Usage::ratio) >= weigh::FULL) {
        add(
            cause,
            if unexplained && !stopped && !took_no_part(cause) { Certainty::Likely } else { Certainty::Possible },
        );
    }
}

/// The best reading of an error is likely once the machine speaks against most of the others.
fn promote_by_elimination(candidates: &mut [Candidate]) {
    let Some((best, rest)) = candidates.split_first_mut() else { return };
    let doubted = rest.iter().filter(|rival| rival.of_first_error && rival.doubted).count();
    let of_an_error = best.of_first_error && best.sightings[0].role == Role::Error;
    if of_an_error && !best.doubted && doubted * 2 > rest.len() {
        best.certainty = best.certainty.min(Certainty::Likely);
    }
}

fn drop_rivals_of_confirmed(candidates: &mut Vec<Candidate>, ruled_out: &mut Vec<RuledOut>) {
    let Some(best) = candidates.first().filter(|best| best.certainty == Certainty::Confirmed) else { return };
    let explained = format!("{} explains the error.", best.cause.as_str());
    let explains_first_error = best.of_first_error;
    candidates.retain(|candidate| {
        let only_a_guess = candidate.sightings.iter().all(|sighting| sighting.role == Role::Symptom);
        let beaten = candidate.certainty != Certainty::Confirmed
            && (candidate.of_first_error && explains_first_error || only_a_guess);
        if beaten && !only_a_guess {
            let reason = if candidate.doubted { candidate.against.join(" ") } else { explained.clone() };
            ruled_out.push(RuledOut { cause: candidate.cause, reason });
        }
        !beaten
    });
}

fn finding(candidate: Candidate, log: &Log, measured: &Measured) -> Finding {
    let Candidate { cause, certainty, sightings, .. } = candidate;
    let meaning = sightings.first().map(|first| first.message.meaning.clone());
    let other_file = cause == Cause::NotSharedMemory && weigh::is_bus_error(&sightings, measured);
    let summary = if other_file { Some(advice::OTHER_MAPPED_FILE) } else { advice::summary(cause) };
    let summary = summary.map(String::from).or(meaning.clone()).unwrap_or_default();
    // One line can hold several messages, such as a program's words and their errno.
    let mut quoted = sightings.clone();
    quoted.dedup_by(|later, earlier| later.quote == earlier.quote || later.line == earlier.line);
    let mut evidence: Vec<String> = quoted.iter().take(QUOTES).map(|sighting| quote(sighting, measured)).collect();
    // The meaning argues for the text's first reading, and would mislead beside another.
    let is_first_reading = |first: &&LogMatch| {
        first.role == Role::Symptom || first.message.causes().next().is_some_and(|(usual, _)| usual == cause)
    };
    evidence.extend(meaning.filter(|meaning| *meaning != summary && sightings.first().is_some_and(is_first_reading)));
    evidence.extend(candidate.evidence);
    let confirmed = certainty == Certainty::Confirmed;
    let case = Case::of_failure(measured, log, &sightings, confirmed);
    let only_warned = !sightings.is_empty() && sightings.iter().all(|sighting| sighting.role == Role::Warning);
    Finding {
        cause,
        certainty,
        severity: if only_warned { Severity::Warning } else { Severity::Critical },
        summary,
        evidence,
        check: if confirmed { None } else { advice::check(cause, &sightings) },
        fixes: case.fixes(cause),
        will_not_help: advice::will_not_help(cause),
    }
}

fn quote(sighting: &LogMatch, measured: &Measured) -> String {
    let source = match measured.job {
        Some(_) => "The job printed".into(),
        None => format!("Line {}", text::number(sighting.line)),
    };
    format!("{source}: \"{}\"", sighting.quote)
}
