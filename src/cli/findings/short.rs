//! The default form of a diagnosis, which fits on one screen with the error above it.

use std::io::{self, Write};

use anstyle::Style;

use super::Page;
use crate::cli::output::QUIET;
use crate::diagnosis::{Diagnosis, Finding, Fix};

const EVIDENCE_LINES: usize = 2;
/// A long quotation is cut after this many lines of the terminal.
const MAX_WRAPPED_LINES: usize = 2;

/// One part of the report, already formatted, so that its lines can be counted.
#[derive(Default)]
struct Part {
    text: Vec<u8>,
    lines: usize,
}

impl Part {
    fn new(width: Option<usize>, write: impl FnOnce(&mut Page<Vec<u8>>) -> io::Result<()>) -> io::Result<Self> {
        let mut text = Vec::new();
        write(&mut Page { out: &mut text, width })?;
        Ok(Self { lines: super::count_lines(&text, width), text })
    }
}

/// Writes the first finding in at most `max_lines`, unless its cause, evidence and best fix alone need more.
pub fn write_diagnosis(
    out: &mut impl Write,
    diagnosis: &Diagnosis,
    max_lines: usize,
    width: Option<usize>,
) -> io::Result<()> {
    let Some((first, others)) = diagnosis.findings.split_first() else {
        return super::write_whole_diagnosis(out, diagnosis, width);
    };
    let others = Vec::from_iter(others.iter().map(|finding| finding.cause.as_str())).join(", ");
    let also = if others.is_empty() { others } else { format!("Also possible: {others}. ") };
    let last =
        Part::new(width, |page| page.prose("", &format!("{also}--all shows all the evidence and fixes."), QUIET))?;
    write_finding(out, first, first.certainty.into(), &diagnosis.notes, max_lines.saturating_sub(last.lines), width)?;
    out.write_all(&last.text)
}

/// Writes the first warning with its fixes, and the cause and evidence of the others.
pub fn write_warnings(
    out: &mut impl Write,
    warnings: &[Finding],
    max_lines: usize,
    width: Option<usize>,
) -> io::Result<()> {
    let Some((first, others)) = warnings.split_first() else { return Ok(()) };
    let rest = Part::new(width, |page| {
        others.iter().try_for_each(|other| write_cause(page, other, other.severity.into()))?;
        if others.is_empty() { Ok(()) } else { page.prose("", "--all shows the fixes for each warning.", QUIET) }
    })?;
    write_finding(out, first, first.severity.into(), &[], max_lines.saturating_sub(rest.lines), width)?;
    out.write_all(&rest.text)
}

fn write_cause(page: &mut Page<Vec<u8>>, finding: &Finding, grade: &str) -> io::Result<()> {
    page.heading(finding, grade)?;
    let mut evidence = finding.evidence.iter().take(EVIDENCE_LINES);
    evidence.try_for_each(|line| page.prose_within("  - ", line, Style::new(), MAX_WRAPPED_LINES))
}

fn write_finding(
    out: &mut impl Write,
    finding: &Finding,
    grade: &str,
    notes: &[String],
    max_lines: usize,
    width: Option<usize>,
) -> io::Result<()> {
    let top = Part::new(width, |page| write_cause(page, finding, grade))?;
    let fix = |fix: &Fix| Part::new(width, |page| page.fix("  > ", fix));
    let best = finding.fixes.first().map(fix).transpose()?.unwrap_or_default();
    let mut room = max_lines.saturating_sub(top.lines + best.lines);
    let mut if_it_fits = |part: Part| room.checked_sub(part.lines).map(|rest| room = rest).map(|()| part);

    // The second fix is for those who cannot change the container, if there is such a fix.
    let (live, others): (Vec<_>, Vec<_>) = finding.fixes.iter().skip(1).partition(|fix| fix.id == Fix::GROW);
    let (mut others, privileged): (Vec<_>, Vec<_>) = others.into_iter().partition(|fix| !fix.needs_admin);
    others.extend(privileged);
    let second = others.into_iter().map(fix).collect::<io::Result<Vec<_>>>()?.into_iter().find_map(&mut if_it_fits);
    let notes = notes.iter().map(|note| Part::new(width, |page| page.prose("", note, Style::new())));
    let notes = Vec::from_iter(notes.collect::<io::Result<Vec<_>>>()?.into_iter().filter_map(&mut if_it_fits));
    let check = if_it_fits(Part::new(width, |page| page.check(finding))?);
    // If the best fix is a new container, a job that still runs can do without one.
    let live = live.first().filter(|_| finding.fixes[0].needs_admin).map(|live| fix(live)).transpose()?;
    let live = live.and_then(&mut if_it_fits);
    [top]
        .into_iter()
        .chain(check)
        .chain([best])
        .chain(live)
        .chain(second)
        .chain(notes)
        .try_for_each(|part| out.write_all(&part.text))
}
