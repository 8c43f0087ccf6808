//! Prints findings. They quote logs and names, so every line is escaped here.

mod short;

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use clap::builder::PossibleValuesParser;
use textwrap::WordSplitter;

use super::output::{DANGER, HEADING, QUIET, WARNING};
use crate::diagnosis::{Certainty, Diagnosis, Finding, Fix, Severity, UserSettings};
use crate::model::Place;
use crate::text;

const SNIPPET: Style = AnsiColor::Cyan.on_default();
/// Longer lines are hard to read.
const MAX_PROSE_WIDTH: usize = 100;
/// The length of a report without `--all`. It leaves room for the error on a terminal of 24 lines.
pub const MAX_LINES: usize = 20;

#[derive(clap::Args)]
pub struct AllFlag {
    /// Print all the evidence, fixes and other possible causes, not only the first twenty lines' worth
    #[arg(long, short)]
    pub all: bool,
}

/// How to lay out a report.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The lines that are left for the report. `None` with `--all`.
    pub max_lines: Option<usize>,
    pub width: Option<usize>,
}

impl AllFlag {
    pub fn layout(&self, stream: &impl IsTerminal) -> Layout {
        Layout { max_lines: (!self.all).then_some(MAX_LINES), width: width_of(stream) }
    }
}

impl Layout {
    /// The layout for what is left beside `text`.
    pub fn beside(self, text: &[u8]) -> Self {
        Self { max_lines: self.max_lines.map(|lines| lines.saturating_sub(count_lines(text, self.width))), ..self }
    }
}

/// The rows that `text` takes. A snippet is not wrapped here, but the terminal wraps it.
fn count_lines(text: &[u8], width: Option<usize>) -> usize {
    let rows = |line: &str| width.map_or(1, |width| textwrap::core::display_width(line).div_ceil(width).max(1));
    String::from_utf8_lossy(text).lines().map(rows).sum()
}

#[derive(clap::Args)]
pub struct PlaceFlag {
    /// Where the job runs, which decides the form of the fixes [default: detected from this machine and the log]
    #[arg(long, value_name = "PLACE", value_parser = PossibleValuesParser::new(Place::NAMED.map(|(name, _)| name)))]
    place: Option<String>,
}

impl PlaceFlag {
    pub fn place(&self) -> Option<Place> {
        let given = self.place.as_deref()?;
        Place::NAMED.into_iter().find(|(name, _)| *name == given).map(|(_, place)| place)
    }

    /// The settings for a command whose fixes do not depend on the config.
    pub fn settings(&self) -> UserSettings {
        UserSettings { place: self.place(), ..UserSettings::default() }
    }
}

/// The column at which to wrap prose. `None` for a file or a pipe, so that grep finds a whole sentence on one line.
pub fn width_of(stream: &impl IsTerminal) -> Option<usize> {
    let columns = || ratatui::crossterm::terminal::size().map_or(0, |(columns, _)| usize::from(columns));
    stream.is_terminal().then(|| Some(columns()).filter(|&columns| columns >= 40).unwrap_or(80).min(MAX_PROSE_WIDTH))
}

pub fn write_diagnosis(out: &mut impl Write, diagnosis: &Diagnosis, layout: Layout) -> io::Result<()> {
    match layout.max_lines {
        Some(max_lines) => short::write_diagnosis(out, diagnosis, max_lines, layout.width),
        None => write_whole_diagnosis(out, diagnosis, layout.width),
    }
}

/// Writes the warnings of `run`.
pub fn write_warnings(out: &mut impl Write, warnings: &[Finding], layout: Layout) -> io::Result<()> {
    match layout.max_lines {
        Some(max_lines) => short::write_warnings(out, warnings, max_lines, layout.width),
        None => warnings.iter().try_for_each(|warning| write_risk(out, warning, usize::MAX, layout.width)),
    }
}

/// Writes the likeliest cause in full, and the other causes more briefly.
fn write_whole_diagnosis(out: &mut impl Write, diagnosis: &Diagnosis, width: Option<usize>) -> io::Result<()> {
    let mut page = Page { out, width };
    let mut findings = diagnosis.findings.iter();
    if let Some(first) = findings.next() {
        page.heading(first, first.certainty.into())?;
        page.evidence(&first.evidence)?;
        page.check(first)?;
        page.fixes(&first.fixes)?;
        page.list("What will not help", &first.will_not_help)?;
        for other in findings {
            writeln!(page.out)?;
            page.heading(other, other.certainty.into())?;
            page.evidence(other.evidence.iter().filter(|line| !first.evidence.contains(line)))?;
            page.check(other)?;
            let shown = if other.certainty == Certainty::Possible { 1 } else { other.fixes.len() };
            page.fixes(&other.fixes[..shown.min(other.fixes.len())])?;
        }
    }
    let ruled_out = diagnosis.ruled_out.iter().map(|out| format!("{}: {}", out.cause.as_str(), out.reason));
    page.list("Ruled out", &Vec::from_iter(ruled_out))?;
    for (index, note) in diagnosis.notes.iter().enumerate() {
        if index > 0 || !diagnosis.findings.is_empty() {
            writeln!(page.out)?;
        }
        page.prose("", note, Style::new())?;
    }
    Ok(())
}

