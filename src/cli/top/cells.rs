//! One cell of a table: how it sorts and how it is painted. All text is escaped here.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use crate::cli::output::{DANGER_RATIO, WARNING_RATIO};
use crate::cli::table::cut_middle;
use crate::model::{Name, Pid, Usage};
use crate::text;

/// Less time left than this is shown in red.
const URGENT_TIME_LEFT: Duration = Duration::from_secs(600);

pub struct Glyphs {
    full: &'static str,
    empty: &'static str,
    /// The characters of a trend, lowest first.
    levels: [char; 8],
    ellipsis: char,
    pub descending: &'static str,
    pub ascending: &'static str,
    pub rule: &'static str,
}

impl Glyphs {
    pub const UNICODE: Self = Self {
        full: "█",
        empty: "░",
        levels: ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'],
        ellipsis: '…',
        descending: "▼",
        ascending: "▲",
        rule: "─",
    };
    pub const ASCII: Self = Self {
        full: "#",
        empty: ".",
        levels: ['_', '.', ':', '-', '=', '+', '*', '#'],
        ellipsis: '~',
        descending: "v",
        ascending: "^",
        rule: "-",
    };
}

pub enum Cell {
    /// Does not apply.
    Blank,
    /// Could not be read.
    Unknown,
    Text(Arc<str>),
    Word(&'static str, Style),
    Name(Name),
    Pid(Pid),
    Count(u64),
    Bytes(u64),
    /// A bar and a percentage.
    Bar(Usage),
    /// Oldest first.
    Trend(Vec<u64>),
    TimeLeft(Duration),
}

impl Cell {
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Blank | Self::Unknown)
    }

    /// The text that a filter searches.
    pub fn filter_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) => Some(text.as_ref().into()),
            Self::Word(word, _) => Some((*word).into()),
            Self::Name(name) => Some(name.text()),
            Self::Pid(pid) => Some(pid.to_string().into()),
            _ => None,
        }
    }

    /// Whether the default order puts the largest value first.
    pub fn sorts_descending(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Bytes(_) | Self::Bar(_) | Self::Trend(_))
    }

    /// Names sort alphabetically, amounts largest first, and times soonest first.
    pub fn compare(&self, other: &Self) -> Ordering {
        let growth = |values: &[u64]| values.last().map_or(0.0, |&last| (last as f64 + 1.0) / (values[0] as f64 + 1.0));
        match (self, other) {
            (Self::Pid(a), Self::Pid(b)) => a.cmp(b),
            (Self::Name(a), Self::Name(b)) => a.cmp(b),
            (Self::Count(a), Self::Count(b)) | (Self::Bytes(a), Self::Bytes(b)) => b.cmp(a),
            (Self::Bar(a), Self::Bar(b)) => b.ratio().total_cmp(&a.ratio()),
            (Self::Trend(a), Self::Trend(b)) => growth(b).total_cmp(&growth(a)),
            (Self::TimeLeft(a), Self::TimeLeft(b)) => a.cmp(b),
            _ => self.filter_text().cmp(&other.filter_text()),
        }
    }

    pub fn paint(&self, width: usize, glyphs: &Glyphs) -> Line<'static> {
        match self {
            Self::Blank => "-".dim().into(),
            Self::Unknown => "?".dim().into(),
            Self::Text(_) | Self::Name(_) | Self::Pid(_) => {
                fit(&self.filter_text().unwrap_or_default(), width, glyphs).into()
            }
            Self::Word(word, style) => Span::styled(*word, *style).into(),
            Self::Count(count) => text::number(*count).into(),
            Self::Bytes(bytes) => text::bytes(*bytes).into(),
            Self::Bar(usage) => bar(usage.ratio(), width, glyphs),
            Self::Trend(values) => sparkline(values, width, glyphs).cyan().into(),
            Self::TimeLeft(left) if *left < URGENT_TIME_LEFT => text::duration(*left).red().bold().into(),
            Self::TimeLeft(left) => text::duration(*left).yellow().into(),
        }
    }
}

/// Escapes `text`, and shortens it to `width` columns.
pub fn fit(text: &str, width: usize, glyphs: &Glyphs) -> String {
    cut_middle(&text::printable(text), width, glyphs.ellipsis)
}

pub fn ratio_style(ratio: f64) -> Style {
    match ratio {
        DANGER_RATIO.. => Style::new().red().bold(),
        WARNING_RATIO.. => Style::new().yellow(),
        _ => Style::new().green(),
    }
}

fn bar(ratio: f64, width: usize, glyphs: &Glyphs) -> Line<'static> {
    let length = width.saturating_sub(" 100%".len());
    // The bar is full only when the resource is.
    let full = ((ratio * length as f64).round() as usize).min(length.saturating_sub(usize::from(ratio < 0.99)));
    Line::from(vec![
        Span::styled(glyphs.full.repeat(full), ratio_style(ratio)),
        glyphs.empty.repeat(length - full).dim(),
        format!("{:>5}", text::percent(ratio)).into(),
    ])
}

/// Draws the latest values that fit. The scale starts at zero, so that noise looks flat.
fn sparkline(values: &[u64], width: usize, glyphs: &Glyphs) -> String {
    let values = &values[values.len().saturating_sub(width)..];
    let (lowest, highest) = (values.iter().min().unwrap_or(&0), values.iter().max().unwrap_or(&0));
    // A change of less than half a level is drawn as a low line, since a row of full blocks would look alarming.
    let is_flat = highest - lowest <= highest / 14;
    let level = |&value: &u64| if is_flat { 0 } else { (value as f64 / *highest as f64 * 7.0).round() as usize };
    format!("{:>width$}", values.iter().map(|value| glyphs.levels[level(value)]).collect::<String>())
}

#[cfg(test)]
mod tests {
    use unicode_width::UnicodeWidthStr;

    use super::*;

    fn painted(cell: Cell, width: usize) -> String {
        cell.paint(width, &Glyphs::UNICODE).to_string()
    }

    #[test]
    fn bars_and_trends_show_their_figures() {
        let bars = [0, 50, 97, 100].map(|used| painted(Cell::Bar(Usage { used, limit: 100 }), 9));
        assert_eq!(bars, ["░░░░   0%", "██░░  50%", "███░  97%", "████ 100%"]);
        assert_eq!(painted(Cell::Trend(vec![99, 0, 20, 40, 70]), 4), "▁▃▅█");
        assert_eq!(painted(Cell::Trend(vec![1000, 1001]), 4), "  ▁▁");
    }

    #[test]
    fn any_name_fits_its_column_and_is_escaped() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let letters = ['a', '模', '\u{1b}', '\n', '\u{301}', '\u{202e}'];
            let name: String = (0..random.usize(..30)).map(|_| letters[random.usize(..letters.len())]).collect();
            let width = random.usize(1..20);
            let shown = fit(&name, width, &Glyphs::UNICODE);
            assert!(shown.width() <= width && text::printable(&shown) == shown, "{shown:?} in {width}");
        }
        assert_eq!(fit("torch_1234_5678_9", 9, &Glyphs::UNICODE), "torc…78_9");
    }
}
