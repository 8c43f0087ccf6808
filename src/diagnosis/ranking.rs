//! Turns a log and the evidence into findings, the likeliest first.

use nix::sys::signal::Signal;

use super::advice;
use super::evidence::{Evidence, JobStatus, ProcessUsage};
use super::finding::{Certainty, Diagnosis, Finding, RuledOut, Severity};
use super::fixes::FixContext;
use super::job_limit::JobLimit;
use super::log::{Log, LogMatch, Role};
use super::scoring::{self, Score};
use super::{log_facts, own_removals};
use crate::model::{Cause, Usage};
use crate::text;

/// A finding quotes the error, and at most one later line that has the same cause.
const MAX_QUOTES: usize = 2;
/// The exit status of timeout(1).
const TIMED_OUT: i32 = 124;

struct Candidate<'a> {
    cause: Cause,
    certainty: Certainty,
    matches: Vec<&'a LogMatch>,
    facts: Vec<String>,
    facts_against: Vec<String>,
    /// The cause comes from the first error, and so competes with that error's other causes.
    of_first_error: bool,
    /// The measurements count against the cause, but do not rule it out.
    doubted: bool,
    /// The measurements count for the cause, so they come before the message's general meaning.
    is_measured: bool,
}

impl<'a> Candidate<'a> {
    fn new(cause: Cause, certainty: Certainty, matches: Vec<&'a LogMatch>) -> Self {
        Self {
            cause,
            certainty,
            matches,
            facts: Vec::new(),
            facts_against: Vec::new(),
            of_first_error: false,
            doubted: false,
            is_measured: false,
        }
    }

    fn is_proved_by_text(&self) -> bool {
        self.matches.iter().any(|found| found.role == Role::Error && found.message.proves(self.cause))
    }

    /// Whether the output of a job under `shmwarden run` confirms the cause. Any program may print an errno's text.
    /// So an errno without context counts only in Python's form, `[Errno N]`, and only if its score is not `Doubts`.
    fn is_confirmed_by_output(&self, score: Score) -> bool {
        let is_enough = |found: &&LogMatch| {
            !found.message.is_bare_errno() || score != Score::Doubts && found.quote.contains("[Errno ")
        };
        self.of_first_error && self.is_proved_by_text() && self.matches.iter().any(is_enough)
    }
}

/// Why the job that wrote `log` failed.
pub fn diagnose(log: &Log, evidence: &Evidence) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let mut candidates = candidates_from_log(log, evidence, &mut diagnosis.notes);
    add_from_measurements(&mut candidates, log, evidence);
    candidates.retain_mut(|candidate| {
        let assessment = scoring::assess(candidate.cause, &candidate.matches, log, evidence);
        let watched = evidence.job.is_some();
        candidate.is_measured = watched || assessment.score >= Score::Supports;
        let only_an_errno = candidate.matches.iter().all(|found| found.message.is_bare_errno());
        match assessment.score {
            _ if watched && candidate.is_confirmed_by_output(assessment.score) => {
                candidate.certainty = Certainty::Confirmed
            }
            Score::Confirms => candidate.certainty = Certainty::Confirmed,
            Score::Supports => candidate.certainty = Certainty::Likely,
            // Measurements do not overrule a text that proves the cause: the log may be from another day or machine.
            _ if candidate.is_proved_by_text() && !(watched && only_an_errno) => {}
            Score::Neutral => {}
            Score::Doubts => (candidate.certainty, candidate.doubted) = (Certainty::Possible, true),
            Score::RulesOut => {
                let reason = assessment.facts_against.join(" ");
                diagnosis.ruled_out.push(RuledOut { cause: candidate.cause, reason });
                return false;
            }
        }
        candidate.facts.extend(assessment.facts);
        candidate.facts_against = assessment.facts_against;
        true
    });
    candidates.sort_by_key(|candidate| (candidate.certainty, candidate.doubted));
    promote_by_elimination(&mut candidates);
    drop_rivals_of_confirmed(&mut candidates, &mut diagnosis.ruled_out);
    let unsure_of_mappings = |best: &Candidate| best.cause == Cause::MapCount && best.certainty != Certainty::Confirmed;
    if log.hints.contains("pin_memory") && candidates.first().is_some_and(unsure_of_mappings) {
        diagnosis.notes.push(advice::PIN_MEMORY_NOTE.into());
    }
    if evidence.rescued_bytes().is_some() && candidates.first().is_some_and(|best| best.cause == Cause::ShmFull) {
        diagnosis.notes.push(advice::RESCUE_NOTE.into());
    }
    diagnosis.findings = candidates.into_iter().map(|candidate| finding(candidate, log, evidence)).collect();
    if let Some(symptom) = first_error(log).filter(|first| first.role == Role::Symptom) {
        let quote = quote(symptom, evidence);
        if !diagnosis.findings.iter().any(|finding| finding.evidence.contains(&quote)) {
            diagnosis.notes.insert(0, format!("{quote} {}", symptom.message.meaning));
        }
    }
    let had_no_oom_kill = evidence.job.is_some_and(|job| job.had_no_oom_kill);
    if diagnosis.findings.is_empty() && evidence.job_ended_by(Signal::SIGKILL) && had_no_oom_kill {
        diagnosis
            .notes
            .push("The kernel counted no OOM kill, so another process or a limit on CPU time sent the signal.".into());
    }
    diagnosis
}

