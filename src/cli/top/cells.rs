//! One figure or name of a table: how it sorts and how it looks. All text is escaped here.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::model::{Name, Pid, Usage};
use crate::text;

/// A forecast nearer than this is shown as a danger.
const SOON: Duration = Duration::from_secs(600);

pub struct Glyphs {
    full: &'static str,
    empty: &'static str,
    /// From nothing to the most.
    levels: [char; 8],
    cut: char,
    pub descending: &'static str,
    pub ascending: &'static str,
    pub rule: &'static str,
}

impl Glyphs {
    pub const UNICODE: Self = Self {
        full: "█",
        empty: "░",
        levels: ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'],
        cut: '…',
        descending: "▼",
        ascending: "▲",
        rule: "─",
    };
    pub const ASCII: Self = Self {
        full: "#",
        empty: ".",
        levels: ['_', '.', ':', '-', '=', '+', '*', '#'],
        cut: '~',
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
    Gauge(Usage),
    /// Oldest first.
    Trend(Vec<u64>),
    TimeLeft(Duration),
}

impl Cell {
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Blank | Self::Unknown)
    }

    /// What a filter looks at.
    pub fn words(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) => Some(text.as_ref().into()),
            Self::Word(word, _) => Some((*word).into()),
            Self::Name(name) => Some(name.text()),
            Self::Pid(pid) => Some(pid.to_string().into()),
            _ => None,
        }
    }

    /// Whether the first of a sorted column is the largest.
    pub fn sorts_down(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Bytes(_) | Self::Gauge(_) | Self::Trend(_))
    }

    /// Names go by the alphabet, amounts from the largest, and times from the soonest.
    pub fn compare(&self, other: &Self) -> Ordering {
        let growth = |values: &[u64]| values.last().map_or(0.0, |&last| (last as f64 + 1.0) / (values[0] as f64 + 1.0));
        match (self, other) {
            (Self::Pid(a), Self::Pid(b)) => a.cmp(b),
            (Self::Name(a), Self::Name(b)) => a.cmp(b),
            (Self::Count(a), Self::Count(b)) | (Self::Bytes(a), Self::Bytes(b)) => b.cmp(a),
            (Self::Gauge(a), Self::Gauge(b)) => b.ratio().total_cmp(&a.ratio()),
            (Self::Trend(a), Self::Trend(b)) => growth(b).total_cmp(&growth(a)),
            (Self::TimeLeft(a), Self::TimeLeft(b)) => a.cmp(b),
            _ => self.words().cmp(&other.words()),
        }
    }

    pub fn paint(&self, width: usize, glyphs: &Glyphs) -> Line<'static> {
        match self {
            Self::Blank => "-".dim().into(),
            Self::Unknown => "?".dim().into(),
            Self::Text(_) | Self::Name(_) | Self::Pid(_) => {
                fit(&self.words().unwrap_or_default(), width, glyphs).into()
            }
            Self::Word(word, style) => Span::styled(*word, *style).into(),
            Self::Count(count) => text::number(*count).into(),
            Self::Bytes(bytes) => text::bytes(*bytes).into(),
            Self::Gauge(usage) => gauge(usage.ratio(), width, glyphs),
            Self::Trend(values) => sparkline(values, width, glyphs).cyan().into(),
            Self::TimeLeft(left) if *left < SOON => text::duration(*left).red().bold().into(),
            Self::TimeLeft(left) => text::duration(*left).yellow().into(),
        }
    }
}

/// Escapes `text` and, if need be, cuts out its middle, since names tend to differ at their ends.
pub fn fit(text: &str, width: usize, glyphs: &Glyphs) -> String {
    let text = text::printable(text);
    if text.width() <= width {
        return text.into();
    }
    let bytes_within = |chars: &mut dyn Iterator<Item = char>, mut room: usize| -> usize {
        let fits = |c: &char| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some();
        chars.take_while(fits).map(char::len_utf8).sum()
    };
    let start = bytes_within(&mut text.chars(), width / 2);
    let end = text.len() - bytes_within(&mut text[start..].chars().rev(), width.saturating_sub(1) / 2);
    format!("{}{}{}", &text[..start], glyphs.cut, &text[end..])
}

pub fn ratio_style(ratio: f64) -> Style {
    match ratio {
        0.9.. => Style::new().red().bold(),
        0.75.. => Style::new().yellow(),
        _ => Style::new().green(),
    }
}

fn gauge(ratio: f64, width: usize, glyphs: &Glyphs) -> Line<'static> {
    let length = width.saturating_sub(" 100%".len());
    // The bar is full only when the resource is.
    let full = ((ratio * length as f64).round() as usize).min(length.saturating_sub(usize::from(ratio < 0.99)));
    Line::from(vec![
        Span::styled(glyphs.full.repeat(full), ratio_style(ratio)),
        glyphs.empty.repeat(length - full).dim(),
        format!("{:>5}", text::percent(ratio)).into(),
    ])
}

/// The latest values that fit, from zero to their highest, so that noise looks flat.
fn sparkline(values: &[u64], width: usize, glyphs: &Glyphs) -> String {
    let values = &values[values.len().saturating_sub(width)..];
    let (lowest, highest) = (values.iter().min().unwrap_or(&0), values.iter().max().unwrap_or(&0));
    // What has hardly moved is a low line, not a wall.
    let is_flat = highest - lowest <= highest / 14;
    let level = |&value: &u64| if is_flat { 0 } else { (value as f64 / *highest as f64 * 7.0).round() as usize };
    format!("{:>width$}", values.iter().map(|value| glyphs.levels[level(value)]).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn painted(cell: Cell, width: usize) -> String {
        cell.paint(width, &Glyphs::UNICODE).to_string()
    }

    #[test]
    fn bars_and_trends_show_their_figures() {
        let gauges = [0, 50, 97, 100].map(|used| painted(Cell::Gauge(Usage { used, limit: 100 }), 9));
        assert_eq!(gauges, ["░░░░   0%", "██░░  50%", "███░  97%", "████ 100%"]);
        assert_eq!(painted(Cell::Trend(vec![99, 0, 20, 40, 70]), 4), "▁▃▅█");
        assert_eq!(painted(Cell::Trend(vec![1000, 1001]), 4), "  ▁▁");
    }

    #[test]
    fn any_name_fits_its_column_and_is_inert() {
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
