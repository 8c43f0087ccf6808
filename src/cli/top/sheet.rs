//! A table as data: what `pages` fills, `view` sorts and filters, and `draw` paints.

use std::cmp::Ordering;
use std::sync::Arc;

use super::cells::Cell;
use crate::model::{ProcessId, SegmentId, WorkloadId};

/// What a row is about, which the selection follows as rows change places.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Mount(Arc<str>),
    Workload(Arc<WorkloadId>),
    Process(ProcessId),
    Segment(SegmentId),
}

pub struct Column {
    pub title: &'static str,
    /// `None` for the one that takes what room is left.
    pub width: Option<u16>,
    pub is_figure: bool,
    /// The narrowest screen on which it is shown.
    pub from_columns: u16,
}

impl Column {
    pub const fn name(title: &'static str) -> Self {
        Self { title, width: None, is_figure: false, from_columns: 0 }
    }

    pub const fn text(title: &'static str, width: u16, from_columns: u16) -> Self {
        Self { title, width: Some(width), is_figure: false, from_columns }
    }

    pub const fn figure(title: &'static str, width: u16, from_columns: u16) -> Self {
        Self { is_figure: true, ..Self::text(title, width, from_columns) }
    }
}

pub struct Row {
    pub subject: Subject,
    pub cells: Vec<Cell>,
    /// More text that the filter finds it by, such as a command line.
    pub also_known_as: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub column: usize,
    pub reversed: bool,
}

#[derive(Default)]
pub struct Sheet {
    pub columns: &'static [Column],
    pub rows: Vec<Row>,
}

impl Sheet {
    /// Keeps the rows that have each word of `filter` somewhere, in any case.
    pub fn filter(&mut self, filter: &str) {
        for word in filter.to_lowercase().split_whitespace() {
            let has_word = |text: &str| text.to_lowercase().contains(word);
            self.rows.retain(|row| {
                row.cells.iter().any(|cell| cell.words().is_some_and(|text| has_word(&text)))
                    || row.also_known_as.as_deref().is_some_and(has_word)
            });
        }
    }

    /// Unreversed, what most needs attention is on top. Ties keep their places from frame to frame.
    pub fn sort(&mut self, order: Order) {
        let turn = if order.reversed { Ordering::reverse } else { std::convert::identity };
        self.rows.sort_unstable_by(|a, b| {
            let (left, right) = (&a.cells[order.column], &b.cells[order.column]);
            let known_first = left.is_blank().cmp(&right.is_blank());
            known_first.then_with(|| turn(left.compare(right))).then_with(|| a.subject.cmp(&b.subject))
        });
    }
}