/// The warning for a job that nears `limit`.
pub fn near_limit_warning(limit: JobLimit, log: &Log, evidence: &Evidence) -> Finding {
    let cause = limit.cause();
    Finding {
        cause,
        certainty: Certainty::Confirmed,
        severity: Severity::Warning,
        summary: limit.warning().into(),
        evidence: scoring::assess(cause, &[], &Log::default(), evidence).facts,
        check: None,
        fixes: FixContext::with_log(evidence, log, &[], true).fixes(cause),
        will_not_help: advice::will_not_help(cause),
    }
}

/// Whether the job continued after `found`, an errno such as "Permission denied" or "File exists". It did if a
/// later error proves a different cause, because neither errno can lead to such an error.
fn was_survived(found: &LogMatch, log: &Log) -> bool {
    let usual = found.message.usual_cause();
    let is_another_error = |later: &LogMatch| {
        let proves_another = |(cause, _)| later.message.proves(cause) && Some(cause) != usual;
        later.role == Role::Error && !later.message.is_errno() && later.message.causes().any(proves_another)
    };
    found.message.is_errno()
        && usual
            .is_some_and(|cause| matches!(cause, Cause::Permission | Cause::StaleName) && !found.message.proves(cause))
        && log.matches.iter().skip_while(|other| !std::ptr::eq(*other, found)).any(is_another_error)
}

/// The earliest match among those with the most important role.
fn first_error(log: &Log) -> Option<&LogMatch> {
    log.matches.iter().filter(|found| !was_survived(found, log)).min_by_key(|found| found.role)
}

/// The possible causes of the errors in the log. Adds a note if an unrecognised error may be the real one.
fn candidates_from_log<'a>(log: &'a Log, evidence: &Evidence, notes: &mut Vec<String>) -> Vec<Candidate<'a>> {
    let Some(first) = first_error(log) else { return Vec::new() };
    let unknown = log.matches.iter().find(|found| found.role == Role::Unknown);
    let unknown = unknown.filter(|unknown| match first.role {
        Role::Error => false,
        Role::FollowOn | Role::Symptom => unknown.line <= first.line,
        _ => true,
    });
    if let Some(unknown) = unknown {
        notes.push(format!("{} {}", quote(unknown, evidence), unknown.message.meaning));
        if first.role >= Role::Symptom {
            return Vec::new();
        }
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for (cause, certainty) in first.message.causes() {
        let certainty = if unknown.is_some() { Certainty::Possible } else { certainty };
        candidates.push(Candidate { of_first_error: true, ..Candidate::new(cause, certainty, vec![first]) });
    }
    let later = log.matches.iter().filter(|found| !std::ptr::eq(*found, first) && found.role < Role::Symptom);
    for found in later.filter(|found| !was_survived(found, log)) {
        let Some((cause, certainty)) = found.message.causes().next() else { continue };
        match candidates.iter().position(|candidate| candidate.cause == cause) {
            Some(index) => {
                // A later error can give the reason that the first one left out.
                let is_undecided = !candidates.iter().any(|other| other.of_first_error && other.is_proved_by_text());
                if is_undecided
                    && found.role == Role::Error
                    && found.message.proves(cause)
                    && candidates[index].of_first_error
                {
                    candidates.iter_mut().for_each(|other| other.certainty = Certainty::Possible);
                    candidates[index].certainty = certainty;
                }
                candidates[index].matches.push(found);
            }
            None if found.role == first.role => {
                let facts = vec!["This error comes after the first error, and may only be a result of it.".into()];
                candidates.push(Candidate { facts, ..Candidate::new(cause, Certainty::Possible, vec![found]) });
            }
            None => {}
        }
    }
    candidates
}

