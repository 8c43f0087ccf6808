//! The four tables, and how each row leads to the next.

use ratatui::style::Style;

use super::cells::Cell;
use super::feed::{Board, Standing, TREND_LENGTH};
use super::sheet::{Column, Row, Sheet, Subject};
use crate::analysis::Share;
use crate::analysis::verdicts::{Judgement, Verdict};
use crate::model::{Mount, Process, Resource, Scope, Segment, Workload};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tab {
    Workloads,
    Processes,
    Segments,
    Mounts,
}

impl Tab {
    pub const ALL: [Self; 4] = [Self::Workloads, Self::Processes, Self::Segments, Self::Mounts];

    pub fn title(self) -> &'static str {
        ["Workloads", "Processes", "Segments", "Mounts"][self as usize]
    }

    fn columns(self) -> &'static [Column] {
        [WORKLOADS, PROCESSES, SEGMENTS, MOUNTS][self as usize]
    }

    /// The column that it is sorted by at first.
    pub fn first_order(self) -> usize {
        let title = ["SHM", "SHM", "USED", "USE"][self as usize];
        self.columns().iter().position(|column| column.title == title).unwrap_or(0)
    }
}

/// A table of everything, or of what belongs to one row of another.
pub struct Page {
    pub tab: Tab,
    pub of: Option<Subject>,
}

impl Page {
    pub fn beneath(subject: &Subject) -> Self {
        let tab = match subject {
            Subject::Workload(_) | Subject::Segment(_) => Tab::Processes,
            Subject::Process(_) | Subject::Mount(_) => Tab::Segments,
        };
        Self { tab, of: Some(subject.clone()) }
    }

    pub fn title(&self) -> &'static str {
        if matches!(self.of, Some(Subject::Segment(_))) { "Holders" } else { self.tab.title() }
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

pub fn sheet(board: &Board, page: &Page) -> Sheet {
    let snapshot = board.snapshot();
    let (inventory, processes) = (&snapshot.inventory, snapshot.processes.iter().map(AsRef::as_ref));
    let process_row = |process| process_row(board, process);
    let segment_rows = |wanted: &dyn Fn(&Segment) -> bool| {
        let segments = board.analysis.segments().filter(|(segment, _)| wanted(segment));
        segments.map(|(segment, judgement)| segment_row(board, segment, judgement)).collect()
    };
    let rows = match (&page.of, page.tab) {
        (None, Tab::Workloads) => snapshot.workloads.iter().map(|workload| workload_row(board, workload)).collect(),
        (None, Tab::Processes) => processes.map(process_row).collect(),
        (None, Tab::Segments) => segment_rows(&|_| true),
        (None, Tab::Mounts) => snapshot.mounts.iter().map(|mount| mount_row(board, mount)).collect(),
        (Some(Subject::Workload(id)), _) => {
            processes.filter(|process: &&Process| process.workload == *id).map(process_row).collect()
        }
        (Some(Subject::Process(id)), _) => {
            let holder = inventory.holder_index(*id);
            segment_rows(&|segment| holder.is_some_and(|holder| segment.holders.contains(&(holder as u32))))
        }
        (Some(Subject::Segment(id)), _) => {
            let segment = inventory.segments.iter().find(|segment| segment.id == *id);
            let holders = segment.into_iter().flat_map(|segment| inventory.holders_of(segment));
            holders.filter_map(|holder| snapshot.process(holder.id)).map(process_row).collect()
        }
        (Some(Subject::Mount(id)), _) => {
            let device = snapshot.mounts.iter().find(|mount| mount.id == *id).map(|mount| mount.device);
            segment_rows(&|segment| Some(segment.id.device) == device)
        }
    };
    Sheet { columns: page.tab.columns(), rows }
}

pub fn resource_name(resource: Resource) -> &'static str {
    match resource {
        Resource::ShmBytes => "space",
        Resource::ShmInodes => "inodes",
        Resource::OpenFds | Resource::SystemFds => "fds",
        Resource::Mappings => "mappings",
        Resource::CgroupMemory | Resource::NodeMemory => "memory",
    }
}

/// The limits that a workload can run into, most urgent first: its own, those of the mounts that
/// were made for it, and any other that it is the one to fill.
pub fn standings_of_workload<'a>(board: &'a Board, workload: &Workload) -> Vec<&'a Standing> {
    let mut standings: Vec<_> = board.standings_of(&Scope::Workload(workload.id.clone())).iter().collect();
    for mount in &board.snapshot().mounts {
        let is_its_own = mount.workload.as_ref().is_some_and(|owner| owner.same_job(&workload.id));
        standings.extend(board.standings_of(&Scope::Mount(mount.id.clone())).iter().filter(|standing| {
            let culprit = standing.limit_status.culprit.as_ref().and_then(|culprit| culprit.workload.as_ref());
            is_its_own || culprit == Some(&workload.id)
        }));
    }
    standings.sort_by(|a, b| a.limit_status.by_urgency(&b.limit_status));
    standings
}

