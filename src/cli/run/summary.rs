//! Formats the messages that `run` prints while the job runs and after it ends.

use std::io::{self, Write};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::cli::findings::{self, Layout};
use crate::cli::output::{HEADING, ratio_style};
use crate::diagnosis::{Diagnosis, Finding, sizing};
use crate::forecast::amount_text;
use crate::model::{Resource, Usage};
use crate::run::observe::WatchEvent;
use crate::run::{JobState, LeftBehind, Peaks, ProcessPeak, RunReport};
use crate::text;

/// How many files or processes are named. The JSON report lists them all.
const MAX_EXAMPLES: usize = 2;
/// Killed workers leave a few pages each, which are not worth a line beside a finding.
const MIN_LEFT_BYTES: u64 = 1 << 20;
const TITLE_WIDTH: usize = 13;

pub fn write(out: &mut impl Write, event: WatchEvent, finds_holders: bool, layout: Layout) -> io::Result<()> {
    let has_finding = match event {
        WatchEvent::Ended { report, .. } => !report.diagnosis.findings.is_empty() || !report.warnings.growth.is_empty(),
        _ => !matches!(event, WatchEvent::StderrClosed),
    };
    // What comes above and below the finding is formatted first, so that the finding knows how many lines are left.
    let (mut above, mut below) = (Vec::from_iter(has_finding.then_some(b'\n')), Vec::new());
    let (mut diagnosis, mut warnings) = (None, &[][..]);
    match event {
        WatchEvent::Warning(finding) => {
            headline(&mut above, "the job is near a limit.")?;
            warnings = std::slice::from_ref(finding);
        }
        WatchEvent::Error(report) => {
            headline(&mut above, "the job printed an error and is still running. The job may have hung.")?;
            diagnosis = Some(&report.diagnosis);
            write_holders(&mut below, report, finds_holders, layout)?;
        }
        WatchEvent::StderrClosed => headline(
            &mut above,
            "the job closed its standard error, so its report will not be printed. Use --report FILE to save the report.",
        )?,
        WatchEvent::Ended { report, just_printed, .. } => {
            let growth = &report.warnings.growth[..];
            headline(&mut above, &outcome(report, just_printed))?;
            // The evidence has the peaks that matter to a finding, and two warnings leave no room for them.
            let with_peaks = report.diagnosis.findings.is_empty() && growth.len() < 2 || layout.max_lines.is_none();
            (diagnosis, warnings) = (Some(&report.diagnosis).filter(|_| !just_printed), growth);
            if report.duration_seconds.is_some() {
                write_holders(&mut below, report, finds_holders, layout)?;
                write_rows(&mut below, report, with_peaks, layout.width)?;
            }
        }
    }
    if let Some(diagnosis) = diagnosis {
        let rest = layout.beside(&above).beside(&below);
        findings::write_diagnosis(&mut above, diagnosis, rest)?;
    }
    let rest = layout.beside(&above).beside(&below);
    findings::write_warnings(&mut above, warnings, rest)?;
    if layout.max_lines.is_none() && has_finding && !below.is_empty() {
        above.push(b'\n');
    }
    out.write_all(&[above, below].concat())
}

fn headline(out: &mut impl Write, message: &str) -> io::Result<()> {
    writeln!(out, "{HEADING}shmwarden:{HEADING:#} {message}")
}

fn outcome(report: &RunReport, just_printed: bool) -> String {
    let signal =
        report.signal.map(|signal| Signal::try_from(signal).map_or(format!("signal {signal}"), |s| s.to_string()));
    let outcome = match (report.state, signal) {
        (JobState::Succeeded, _) => "the job succeeded".into(),
        (_, Some(signal)) => format!("the job was ended by {signal}"),
        (_, None) => format!("the job failed with status {}", report.exit_code.unwrap_or(0)),
    };
    let Some(seconds) = report.duration_seconds else {
        let known =
            if report.diagnosis == Diagnosis::default() { "nothing more is" } else { "only the job's memory use is" };
        return format!("{outcome}. The watcher died or hung, so {known} known.");
    };
    let time = if seconds < 10.0 { format!("{seconds:.1}s") } else { text::duration(Duration::from_secs_f64(seconds)) };
    let has_succeeded = report.state == JobState::Succeeded;
    let outcome = format!("{outcome} {} {time}", if has_succeeded { "in" } else { "after" });
    match report.diagnosis.findings.first() {
        Some(first) if just_printed => format!("{outcome}. See {} above.", first.cause.as_str()),
        Some(_) if has_succeeded => format!("{outcome}, but it printed an error."),
        None if !has_succeeded => format!("{outcome}. Nothing points to shared memory."),
        _ => format!("{outcome}."),
    }
}

/// Writes a title, and a message beside it.
fn row_writer(out: &mut impl Write, width: Option<usize>) -> impl FnMut(&str, &str) -> io::Result<()> {
    move |title, message| findings::write_prose(out, &format!("  {title:<TITLE_WIDTH$}"), message, width)
}