/// Adds the causes that only measurements show. A job can die silently, or catch the error that mattered.
fn add_from_measurements(candidates: &mut Vec<Candidate>, log: &Log, evidence: &Evidence) {
    let unexplained = candidates.is_empty() && !log.matches.iter().any(|found| found.role == Role::Unknown);
    // The log has no recognised error. It may still have other output.
    let silent = !log.matches.iter().any(|found| found.role == Role::Error);
    // True for any recognised error, warning or symptom, not only for `Role::Symptom`.
    let has_symptom = log.matches.iter().any(|found| found.role < Role::Unknown);
    let shm_full = candidates.iter().find(|candidate| candidate.cause == Cause::ShmFull);
    // SIGBUS can come from any mapped file, so suspect another file if the job hardly used /dev/shm.
    let bus_errors = shm_full.map(|candidate| candidate.matches.clone()).unwrap_or_default();
    if (silent || shm_full.is_some())
        && scoring::is_only_bus_error(&bus_errors, evidence)
        && scoring::score_idle_shm(evidence) != Score::Neutral
        && candidates.iter().all(|candidate| candidate.cause != Cause::NotSharedMemory)
    {
        candidates.push(Candidate::new(Cause::NotSharedMemory, Certainty::Possible, bus_errors));
    }
    // A quota gives the same errors as a full mount.
    let is_at_quota = scoring::reached_quota(evidence).is_some();
    let full = candidates.iter().position(|candidate| candidate.cause == Cause::ShmFull).filter(|_| is_at_quota);
    if let Some(full) = full.filter(|_| candidates.iter().all(|candidate| candidate.cause != Cause::ShmQuota)) {
        let quota = Candidate::new(Cause::ShmQuota, Certainty::Possible, candidates[full].matches.clone());
        candidates.insert(full, Candidate { of_first_error: candidates[full].of_first_error, ..quota });
    }
    let mut add = |cause, certainty| {
        if !candidates.iter().any(|candidate| candidate.cause == cause) {
            candidates.push(Candidate::new(cause, certainty, Vec::new()));
        }
    };
    if evidence.job.is_some() || has_symptom {
        evidence.recorded_causes().for_each(|cause| add(cause, Certainty::Confirmed));
    }
    let Some(job) = evidence.job.filter(|job| job.status.failed() && silent) else { return };
    if job.status.ended_by(Signal::SIGBUS) {
        add(if is_at_quota { Cause::ShmQuota } else { Cause::ShmFull }, Certainty::Likely);
    }
    if job.status.ended_by(Signal::SIGINT) {
        return;
    }
    // The lost output may have told of a killed worker. One of the kills may have been the watcher's.
    if let Some(kills) = job.oom_kills.filter(|kills| job.watcher_died && kills.count > 1) {
        add(kills.cause, Certainty::Likely);
    }
    // A job that was told to stop may have hung on a limit, but the limit did not kill it.
    let stopped = job.status == JobStatus::Exited(TIMED_OUT)
        || [Signal::SIGTERM, Signal::SIGHUP].into_iter().any(|signal| job.status.ended_by(signal));
    let filled_by_others = |cause| match cause {
        Cause::ShmFull => evidence.own_shm_bytes() == Some(0),
        Cause::ShmInodes => job.peaks.shm_inodes.map(|peak| peak.used) <= job.shm_inodes_at_start,
        _ => false,
    };
    let killed = job.status.ended_by(Signal::SIGKILL);
    let of_process = |process: &Option<ProcessUsage>| process.as_ref().map(|process| process.usage);
    let peaks = [
        (Cause::ShmFull, evidence.usage().shm_bytes),
        (Cause::ShmQuota, evidence.usage().shm_quota),
        (Cause::ShmInodes, evidence.usage().shm_inodes),
        (Cause::FdLimit, of_process(&evidence.processes.fds)),
        (Cause::MapCount, of_process(&evidence.processes.mappings)),
        (Cause::MemoryLimit, evidence.usage().cgroup_memory.filter(|_| killed)),
        (Cause::NodeMemory, evidence.usage().node_memory.filter(|_| killed)),
    ];
    for (cause, _) in peaks.into_iter().filter(|(_, peak)| peak.map_or(0.0, Usage::ratio) >= scoring::FULL) {
        add(
            cause,
            if unexplained && !stopped && !filled_by_others(cause) { Certainty::Likely } else { Certainty::Possible },
        );
    }
}

