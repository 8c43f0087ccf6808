//! Builds the four tables: workloads, processes, segments and mounts.

use ratatui::style::Style;
use strum::{IntoStaticStr, VariantArray};

use super::cells::Cell;
use super::node_state::{LimitTrend, NodeState, TREND_LENGTH, resource_name};
use super::table::{Column, Row, RowKey, Table};
use crate::analysis::Share;
use crate::analysis::verdicts::{Judgement, Verdict};
use crate::model::{Mount, Process, Resource, Scope, Segment, Workload};

#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum Tab {
    Workloads,
    Processes,
    Segments,
    Mounts,
}

impl Tab {
    fn columns(self) -> &'static [Column] {
        [WORKLOADS, PROCESSES, SEGMENTS, MOUNTS][self as usize]
    }

    /// The index of the column that the table is sorted by at first.
    pub fn default_sort_column(self) -> usize {
        let title = ["SHM", "SHM", "USED", "USE"][self as usize];
        self.columns().iter().position(|column| column.title == title).unwrap_or(0)
    }
}

/// Selects a table: all rows of a tab, or only those that belong to one row of another table.
pub struct Page {
    pub tab: Tab,
    /// The row that was opened to get here.
    pub parent_row: Option<RowKey>,
}

impl Page {
    pub fn opened_from(key: &RowKey) -> Self {
        let tab = match key {
            RowKey::Workload(_) | RowKey::Segment(_) => Tab::Processes,
            RowKey::Process(_) | RowKey::Mount(_) => Tab::Segments,
        };
        Self { tab, parent_row: Some(key.clone()) }
    }

    pub fn title(&self) -> &'static str {
        if matches!(self.parent_row, Some(RowKey::Segment(_))) { "Holders" } else { self.tab.into() }
    }
}

const SHM: Column = Column::figure("SHM", 8, 0);
const LIMIT: Column = Column::text("LIMIT", 8, 56);
const USE: Column = Column::text("USE", 13, 46);
const TREND: Column = Column::figure("TREND", 8, 76);
const FULL_IN: Column = Column::figure("FULL IN", 8, 66);

const WORKLOADS: &[Column] = &[
    Column::name("WORKLOAD"),
    Column::text("KIND", 9, 110),
    Column::text("USER", 10, 96),
    Column::figure("PROCS", 6, 80),
    Column::figure("SEGMENTS", 9, 120),
    SHM,
    LIMIT,
    USE,
    TREND,
    FULL_IN,
];
const PROCESSES: &[Column] = &[
    Column::figure("PID", 7, 0),
    Column::name("COMMAND"),
    SHM,
    Column::figure("ALONE", 8, 90),
    Column::figure("FDS", 7, 108),
    Column::figure("MAPPINGS", 9, 108),
    Column::text("WORKLOAD", 22, 130),
    LIMIT,
    USE,
    TREND,
    FULL_IN,
];
const SEGMENTS: &[Column] = &[
    Column::name("SEGMENT"),
    Column::text("MOUNT", 22, 120),
    Column::figure("USED", 8, 0),
    Column::figure("SIZE", 8, 96),
    Column::text("KIND", 9, 60),
    Column::text("PRODUCER", 11, 72),
    Column::figure("HOLDERS", 8, 50),
    Column::text("VERDICT", 9, 36),
];
const MOUNTS: &[Column] = &[
    Column::name("MOUNT"),
    Column::figure("USED", 8, 0),
    Column::figure("SIZE", 8, 56),
    Column::figure("UNLINKED", 9, 100),
    Column::figure("ORPHANS", 8, 110),
    Column::text("USE", 17, 40),
    Column::figure("TREND", TREND_LENGTH as u16, 78),
    FULL_IN,
];

pub fn build_table(state: &NodeState, page: &Page) -> Table {
    let snapshot = state.snapshot();
    let (inventory, processes) = (&snapshot.inventory, snapshot.processes.iter().map(AsRef::as_ref));
    let process_row = |process| process_row(state, process);
    let segment_rows = |wanted: &dyn Fn(&Segment) -> bool| {
        let segments = state.analysis.segments().filter(|(segment, _)| wanted(segment));
        segments.map(|(segment, judgement)| segment_row(state, segment, judgement)).collect()
    };
    let rows = match (&page.parent_row, page.tab) {
        (None, Tab::Workloads) => snapshot.workloads.iter().map(|workload| workload_row(state, workload)).collect(),
        (None, Tab::Processes) => processes.map(process_row).collect(),
        (None, Tab::Segments) => segment_rows(&|_| true),
        (None, Tab::Mounts) => snapshot.mounts.iter().map(|mount| mount_row(state, mount)).collect(),
        (Some(RowKey::Workload(id)), _) => {
            processes.filter(|process: &&Process| process.workload == *id).map(process_row).collect()
        }
        (Some(RowKey::Process(id)), _) => {
            let holder = inventory.holder_index(*id);
            segment_rows(&|segment| holder.is_some_and(|holder| segment.holders.contains(&(holder as u32))))
        }
        (Some(RowKey::Segment(id)), _) => {
            let segment = inventory.segments.iter().find(|segment| segment.id == *id);
            let holders = segment.into_iter().flat_map(|segment| inventory.holders_of(segment));
            holders.filter_map(|holder| snapshot.process(holder.id)).map(process_row).collect()
        }
        (Some(RowKey::Mount(id)), _) => {
            let device = snapshot.mounts.iter().find(|mount| mount.id == *id).map(|mount| mount.device);
            segment_rows(&|segment| Some(segment.id.device) == device)
        }
    };
    Table { columns: page.tab.columns(), rows }
}

