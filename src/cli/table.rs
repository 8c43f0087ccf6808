//! Aligned columns. Every cell is escaped here, so no caller can forget to.

use std::io::{self, Write};

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::output::{HEADING, QUIET, ratio_style};
use crate::model::Usage;
use crate::text;

/// One long name must not push every other row's figures off the screen.
const WIDEST_COLUMN: usize = 48;

pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

pub struct Cell {
    text: String,
    style: Style,
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: text::printable(text.as_ref()).into_owned(), style: Style::new() }
    }
}

impl Cell {
    pub fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// `?` for a figure that could not be read.
    pub fn known<T>(figure: Option<T>, format: impl Fn(T) -> String) -> Self {
        figure.map_or_else(|| "?".into(), |figure| format(figure).into())
    }

    /// `-` for something that does not apply.
    pub fn optional(text: Option<impl AsRef<str>>) -> Self {
        text.map_or_else(|| "-".into(), Self::from)
    }

    /// A percentage, coloured as it nears the limit.
    pub fn ratio(usage: Option<Usage>) -> Self {
        let ratio = usage.map(Usage::ratio);
        Self::optional(ratio.map(text::percent)).styled(ratio_style(ratio.unwrap_or(0.0)))
    }
}

pub struct Table<const N: usize> {
    columns: [Column; N],
    rows: Vec<[Cell; N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(columns: [Column; N]) -> Self {
        let titles =
            columns.each_ref().map(|(Column::Left(title) | Column::Right(title))| Cell::from(title).styled(HEADING));
        Self { columns, rows: vec![titles] }
    }

    pub fn push(&mut self, mut row: [Cell; N]) {
        // The last column is free to run on.
        row[..N - 1].iter_mut().for_each(|cell| shorten(&mut cell.text));
        self.rows.push(row);
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let widths: [usize; N] =
            std::array::from_fn(|i| self.rows.iter().map(|row| row[i].text.width()).max().unwrap_or(0));
        for row in &self.rows {
            for (i, Cell { text, style }) in row.iter().enumerate() {
                let last = i == N - 1;
                let padding = widths[i] - text.width();
                let (before, after) = match self.columns[i] {
                    Column::Right(_) => (padding, 0),
                    Column::Left(_) => (0, if last { 0 } else { padding }),
                };
                write!(out, "{:before$}{style}{text}{style:#}{:after$}{}", "", "", if last { "\n" } else { "  " })?;
            }
        }
        Ok(())
    }

    /// Also says how many of `total` rows were left out, and how to get them.
    pub fn write_top(&self, out: &mut impl Write, total: usize, how: &str) -> io::Result<()> {
        self.write(out)?;
        match total.saturating_sub(self.rows.len() - 1) {
            0 => Ok(()),
            more => writeln!(out, "{QUIET}... and {} more ({how}){QUIET:#}", text::number(more as u64)),
        }
    }
}

/// Cuts out the middle, since names tend to differ at their ends.
fn shorten(text: &mut String) {
    if text.width() <= WIDEST_COLUMN {
        return;
    }
    let half = |chars: &mut dyn Iterator<Item = char>| -> usize {
        let mut width = 0;
        let fits = |c: &char| {
            width += c.width().unwrap_or(0);
            width < WIDEST_COLUMN / 2
        };
        chars.take_while(fits).map(char::len_utf8).sum()
    };
    let (start, end) = (half(&mut text.chars()), text.len() - half(&mut text.chars().rev()));
    if start < end {
        text.replace_range(start..end, "…");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_names_hold() {
        let mut table = Table::new([Column::Left("NAME"), Column::Right("N")]);
        table.push(["模型".into(), "10".into()]);
        table.push(["a\nb".into(), "5".into()]);
        let mut out = anstream::StripStream::new(Vec::new());
        table.write_top(&mut out, 3, "--all").unwrap();
        assert_eq!(
            String::from_utf8(out.into_inner()).unwrap(),
            "NAME   N\n模型  10\na\\nb   5\n... and 1 more (--all)\n"
        );
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        let mut name = format!("start{}end", "模".repeat(100));
        shorten(&mut name);
        assert!(name.starts_with("start") && name.ends_with("end") && name.width() <= WIDEST_COLUMN, "{name}");
    }
}