/// Raises the first candidate to `Likely` if it comes from the first error, and if more than half of the remaining
/// candidates are doubted causes of that error.
fn promote_by_elimination(candidates: &mut [Candidate]) {
    let Some((best, rest)) = candidates.split_first_mut() else { return };
    let doubted = rest.iter().filter(|rival| rival.of_first_error && rival.doubted).count();
    let of_an_error = best.of_first_error && best.matches[0].role == Role::Error;
    if of_an_error && !best.doubted && doubted * 2 > rest.len() {
        best.certainty = best.certainty.min(Certainty::Likely);
    }
}

/// Once a cause is confirmed, rules out the unconfirmed causes of the same error. Also drops, without listing them,
/// the unconfirmed candidates that come only from a symptom or only from measurements.
fn drop_rivals_of_confirmed(candidates: &mut Vec<Candidate>, ruled_out: &mut Vec<RuledOut>) {
    let Some(best) = candidates.first().filter(|best| best.certainty == Certainty::Confirmed) else { return };
    let explained = format!("{} explains the error.", best.cause.as_str());
    let explains_first_error = best.of_first_error;
    candidates.retain(|candidate| {
        let only_a_guess = candidate.matches.iter().all(|found| found.role == Role::Symptom);
        let beaten = candidate.certainty != Certainty::Confirmed
            && (candidate.of_first_error && explains_first_error || only_a_guess);
        if beaten && !only_a_guess {
            let reason = if candidate.doubted { candidate.facts_against.join(" ") } else { explained.clone() };
            ruled_out.push(RuledOut { cause: candidate.cause, reason });
        }
        !beaten
    });
}

fn finding(candidate: Candidate, log: &Log, evidence: &Evidence) -> Finding {
    let Candidate { cause, certainty, matches, .. } = candidate;
    let own_removal = own_removals::find(&matches, evidence).filter(|_| cause == Cause::RemovedExternally);
    // The message's meaning guesses at who removed the file, which the audit log has settled.
    let meaning = matches.first().filter(|_| own_removal.is_none()).map(|first| first.message.meaning.clone());
    let other_file = cause == Cause::NotSharedMemory && scoring::is_only_bus_error(&matches, evidence);
    let summary = if other_file { Some(advice::OTHER_MAPPED_FILE) } else { advice::summary(cause) };
    let summary = own_removal
        .map(|_| own_removals::SUMMARY)
        .or(summary)
        .map(String::from)
        .or(meaning.clone())
        .unwrap_or_default();
    // One line can hold several messages, such as a program's error and its errno.
    let mut quoted = matches.clone();
    quoted.dedup_by(|later, earlier| later.quote == earlier.quote || later.line == earlier.line);
    let mut quotes = Vec::from_iter(quoted.iter().take(MAX_QUOTES).map(|found| quote(found, evidence)));
    // A message's meaning describes its usual cause, and would mislead under another cause.
    let meaning_applies = |first: &&LogMatch| first.role == Role::Symptom || first.message.usual_cause() == Some(cause);
    let meaning =
        Vec::from_iter(meaning.filter(|meaning| *meaning != summary && matches.first().is_some_and(meaning_applies)));
    // A short report shows the first two lines. Under `run`, the error itself is already on the screen.
    let first_quote = Vec::from_iter(quotes.drain(..quotes.len().min(evidence.job.is_none().into())));
    let (measured, other) =
        if candidate.is_measured { (candidate.facts, Vec::new()) } else { (Vec::new(), candidate.facts) };
    let facts = [first_quote, log_facts::describe(cause, log), measured, meaning, quotes, other].concat();
    let confirmed = certainty == Certainty::Confirmed;
    let only_warned = !matches.is_empty() && matches.iter().all(|found| found.role == Role::Warning);
    Finding {
        cause,
        certainty,
        severity: if only_warned { Severity::Warning } else { Severity::Critical },
        summary,
        evidence: facts,
        check: if confirmed { None } else { advice::check(cause, &matches) },
        fixes: match own_removal {
            Some(removal) => own_removals::fixes(removal),
            None => FixContext::with_log(evidence, log, &matches, confirmed).fixes(cause),
        },
        will_not_help: advice::will_not_help(cause),
    }
}

fn quote(found: &LogMatch, evidence: &Evidence) -> String {
    let source = match evidence.job {
        Some(_) => "The job printed".into(),
        None => format!("Line {}", text::number(found.line)),
    };
    format!("{source}: \"{}\"", found.quote)
}
