//! Paints the screen. The layout fits 80 by 24. A smaller screen loses columns first, and then panels.

use ratatui::Frame;
use ratatui::layout::{Alignment, Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Wrap};
use strum::VariantArray;

use super::cells::{Glyphs, fit, ratio_style};
use super::details;
use super::node_state::NodeState;
use super::pages::{self, Page, Tab};
use super::table::{SortOrder, Table};
use super::view::View;
use crate::model::BlindSpot;
use crate::text;

const GAP: u16 = 1;
/// Limits the name column, so that the figures stay near the names on a wide screen.
const MAX_NAME_WIDTH: u16 = 60;
const DETAIL_LINES: u16 = 3;
const KEYS: [(&str, &str); 12] = [
    ("Up Down PgUp PgDn Home End", "select a row (also j k g G)"),
    ("Enter Right", "open the row: workload > process > segment > holder"),
    ("Esc Left", "go back, or clear the filter"),
    ("1 2 3 4 Tab", "all workloads, processes, segments or mounts"),
    ("s S", "sort by the next or the previous column"),
    ("r", "reverse the order"),
    ("/", "filter by name, user, pid, verdict or command"),
    ("p", "pause or resume the screen"),
    ("q", "quit"),
    ("LIMIT, USE", "the limit that runs out first, or else the fullest"),
    ("TREND", "that limit's recent use, 5 seconds per character"),
    ("FULL IN", "the time left, if the use is growing"),
];

pub fn draw(frame: &mut Frame, view: &mut View, glyphs: &Glyphs) {
    let area = frame.area();
    let Some(state) = &view.state else {
        return frame.render_widget("shmwarden is reading this node...", area);
    };
    let mut mounts = pages::build_table(state, &Page { tab: Tab::Mounts, parent_row: None });
    let mounts_order = SortOrder { column: Tab::Mounts.default_sort_column(), reversed: false };
    mounts.sort(mounts_order);
    let shows_mounts = area.height >= 16 && view.level.page.tab != Tab::Mounts && !mounts.rows.is_empty();
    let mount_rows = (mounts.rows.len() as u16).min(area.height / 6);
    let details_height = if area.height >= 12 { DETAIL_LINES + 1 } else { 0 };
    let heights = [1, if shows_mounts { mount_rows + 2 } else { 0 }, 1].map(Constraint::Length);
    let rest = [Constraint::Fill(1), Constraint::Length(details_height), Constraint::Length(1)];
    let [top, mounts_area, tabs, main, details_area, bottom] = Layout::vertical([heights, rest].concat()).areas(area);

    frame.render_widget(node_line(state, view.paused), top);
    if view.showing_help {
        draw_help(frame, state, Rect { height: bottom.y.saturating_sub(mounts_area.y), ..mounts_area });
        return frame.render_widget("Press any key to go back.".dim(), bottom);
    }
    if shows_mounts {
        let table_area = Rect { height: mounts_area.height.saturating_sub(1), ..mounts_area };
        draw_table(frame, table_area, &mounts, Position { order: None, scroll: 0, cursor: None }, glyphs);
        let hidden = mounts.rows.len() - usize::from(mount_rows);
        if let Some(last_line) = mounts_area.rows().next_back().filter(|_| hidden > 0) {
            frame.render_widget(
                format!("and {} (press 4)", text::counted(hidden as u64, "emptier mount")).dim(),
                last_line,
            );
        }
    }

    let (level, height) = (&mut view.level, usize::from(main.height.saturating_sub(1)));
    (view.screen_width, view.table_height) = (area.width, height);
    level.scroll = level.scroll.min(view.table.rows.len().saturating_sub(height)).min(level.cursor);
    level.scroll = level.scroll.max((level.cursor + 1).saturating_sub(height.max(1)));
    let position = Position { order: Some(level.order), scroll: level.scroll, cursor: Some(level.cursor) };
    draw_table(frame, main, &view.table, position, glyphs);
    frame.render_widget(tabs_line(view, tabs.width, glyphs), tabs);

    let mut lines = vec![Line::from(glyphs.rule.repeat(area.width.into()).dim())];
    let described = match view.selected() {
        Some(key) => details::describe(state, key).unwrap_or_default(),
        None if view.level.filter.is_empty() => vec![details::empty_table_message(state, &view.level.page).into()],
        None => vec!["Nothing matches the filter. Esc clears it.".into()],
    };
    // Only the last line may wrap, so that a long name cannot push other lines off the screen.
    let max_width =
        |index| usize::from(area.width) * if index + 1 == described.len() { usize::from(DETAIL_LINES) } else { 1 };
    lines.extend(described.iter().enumerate().map(|(index, line)| Line::from(fit(line, max_width(index), glyphs))));
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: true }), details_area);
    frame.render_widget(keys_line(view), bottom);
}

