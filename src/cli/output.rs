//! Writes styled text and JSON to standard output.

use std::io::{self, BufWriter, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub const HEADING: Style = Style::new().bold();
pub const QUIET: Style = Style::new().dimmed();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const DANGER: Style = AnsiColor::Red.on_default().bold();

/// At or above these usage ratios, a figure is shown in yellow and in red.
pub const WARNING_RATIO: f64 = 0.75;
pub const DANGER_RATIO: f64 = 0.9;

/// Strips the styles if standard output is not a terminal or `NO_COLOR` is set.
pub fn styled_stdout() -> impl Write {
    BufWriter::new(anstream::stdout().lock())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// A JSON list whose entries are built as they are written, so that a long list needs no memory.
pub struct Streamed<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Streamed<I> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Escapes each line, since it may contain names that users chose.
pub fn write_lines(out: &mut impl Write, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    lines.into_iter().try_for_each(|line| writeln!(out, "{}", crate::text::printable(&line)))
}

/// The colour for a usage ratio.
pub fn ratio_style(ratio: f64) -> Style {
    match ratio {
        DANGER_RATIO.. => DANGER,
        WARNING_RATIO.. => WARNING,
        _ => Style::new(),
    }
}
