//! Formats the messages that `run` prints while the job runs and after it ends.

use std::io::{self, Write};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::cli::findings;
use crate::cli::output::{HEADING, ratio_style};
use crate::diagnosis::sizing;
use crate::forecast::amount_text;
use crate::model::{Resource, Usage};
use crate::run::observe::WatchEvent;
use crate::run::{JobState, LeftBehind, Peaks, ProcessPeak, RunReport};
use crate::text;

/// How many files or processes are named. The JSON report lists them all.
const MAX_EXAMPLES: usize = 2;
/// Enough for the first fix and an alternative, without burying the job's own output.
const FIXES_IN_WARNING: usize = 2;

pub fn write(out: &mut impl Write, event: WatchEvent, width: Option<usize>) -> io::Result<()> {
    let has_finding = match event {
        WatchEvent::Ended { report, .. } => !report.diagnosis.findings.is_empty(),
        _ => !matches!(event, WatchEvent::StderrClosed),
    };
    if has_finding {
        // Separates a finding from the traceback above it.
        writeln!(out)?;
    }
    match event {
        WatchEvent::Warning(finding) => {
            headline(out, "the job is near a limit.")?;
            findings::write_risk(out, finding, FIXES_IN_WARNING, width)
        }
        WatchEvent::Error(report) => {
            headline(out, "the job printed an error and is still running. The job may have hung.")?;
            findings::write_diagnosis(out, &report.diagnosis, width)
        }
        WatchEvent::StderrClosed => headline(
            out,
            "the job closed its standard error, so its report will not be printed. Use --report FILE to save the report.",
        ),
        WatchEvent::Ended { report, just_printed, .. } => write_end(out, report, just_printed, width),
    }
}

fn headline(out: &mut impl Write, message: &str) -> io::Result<()> {
    writeln!(out, "{HEADING}shmwarden:{HEADING:#} {message}")
}

fn write_end(out: &mut impl Write, report: &RunReport, just_printed: bool, width: Option<usize>) -> io::Result<()> {
    let signal =
        report.signal.map(|signal| Signal::try_from(signal).map_or(format!("signal {signal}"), |s| s.to_string()));
    let outcome = match (report.state, signal) {
        (JobState::Succeeded, _) => "the job succeeded".into(),
        (_, Some(signal)) => format!("the job was ended by {signal}"),
        (_, None) => format!("the job failed with status {}", report.exit_code.unwrap_or(0)),
    };
    let Some(seconds) = report.duration_seconds else {
        return headline(out, &format!("{outcome}. The watcher died or hung, so nothing more is known."));
    };
    let time = if seconds < 10.0 { format!("{seconds:.1}s") } else { text::duration(Duration::from_secs_f64(seconds)) };
    let outcome = format!("{outcome} {} {time}", if report.state == JobState::Succeeded { "in" } else { "after" });
    match report.diagnosis.findings.first() {
        Some(first) if just_printed => headline(out, &format!("{outcome}. See {} above.", first.cause.as_str()))?,
        Some(_) => {
            let but = if report.state == JobState::Succeeded { ", but it printed an error" } else { "" };
            headline(out, &format!("{outcome}{but}."))?;
            findings::write_diagnosis(out, &report.diagnosis, width)?;
            writeln!(out, "\n{HEADING}Peaks{HEADING:#}")?;
        }
        None => {
            let no_cause = if report.state == JobState::Failed { " Nothing points to shared memory." } else { "" };
            headline(out, &format!("{outcome}.{no_cause}"))?;
            findings::write_diagnosis(out, &report.diagnosis, width)?;
        }
    }
    write_peaks(out, &report.peaks)?;
    let mut row = |title: &str, message: &str| findings::write_prose(out, &format!("  {title:<13}"), message, width);
    match report.shm_size_needed_bytes {
        Some(_) if report.peaks.job_shm_bytes == Some(0) => row("needs", "no /dev/shm, judging by the samples")?,
        Some(bytes) => {
            row("needs", &format!("a /dev/shm of {} (--shm-size={})", text::bytes(bytes), sizing::flag_size(bytes)))?
        }
        None => {}
    }
    if let Some(left) = &report.left_behind {
        row("left behind", &files_text(left))?;
        processes_text(left).map_or(Ok(()), |message| row("still runs", &message))?;
    }
    if !report.unread_output.is_empty() {
        let (names, was) =
            (report.unread_output.join(" and "), if report.unread_output.len() > 1 { "were" } else { "was" });
        row("note", &format!("The job's {names} {was} not read. `shmwarden explain` reads a saved log."))?;
    }
    if report.output_skipped {
        row("note", "Some output came too fast to be searched. `shmwarden explain` reads all of a saved log.")?;
    }
    Ok(())
}

fn write_peaks(out: &mut impl Write, peaks: &Peaks) -> io::Result<()> {
    let mut row = |title: &str, resource, usage: Option<Usage>, remark: String| {
        let Some(usage) = usage else { return Ok(()) };
        let (used, limit) = (amount_text(resource, usage.used), amount_text(resource, usage.limit));
        let (style, percent) = (ratio_style(usage.ratio()), text::percent(usage.ratio()));
        writeln!(out, "  {title:<13}{used} of {limit} ({style}{percent}{style:#}){}", text::printable(&remark))
    };
    let is_shared = |&own: &u64| peaks.shm_bytes.is_some_and(|all| text::bytes(all.used) != text::bytes(own));
    let own = peaks.job_shm_bytes.filter(is_shared).map(|own| format!(", {} of it this job's", text::bytes(own)));
    row("/dev/shm", Resource::ShmBytes, peaks.shm_bytes, own.unwrap_or_default())?;
    row("inodes", Resource::ShmInodes, peaks.shm_inodes.filter(|usage| usage.ratio() >= 0.5), String::new())?;
    let per_process =
        [("open files", Resource::OpenFds, &peaks.open_fds), ("mappings", Resource::Mappings, &peaks.mappings)];
    for (title, resource, peak) in per_process {
        if let Some(ProcessPeak { usage, pid, command }) = peak {
            row(title, resource, Some(*usage), format!(" in {command} (pid {pid})"))?;
        }
    }
    row("memory", Resource::CgroupMemory, peaks.cgroup_memory, " in its cgroup".into())
}

fn files_text(left: &LeftBehind) -> String {
    if left.files.is_empty() {
        return "nothing in /dev/shm".into();
    }
    let bytes = text::bytes(left.files.iter().map(|file| file.allocated_bytes).sum());
    let names = examples(left.files.iter().map(|file| file.name.clone()));
    let count = text::counted(left.files.len() as u64, "new file");
    format!("{count} in /dev/shm, {bytes}: {names}. `shmwarden gc` shows which can be removed.")
}

fn processes_text(left: &LeftBehind) -> Option<String> {
    let names = examples(left.processes.iter().map(|process| format!("{} (pid {})", process.command, process.pid)));
    (!left.processes.is_empty()).then_some(names)
}

fn examples(all: impl ExactSizeIterator<Item = String>) -> String {
    let more = all.len().saturating_sub(MAX_EXAMPLES) as u64;
    let named = all.take(MAX_EXAMPLES).collect::<Vec<_>>().join(", ");
    if more == 0 { named } else { format!("{named} and {} more", text::number(more)) }
}
