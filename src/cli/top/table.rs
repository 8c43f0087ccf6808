//! The contents of a table. `pages` builds it, `view` sorts and filters it, and `draw` paints it.

use std::cmp::Ordering;
use std::sync::Arc;

use super::cells::Cell;
use crate::model::{ProcessId, SegmentId, WorkloadId};

/// Identifies a row, so that the selection follows the row when the order changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Mount(Arc<str>),
    Workload(Arc<WorkloadId>),
    Process(ProcessId),
    Segment(SegmentId),
}

pub struct Column {
    pub title: &'static str,
    /// `None` for the name column, which gets the remaining width.
    pub width: Option<u16>,
    pub is_right_aligned: bool,
    /// The column is hidden on a narrower screen.
    pub min_screen_width: u16,
}

impl Column {
    pub const fn name(title: &'static str) -> Self {
        Self { title, width: None, is_right_aligned: false, min_screen_width: 0 }
    }

    pub const fn text(title: &'static str, width: u16, min_screen_width: u16) -> Self {
        Self { title, width: Some(width), is_right_aligned: false, min_screen_width }
    }

    pub const fn figure(title: &'static str, width: u16, min_screen_width: u16) -> Self {
        Self { is_right_aligned: true, ..Self::text(title, width, min_screen_width) }
    }
}

pub struct Row {
    pub key: RowKey,
    pub cells: Vec<Cell>,
    /// Hidden text that the filter searches too, such as a command line.
    pub extra_filter_text: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortOrder {
    pub column: usize,
    pub reversed: bool,
}

#[derive(Default)]
pub struct Table {
    pub columns: &'static [Column],
    pub rows: Vec<Row>,
}

impl Table {
    /// Keeps the rows that contain every word of `filter`, ignoring case.
    pub fn filter(&mut self, filter: &str) {
        for word in filter.to_lowercase().split_whitespace() {
            let has_word = |text: &str| text.to_lowercase().contains(word);
            self.rows.retain(|row| {
                row.cells.iter().any(|cell| cell.filter_text().is_some_and(|text| has_word(&text)))
                    || row.extra_filter_text.as_deref().is_some_and(has_word)
            });
        }
    }

    /// By default the most urgent row is first. Ties are ordered by key, so that rows do not jump between frames.
    pub fn sort(&mut self, order: SortOrder) {
        let turn = if order.reversed { Ordering::reverse } else { std::convert::identity };
        self.rows.sort_unstable_by(|a, b| {
            let (left, right) = (&a.cells[order.column], &b.cells[order.column]);
            let known_first = left.is_blank().cmp(&right.is_blank());
            known_first.then_with(|| turn(left.compare(right))).then_with(|| a.key.cmp(&b.key))
        });
    }
}