fn write_holders(out: &mut impl Write, report: &RunReport, finds_holders: bool, layout: Layout) -> io::Result<()> {
    let mut row = row_writer(out, layout.width);
    let Some(found) = &report.holders else {
        let is_leak = |finding: &Finding| finding.fixes.first().is_some_and(|fix| fix.id == "copy_tensors");
        return match finds_holders {
            true => row(
                "held by",
                "nothing: no Python process reported many shared tensors. python -I and -E skip the search.",
            ),
            false if report.diagnosis.findings.iter().take(1).chain(report.warnings.iter()).any(is_leak) => {
                row("next", "`run --find-holders` names the variable that keeps them.")
            }
            false => Ok(()),
        };
    };
    let shown = if layout.max_lines.is_some() { (MAX_EXAMPLES, 1) } else { (usize::MAX, usize::MAX) };
    for holder in found.holders.iter().take(shown.0) {
        row(
            "held by",
            &format!("{}: {}, {}", holder.path, text::counted(holder.tensors, "tensor"), text::bytes(holder.bytes)),
        )?;
        for line in holder.lines.iter().take(shown.1) {
            let source = line.text.as_ref().map(|text| format!(": {text}")).unwrap_or_default();
            row("", &format!("{}:{}{source}", line.file, line.line))?;
        }
    }
    let why = if found.complete { "" } else { "; the search reached its limit" };
    let (untraced, all) = (text::number(found.untraced), text::counted(found.tensors, "tensor"));
    row("not traced", &format!("{untraced} of {all} in process {}{why}", found.pid))
}

fn write_rows(out: &mut impl Write, report: &RunReport, with_peaks: bool, width: Option<usize>) -> io::Result<()> {
    if with_peaks {
        write_peaks(out, &report.peaks)?;
    }
    let mut row = row_writer(out, width);
    if let Some(bytes) = report.peaks.rescued_bytes.filter(|_| with_peaks) {
        row("rescued", &format!("{} of tensors outside /dev/shm", text::bytes(bytes)))?;
    }
    let or_rescue = if report.peaks.rescued_bytes > Some(0) { ", or --rescue" } else { "" };
    match report.shm_size_needed_bytes {
        Some(_) if report.peaks.job_shm_bytes == Some(0) && or_rescue.is_empty() => {
            row("needs", "no /dev/shm, judging by the samples")?
        }
        Some(bytes) => row(
            "needs",
            &format!("a /dev/shm of {} (--shm-size={}){or_rescue}", text::bytes(bytes), sizing::flag_size(bytes)),
        )?,
        None => {}
    }
    if let Some(left) = &report.left_behind {
        if with_peaks || left.files.iter().map(|file| file.allocated_bytes).sum::<u64>() >= MIN_LEFT_BYTES {
            row("left behind", &files_text(left))?;
        }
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
        writeln!(
            out,
            "  {title:<TITLE_WIDTH$}{used} of {limit} ({style}{percent}{style:#}){}",
            text::printable(&remark)
        )
    };
    let is_shared = |&own: &u64| peaks.shm_bytes.is_some_and(|all| text::bytes(all.used) != text::bytes(own));
    let own = peaks.job_shm_bytes.filter(is_shared).map(|own| format!(", {} of it this job's", text::bytes(own)));
    row("/dev/shm", Resource::ShmBytes, peaks.shm_bytes, own.unwrap_or_default())?;
    row("quota", Resource::ShmBytes, peaks.shm_quota, " in /dev/shm".into())?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::findings::MAX_LINES;
    use crate::diagnosis::{self, Evidence, JobGrowth, JobStatus, KeptTensors, Log, SteadyRise, WorkerMemory};

    #[test]
    fn a_short_report_shows_both_growth_warnings() {
        let rise = SteadyRise { from: 1, to: 300, elapsed: Duration::from_secs(5) };
        let fds = Some(Usage { used: 320, limit: 1024 });
        let growth = JobGrowth {
            tensors: Some(KeptTensors { count: rise, fds, ..KeptTensors::default() }),
            worker_memory: Some(WorkerMemory { bytes: rise, ..WorkerMemory::default() }),
        };
        let mut report = RunReport::from_status(JobStatus::Exited(0));
        report.duration_seconds = Some(5.0);
        (report.peaks.shm_bytes, report.peaks.cgroup_memory) = (fds, fds);
        report.warnings.growth =
            diagnosis::growth_warnings(&Log::default(), &Evidence { growth, ..Evidence::default() });
        let event = WatchEvent::Ended { report: &report, just_printed: false, mid_line: [false; 2] };
        let mut out = Vec::new();
        write(&mut out, event, false, Layout { max_lines: Some(MAX_LINES), width: None }).unwrap();
        let said = String::from_utf8(out).unwrap();
        assert!(said.contains("fd_limit (warning)") && said.contains("node_memory (warning)"), "{said}");
        assert!(said.contains("clone()") && said.lines().count() <= MAX_LINES, "{said}");
    }
}
