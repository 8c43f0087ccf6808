//! Prints tables with aligned columns. Every cell is escaped here, so that no caller can forget to do so.

use std::io::{self, Write};

use anstyle::Style;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use super::output::{HEADING, QUIET, ratio_style};
use crate::model::Usage;
use crate::text;

/// One long name must not push every other row's figures off the screen.
const MAX_COLUMN_WIDTH: usize = 48;

/// The text as a column shows it.
pub fn fit_column(text: &str) -> String {
    cut_middle(text, MAX_COLUMN_WIDTH, '…')
}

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
        // The last column is never shortened.
        row[..N - 1].iter_mut().for_each(|cell| cell.text = fit_column(&cell.text));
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

    /// Writes the table. If it has fewer than `total` rows, also says how many are left out and which flag shows them.
    pub fn write_truncated(&self, out: &mut impl Write, total: usize, flag_for_all: &str) -> io::Result<()> {
        self.write(out)?;
        match total.saturating_sub(self.rows.len() - 1) {
            0 => Ok(()),
            more => writeln!(out, "{QUIET}... and {} more ({flag_for_all}){QUIET:#}", text::number(more as u64)),
        }
    }
}

/// Shortens `text` to `width` columns. The middle is replaced, since names tend to differ at their ends.
pub fn cut_middle(text: &str, width: usize, ellipsis: char) -> String {
    if text.width() <= width {
        return text.into();
    }
    let (start, _) = text.unicode_truncate(width / 2);
    let (end, _) = text.unicode_truncate_start(width.saturating_sub(1) / 2);
    format!("{start}{ellipsis}{end}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_with_wide_and_control_characters() {
        let mut table = Table::new([Column::Left("NAME"), Column::Right("N")]);
        table.push(["模型".into(), "10".into()]);
        table.push(["a\nb".into(), "5".into()]);
        let mut out = anstream::StripStream::new(Vec::new());
        table.write_truncated(&mut out, 3, "--all").unwrap();
        assert_eq!(
            String::from_utf8(out.into_inner()).unwrap(),
            "NAME   N\n模型  10\na\\nb   5\n... and 1 more (--all)\n"
        );
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        let name = cut_middle(&format!("start{}end", "模".repeat(100)), MAX_COLUMN_WIDTH, '…');
        assert!(name.starts_with("start") && name.ends_with("end") && name.width() <= MAX_COLUMN_WIDTH, "{name}");
    }
}