/// The cells under LIMIT, USE, TREND and FULL IN.
fn standing_cells(standing: Option<&Standing>) -> [Cell; 4] {
    let Some(Standing { limit_status, trend }) = standing else {
        return [Cell::Unknown, Cell::Unknown, Cell::Blank, Cell::Blank];
    };
    [
        Cell::Word(resource_name(limit_status.resource), Style::new()),
        Cell::Gauge(limit_status.forecast.map_or(limit_status.usage, |forecast| forecast.usage)),
        Cell::Trend(trend.clone()),
        limit_status.forecast.map_or(Cell::Blank, |forecast| Cell::TimeLeft(forecast.time_left())),
    ]
}

/// Zero would be a guess where no size is known.
fn bytes_cell(share: Option<Share>, bytes: fn(Share) -> u64) -> Cell {
    share
        .filter(|share| share.bytes > 0 || share.unsized_segments == 0)
        .map_or(Cell::Unknown, |share| Cell::Bytes(bytes(share)))
}

fn workload_row(board: &Board, workload: &Workload) -> Row {
    let id = &workload.id;
    let is_read = board.snapshot().inventory.holders.iter().any(|holder| holder.workload == *id);
    let share = is_read.then(|| board.analysis.share_of_workload(id));
    let name = if id.container.is_empty() || id.container == id.name {
        id.name.clone()
    } else {
        format!("{}/{}", id.name, id.container)
    };
    let own = [
        Cell::Text(name.into()),
        Cell::Word(id.kind.as_str(), Style::new()),
        Cell::Text(board.snapshot().user(workload.uid)),
        Cell::Count(workload.processes.into()),
        share.map_or(Cell::Unknown, |share| Cell::Count(share.segments)),
        bytes_cell(share, |share| share.bytes),
    ];
    let standing = standing_cells(standings_of_workload(board, workload).first().copied());
    Row {
        subject: Subject::Workload(id.clone()),
        cells: own.into_iter().chain(standing).collect(),
        also_known_as: None,
    }
}

fn process_row(board: &Board, process: &Process) -> Row {
    let share = board.analysis.share_of_process(process.id);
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
        subject: Subject::Process(process.id),
        cells: own.into_iter().chain(standing_cells(board.by_process.get(&process.id))).collect(),
        also_known_as: Some(format!("{} {}", board.snapshot().user(process.uid), process.command_line).into()),
    }
}

fn segment_row(board: &Board, segment: &Segment, judgement: &Judgement) -> Row {
    let verdict = judgement.verdict();
    let style = if verdict == Verdict::Orphan { Style::new().yellow() } else { Style::new() };
    let cells = vec![
        Cell::Name(segment.name.clone()),
        board.snapshot().mount(segment.id.device).map_or(Cell::Blank, |mount| Cell::Text(mount.id.clone())),
        segment.facts.map_or(Cell::Unknown, |facts| Cell::Bytes(facts.allocated_bytes)),
        segment.facts.map_or(Cell::Unknown, |facts| Cell::Bytes(facts.size_bytes)),
        Cell::Word(segment.kind.as_str(), Style::new()),
        Cell::Text(board.analysis.producer(judgement).name.as_str().into()),
        Cell::Count(segment.holders.len() as u64),
        Cell::Word(verdict.as_str(), style),
    ];
    Row { subject: Subject::Segment(segment.id), cells, also_known_as: None }
}

fn mount_row(board: &Board, mount: &Mount) -> Row {
    let split = board.analysis.split(mount);
    // The bar is of bytes, unless inodes are the real danger.
    let matters = |Standing { limit_status, .. }: &&Standing| {
        limit_status.resource == Resource::ShmBytes
            || limit_status.forecast.is_some()
            || limit_status.usage.ratio() >= 0.25
    };
    let standing = board.standings_of(&Scope::Mount(mount.id.clone())).iter().find(matters);
    let [_, gauge, trend, time_left] = standing_cells(standing);
    let of_inodes = standing.is_some_and(|standing| standing.limit_status.resource == Resource::ShmInodes);
    let cells = vec![
        Cell::Text(if of_inodes { format!("{} (inodes)", mount.id).into() } else { mount.id.clone() }),
        Cell::Bytes(split.used),
        mount.bytes.map_or(Cell::Blank, |bytes| Cell::Bytes(bytes.limit)),
        Cell::Bytes(split.unlinked),
        Cell::Bytes(board.orphan_bytes.get(&mount.device).copied().unwrap_or(0)),
        if standing.is_some() { gauge } else { Cell::Blank },
        trend,
        time_left,
    ];
    Row { subject: Subject::Mount(mount.id.clone()), cells, also_known_as: None }
}