/// The cells under LIMIT, USE, TREND and FULL IN.
fn limit_cells(limit: Option<&LimitTrend>) -> [Cell; 4] {
    let Some(LimitTrend { status, trend }) = limit else {
        return [Cell::Unknown, Cell::Unknown, Cell::Blank, Cell::Blank];
    };
    [
        Cell::Word(resource_name(status.resource), Style::new()),
        Cell::Bar(status.forecast.map_or(status.usage, |forecast| forecast.usage)),
        Cell::Trend(trend.clone()),
        status.forecast.map_or(Cell::Blank, |forecast| Cell::TimeLeft(forecast.time_left())),
    ]
}

/// Shows `?` rather than 0 if the only segments held are of unknown size.
fn bytes_cell(share: Option<Share>, bytes: fn(Share) -> u64) -> Cell {
    share
        .filter(|share| share.bytes > 0 || share.unsized_segments == 0)
        .map_or(Cell::Unknown, |share| Cell::Bytes(bytes(share)))
}

fn workload_row(state: &NodeState, workload: &Workload) -> Row {
    let id = &workload.id;
    let is_read = state.snapshot().inventory.holders.iter().any(|holder| holder.workload == *id);
    let share = is_read.then(|| state.analysis.share_of_workload(id));
    let name = if id.container.is_empty() || id.container == id.name {
        id.name.clone()
    } else {
        format!("{}/{}", id.name, id.container)
    };
    let own = [
        Cell::Text(name.into()),
        Cell::Word(id.kind.as_str(), Style::new()),
        Cell::Text(state.snapshot().user(workload.uid)),
        Cell::Count(workload.processes.into()),
        share.map_or(Cell::Unknown, |share| Cell::Count(share.segments)),
        bytes_cell(share, |share| share.bytes),
    ];
    let limit = limit_cells(state.limits_of_workload(workload).first().copied());
    Row { key: RowKey::Workload(id.clone()), cells: own.into_iter().chain(limit).collect(), extra_filter_text: None }
}

fn process_row(state: &NodeState, process: &Process) -> Row {
    let share = state.analysis.share_of_process(process.id);
    let own = [
        Cell::Pid(process.id.pid),
        Cell::Text(process.command.clone()),
        bytes_cell(share, |share| share.bytes),
        bytes_cell(share, |share| share.exclusive_bytes),
        process.open_fds.map_or(Cell::Unknown, Cell::Count),
        process.mappings.map_or(Cell::Unknown, Cell::Count),
        Cell::Text(process.workload.name.as_str().into()),
    ];
    Row {
        key: RowKey::Process(process.id),
        cells: own.into_iter().chain(limit_cells(state.by_process.get(&process.id))).collect(),
        extra_filter_text: Some(format!("{} {}", state.snapshot().user(process.uid), process.command_line).into()),
    }
}

fn segment_row(state: &NodeState, segment: &Segment, judgement: &Judgement) -> Row {
    let verdict = judgement.verdict();
    let style = if verdict == Verdict::Orphan { Style::new().yellow() } else { Style::new() };
    let cells = vec![
        Cell::Name(segment.name.clone()),
        state.snapshot().mount(segment.id.device).map_or(Cell::Blank, |mount| Cell::Text(mount.id.clone())),
        segment.facts.map_or(Cell::Unknown, |facts| Cell::Bytes(facts.allocated_bytes)),
        segment.facts.map_or(Cell::Unknown, |facts| Cell::Bytes(facts.size_bytes)),
        Cell::Word(segment.kind.as_str(), Style::new()),
        Cell::Text(state.analysis.producer(judgement).name.as_str().into()),
        Cell::Count(segment.holders.len() as u64),
        Cell::Word(verdict.as_str(), style),
    ];
    Row { key: RowKey::Segment(segment.id), cells, extra_filter_text: None }
}

fn mount_row(state: &NodeState, mount: &Mount) -> Row {
    let split = state.analysis.split(mount);
    // The bar shows bytes. It shows inodes only if they are more urgent, and are growing or at least a quarter used.
    let is_worth_showing = |LimitTrend { status, .. }: &&LimitTrend| {
        status.resource == Resource::ShmBytes || status.forecast.is_some() || status.usage.ratio() >= 0.25
    };
    let limit = state.limits_of(&Scope::Mount(mount.id.clone())).iter().find(is_worth_showing);
    let [_, bar, trend, time_left] = limit_cells(limit);
    let of_inodes = limit.is_some_and(|limit| limit.status.resource == Resource::ShmInodes);
    let cells = vec![
        Cell::Text(if of_inodes { format!("{} (inodes)", mount.id).into() } else { mount.id.clone() }),
        Cell::Bytes(split.used),
        mount.bytes.map_or(Cell::Blank, |bytes| Cell::Bytes(bytes.limit)),
        Cell::Bytes(split.unlinked),
        Cell::Bytes(state.orphan_bytes.get(&mount.device).copied().unwrap_or(0)),
        if limit.is_some() { bar } else { Cell::Blank },
        trend,
        time_left,
    ];
    Row { key: RowKey::Mount(mount.id.clone()), cells, extra_filter_text: None }
}
