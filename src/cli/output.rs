//! Standard output, for people and for programs.

use std::io::{self, BufWriter, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub const HEADING: Style = Style::new().bold();
pub const QUIET: Style = Style::new().dimmed();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const DANGER: Style = AnsiColor::Red.on_default().bold();

/// Styles written here reach only a terminal, and only without `NO_COLOR`.
pub fn styled_stdout() -> impl Write {
    BufWriter::new(anstream::stdout().lock())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// A JSON list whose entries are made as they are written, so that a long one takes no memory.
pub struct Streamed<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Streamed<I> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// For sentences that may have names in them.
pub fn write_lines(out: &mut impl Write, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    lines.into_iter().try_for_each(|line| writeln!(out, "{}", crate::text::printable(&line)))
}

/// How alarming a usage ratio is.
pub fn ratio_style(ratio: f64) -> Style {
    match ratio {
        0.9.. => DANGER,
        0.75.. => WARNING,
        _ => Style::new(),
    }
}
