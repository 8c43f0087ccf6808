//! From what a log says and what was measured to ranked findings.

use nix::sys::signal::Signal;

use super::fixes::Case;
use super::log::{Log, Role, Sighting};
use super::weigh::{self, Lean};
use super::{Certainty, Diagnosis, Finding, Measured, RuledOut, Severity, advice};
use crate::model::{Cause, Resource, Usage};
use crate::text;

/// How many of a cause's error lines are quoted.
const QUOTES: usize = 2;

struct Candidate<'a> {
    cause: Cause,
    certainty: Certainty,
    sightings: Vec<&'a Sighting>,
    evidence: Vec<String>,
    /// It comes from the first error, and so competes with that error's other readings.
    of_first_error: bool,
    doubted: bool,
}

impl<'a> Candidate<'a> {
    fn new(cause: Cause, certainty: Certainty, sightings: Vec<&'a Sighting>) -> Self {
        Self { cause, certainty, sightings, evidence: Vec::new(), of_first_error: false, doubted: false }
    }

    fn is_proved_by_text(&self) -> bool {
        self.sightings.iter().any(|sighting| sighting.role == Role::Error && sighting.message.proves(self.cause))
    }
}

/// Why the job that wrote `log` failed.
pub fn diagnose(log: &Log, measured: &Measured) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let mut candidates = from_text(log, measured, &mut diagnosis.notes);
    add_from_measurements(&mut candidates, log, measured);
    candidates.retain_mut(|candidate| {
        let weight = weigh::weigh(candidate.cause, &candidate.sightings, measured);
        let printed_here = measured.job.is_some() && candidate.of_first_error && candidate.is_proved_by_text();
        match weight.lean {
            _ if printed_here => candidate.certainty = Certainty::Confirmed,
            Lean::Confirms => candidate.certainty = Certainty::Confirmed,
            Lean::Supports => candidate.certainty = Certainty::Likely,
            // The log may be from another day or machine.
            _ if candidate.is_proved_by_text() => {}
            Lean::Neutral => {}
            Lean::Doubts => (candidate.certainty, candidate.doubted) = (Certainty::Possible, true),
            Lean::RulesOut => {
                diagnosis.ruled_out.push(RuledOut { cause: candidate.cause, reason: weight.evidence.join(" ") });
                return false;
            }
        }
        candidate.evidence.extend(weight.evidence);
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

fn from_text<'a>(log: &'a Log, measured: &Measured, notes: &mut Vec<String>) -> Vec<Candidate<'a>> {
    // Of equal roles this takes the earliest.
    let Some(first) = log.sightings.iter().min_by_key(|sighting| sighting.role) else { return Vec::new() };
    let unknown = log.sightings.iter().find(|sighting| sighting.role == Role::Unknown);
    let unknown = unknown.filter(|unknown| match first.role {
        Role::Error => false,
        Role::FollowOn | Role::Symptom => unknown.line <= first.line,
        _ => true,
    });
    if first.role == Role::Symptom {
        notes.push(format!("{} {}", quote(first, measured), first.message.meaning));
    }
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
    for sighting in later {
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
        add(cause, if unexplained { Certainty::Likely } else { Certainty::Possible });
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
            let reason = if candidate.doubted { candidate.evidence.join(" ") } else { explained.clone() };
            ruled_out.push(RuledOut { cause: candidate.cause, reason });
        }
        !beaten
    });
}

fn finding(candidate: Candidate, log: &Log, measured: &Measured) -> Finding {
    let Candidate { cause, certainty, sightings, .. } = candidate;
    let meaning = sightings.first().map(|first| first.message.meaning.clone());
    let summary = advice::summary(cause).map(String::from).or(meaning.clone()).unwrap_or_default();
    let mut evidence: Vec<String> = sightings.iter().take(QUOTES).map(|sighting| quote(sighting, measured)).collect();
    // The meaning argues for the text's first reading, and would mislead beside another.
    let is_first_reading = |first: &&Sighting| first.message.causes().next().is_some_and(|(usual, _)| usual == cause);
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

fn quote(sighting: &Sighting, measured: &Measured) -> String {
    let source = match measured.job {
        Some(_) => "The job printed".into(),
        None => format!("Line {}", text::number(sighting.line)),
    };
    format!("{source}: \"{}\"", sighting.quote)
}
