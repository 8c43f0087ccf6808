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

/// How alarming a usage ratio is.
pub fn ratio_style(ratio: f64) -> Style {
    match ratio {
        0.9.. => DANGER,
        0.75.. => WARNING,
        _ => Style::new(),
    }
}