fn node_line(state: &NodeState, paused: bool) -> Line<'static> {
    let snapshot = state.snapshot();
    let mut spans = vec!["shmwarden".bold()];
    if paused {
        spans.extend(["  ".into(), "PAUSED".reversed()]);
    }
    if let Some(memory) = snapshot.node.memory {
        let percent = Span::styled(text::percent(memory.ratio()), ratio_style(memory.ratio()));
        spans.extend(["  memory ".into(), percent, format!(" of {}", text::bytes(memory.limit)).into()]);
    }
    spans.extend(snapshot.node.shared_bytes.map(|bytes| format!(", {} shared", text::bytes(bytes)).into()));
    spans.extend(state.node_warning().map(|warning| format!("  {warning}").red().bold()));
    // Ignore processes that are not read yet. A busy node often has some, so this warning would flicker.
    if snapshot.blind_spots.iter().any(|(spot, _)| spot != BlindSpot::PendingProcesses) {
        spans.push("  partial view (press ?)".yellow());
    }
    spans.into()
}

fn tabs_line(view: &View, width: u16, glyphs: &Glyphs) -> Line<'static> {
    let count = match view.table.rows.len() {
        0 => String::new(),
        all => format!("  {} of {}", text::number(view.level.cursor as u64 + 1), text::number(all as u64)),
    };
    let mut spans = Vec::new();
    if view.parents.is_empty() {
        for &tab in Tab::VARIANTS {
            let label = format!(" {} {} ", tab as usize + 1, <&str>::from(tab));
            spans.push(if tab == view.level.page.tab { label.reversed().bold() } else { label.into() });
        }
    } else {
        let steps = view.parents[1..].iter().chain([&view.level]).map(|level| level.title.as_str());
        let path: Vec<_> = steps.chain([view.level.page.title()]).collect();
        let max_width = usize::from(width).saturating_sub(count.len() + 2);
        spans.push(format!(" {} ", fit(&path.join(" > "), max_width, glyphs)).reversed().bold());
    }
    spans.push(count.dim());
    spans.into()
}

fn keys_line(view: &View) -> Line<'static> {
    let filter = text::printable(&view.level.filter).into_owned();
    if view.typing_filter {
        return vec!["filter: ".bold(), filter.into(), " ".reversed(), "  Enter keeps it, Esc clears it".dim()].into();
    }
    let mut spans = Vec::new();
    if !filter.is_empty() {
        spans.push(format!("filter: {filter}  ").yellow());
    }
    let keys = [("q", "quit"), ("?", "help"), ("Enter", "open"), ("Esc", "back"), ("s", "sort"), ("r", "reverse")];
    for (key, meaning) in keys.into_iter().chain([("/", "filter"), ("p", "pause")]) {
        spans.extend([key.bold(), format!(" {meaning}  ").dim()]);
    }
    spans.into()
}

fn draw_help(frame: &mut Frame, state: &NodeState, area: Rect) {
    let mut lines = vec![Line::default()];
    lines.extend(KEYS.map(|(keys, meaning)| Line::from(vec![format!("{keys:<28}").bold(), meaning.into()])));
    lines.push(Line::default());
    let blind_spots = state.snapshot().blind_spots.iter();
    lines.extend(
        blind_spots.map(|(spot, count)| Line::from(format!("Not visible: {}.", spot.describe(count)).yellow())),
    );
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }), area);
}

struct Position {
    order: Option<SortOrder>,
    scroll: usize,
    cursor: Option<usize>,
}

/// Paints only the visible rows, so that a long table is as fast to draw as a short one.
fn draw_table(frame: &mut Frame, area: Rect, table: &Table, position: Position, glyphs: &Glyphs) {
    let shown = || table.columns.iter().enumerate().filter(|(_, column)| column.min_screen_width <= area.width);
    let fixed: u16 = shown().filter_map(|(_, column)| Some(column.width? + GAP)).sum();
    let mut left = area.x;
    for (index, column) in shown() {
        let width = column.width.unwrap_or(area.width.saturating_sub(fixed).min(MAX_NAME_WIDTH));
        let alignment = if column.is_right_aligned { Alignment::Right } else { Alignment::Left };
        let mut lines = Rect { x: left, width, ..area }.intersection(area).rows();
        left += width + GAP;

        let mark = position.order.filter(|order| order.column == index).map(|order| {
            let sorts_descending = table.rows.first().is_some_and(|row| row.cells[index].sorts_descending());
            if sorts_descending == order.reversed { glyphs.ascending } else { glyphs.descending }
        });
        let title = Line::from(format!("{}{}", column.title, mark.unwrap_or_default()).bold());
        let cells = table.rows.iter().skip(position.scroll).map(|row| row.cells[index].paint(width.into(), glyphs));
        for (line, content) in lines.by_ref().zip([title].into_iter().chain(cells)) {
            frame.render_widget(content.alignment(alignment), line);
        }
    }
    let cursor = position.cursor.filter(|_| !table.rows.is_empty());
    if let Some(line) = cursor.and_then(|cursor| area.rows().nth(cursor - position.scroll + 1)) {
        // Only the name is highlighted, since a bar in reverse video would swap its full and empty parts.
        let first = shown().take_while(|(_, column)| column.width.is_some()).filter_map(|(_, column)| column.width);
        let width = first.map(|width| width + GAP).sum::<u16>() + area.width.saturating_sub(fixed).min(MAX_NAME_WIDTH);
        frame.buffer_mut().set_style(Rect { width, ..line }.intersection(area), Style::new().reversed());
    }
}