/// Writes a finding about a failure that has not happened yet, with its first `fixes` fixes. If all of
/// those need privileges, one fix that needs none is added.
pub fn write_risk(out: &mut impl Write, finding: &Finding, fixes: usize, width: Option<usize>) -> io::Result<()> {
    let mut page = Page { out, width };
    page.heading(finding, finding.severity.into())?;
    page.evidence(&finding.evidence)?;
    let (shown, rest) = finding.fixes.split_at(fixes.min(finding.fixes.len()));
    let unprivileged = rest.iter().find(|fix| !fix.needs_admin).filter(|_| shown.iter().all(|fix| fix.needs_admin));
    shown.iter().chain(unprivileged).try_for_each(|fix| page.fix("  > ", fix))
}

/// Writes fixes without a title.
pub fn write_fixes(out: &mut impl Write, fixes: &[Fix], width: Option<usize>) -> io::Result<()> {
    let mut page = Page { out, width };
    fixes.iter().try_for_each(|fix| page.fix("  > ", fix))
}

/// Writes a paragraph after `lead`. Later lines are indented by the length of `lead`.
pub fn write_prose(out: &mut impl Write, lead: &str, prose: &str, width: Option<usize>) -> io::Result<()> {
    Page { out, width }.prose(lead, prose, Style::new())
}

struct Page<'a, W> {
    out: &'a mut W,
    width: Option<usize>,
}

impl<W: Write> Page<'_, W> {
    fn heading(&mut self, finding: &Finding, grade: &str) -> io::Result<()> {
        let style = match (finding.severity, finding.certainty) {
            (_, Certainty::Possible) => HEADING,
            (Severity::Critical, _) => DANGER,
            (Severity::Warning, _) => WARNING.bold(),
        };
        self.prose("", &format!("{} ({grade}): {}", finding.cause.as_str(), finding.summary), style)
    }

    fn evidence<'a>(&mut self, lines: impl IntoIterator<Item = &'a String>) -> io::Result<()> {
        lines.into_iter().try_for_each(|line| self.prose("  - ", line, Style::new()))
    }

    fn check(&mut self, finding: &Finding) -> io::Result<()> {
        let Some(check) = &finding.check else { return Ok(()) };
        self.prose("  ? ", &format!("{}:", check.summary), Style::new())?;
        self.snippet(&check.command)
    }

    fn fixes(&mut self, fixes: &[Fix]) -> io::Result<()> {
        if let [only] = fixes {
            return self.fix("  > ", only);
        }
        for (index, fix) in fixes.iter().enumerate() {
            if index == 0 {
                writeln!(self.out, "\n{HEADING}Fixes, best first{HEADING:#}")?;
            }
            self.fix(&format!("{:>3}. ", index + 1), fix)?;
        }
        Ok(())
    }

    fn fix(&mut self, lead: &str, fix: &Fix) -> io::Result<()> {
        let end = if fix.snippet.is_some() { ':' } else { '.' };
        self.prose(lead, &format!("{}{end}", fix.summary), Style::new())?;
        fix.snippet.as_deref().map_or(Ok(()), |snippet| self.snippet(snippet))
    }

    /// Never wrapped, so that it can be pasted.
    fn snippet(&mut self, snippet: &str) -> io::Result<()> {
        snippet.lines().try_for_each(|line| writeln!(self.out, "        {SNIPPET}{}{SNIPPET:#}", text::printable(line)))
    }

    fn list(&mut self, title: &str, lines: &[String]) -> io::Result<()> {
        if !lines.is_empty() {
            writeln!(self.out, "\n{HEADING}{title}{HEADING:#}")?;
        }
        lines.iter().try_for_each(|line| self.prose("  - ", line, QUIET))
    }

    fn prose(&mut self, lead: &str, prose: &str, style: Style) -> io::Result<()> {
        self.prose_within(lead, prose, style, usize::MAX)
    }

    fn prose_within(&mut self, lead: &str, prose: &str, style: Style, max_lines: usize) -> io::Result<()> {
        let prose = text::printable(prose);
        let width = self.width.map_or(usize::MAX, |width| width.saturating_sub(lead.len()));
        // Paths and flags stay in one piece, so that they can be copied.
        let options = textwrap::Options::new(width).break_words(false).word_splitter(WordSplitter::NoHyphenation);
        let lines = textwrap::wrap(&prose, options);
        for (index, line) in lines.iter().take(max_lines).enumerate() {
            let cut = if index + 1 == max_lines && lines.len() > max_lines { "…" } else { "" };
            writeln!(self.out, "{:1$}{style}{line}{cut}{style:#}", if index == 0 { lead } else { "" }, lead.len())?;
        }
        Ok(())
    }
}
