//! The user's choice of table, order, filter and row, and the keys that change it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use strum::VariantArray;

use super::details;
use super::node_state::NodeState;
use super::pages::{self, Page, Tab};
use super::table::{RowKey, SortOrder, Table};

pub enum Action {
    Nothing,
    ClearScreen,
    Suspend,
    Quit,
}

/// One table in the path of opened rows. Going back restores its order, filter and selection.
pub struct Level {
    pub page: Page,
    /// The name of the row that was opened to get here.
    pub title: String,
    pub order: SortOrder,
    pub filter: String,
    /// `None` until the user moves the selection, so that it stays on the top row as the order changes.
    selected: Option<RowKey>,
    pub cursor: usize,
    /// The first row on the screen.
    pub scroll: usize,
}

impl Default for Level {
    fn default() -> Self {
        Self::top_level(Tab::Workloads)
    }
}

impl Level {
    fn new(page: Page, title: String) -> Self {
        let order = SortOrder { column: page.tab.default_sort_column(), reversed: false };
        Self { page, title, order, filter: String::new(), selected: None, cursor: 0, scroll: 0 }
    }

    fn top_level(tab: Tab) -> Self {
        Self::new(Page { tab, parent_row: None }, String::new())
    }
}

#[derive(Default)]
pub struct View {
    /// `None` until the first scan.
    pub state: Option<NodeState>,
    pub level: Level,
    /// The levels that Esc returns to, outermost first.
    pub parents: Vec<Level>,
    /// The rows of `level`, filtered and sorted.
    pub table: Table,
    pub typing_filter: bool,
    pub showing_help: bool,
    pub paused: bool,
    /// The screen's width in the last frame.
    pub screen_width: u16,
    /// The rows that fit on the screen in the last frame.
    pub table_height: usize,
}

impl View {
    pub fn show(&mut self, state: NodeState) {
        if !self.paused || self.state.is_none() {
            self.state = Some(state);
            self.rebuild_table();
        }
    }

    pub fn selected(&self) -> Option<&RowKey> {
        self.table.rows.get(self.level.cursor).map(|row| &row.key)
    }

    pub fn press(&mut self, key: KeyEvent) -> Action {
        let page = self.table_height.max(1) as isize;
        match key.code {
            KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => return self.control(letter),
            _ if self.showing_help => self.showing_help = false,
            KeyCode::Up => self.step(-1),
            KeyCode::Down => self.step(1),
            KeyCode::PageUp => self.step(-page),
            KeyCode::PageDown => self.step(page),
            code if self.typing_filter => self.type_filter(code),
            KeyCode::Char('q') => return Action::Quit,
            KeyCode::Char('k') => self.step(-1),
            KeyCode::Char('j') => self.step(1),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => self.open(),
            KeyCode::Esc if !self.level.filter.is_empty() => self.type_filter(KeyCode::Esc),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => self.back(),
            KeyCode::Char(digit @ '1'..='4') => self.switch(digit as usize - '1' as usize),
            KeyCode::Tab => self.switch(self.level.page.tab as usize + 1),
            KeyCode::BackTab => self.switch(self.level.page.tab as usize + Tab::VARIANTS.len() - 1),
            KeyCode::Char('s' | '>') => self.sort_by_neighbour(false),
            KeyCode::Char('S' | '<') => self.sort_by_neighbour(true),
            KeyCode::Char('r') => self.sort(SortOrder { reversed: !self.level.order.reversed, ..self.level.order }),
            KeyCode::Char('/') => self.typing_filter = true,
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Char('?') | KeyCode::F(1) => self.showing_help = true,
            _ => {}
        }
        Action::Nothing
    }

    fn control(&mut self, letter: char) -> Action {
        match letter {
            'c' => return Action::Quit,
            'z' => return Action::Suspend,
            'l' => return Action::ClearScreen,
            // Some terminals send Ctrl-H for Backspace.
            'h' => return self.press(KeyCode::Backspace.into()),
            _ => {}
        }
        Action::Nothing
    }

    fn type_filter(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(letter) => self.level.filter.push(letter),
            KeyCode::Backspace => drop(self.level.filter.pop()),
            KeyCode::Esc => (self.level.filter, self.typing_filter) = (String::new(), false),
            KeyCode::Enter => self.typing_filter = false,
            _ => return,
        }
        self.rebuild_table();
    }

    fn step(&mut self, rows: isize) {
        self.level.cursor = self.level.cursor.saturating_add_signed(rows).min(self.table.rows.len().saturating_sub(1));
        self.level.selected = self.selected().cloned();
    }

    fn open(&mut self) {
        let Some((state, key)) = self.state.as_ref().zip(self.selected().cloned()) else { return };
        let below = Level::new(Page::opened_from(&key), details::title(state, &key));
        self.level.selected = Some(key);
        self.parents.push(std::mem::replace(&mut self.level, below));
        self.rebuild_table();
    }

    fn back(&mut self) {
        if let Some(level) = self.parents.pop() {
            self.level = level;
            self.rebuild_table();
        }
    }

    fn switch(&mut self, index: usize) {
        (self.level, self.parents) = (Level::top_level(Tab::VARIANTS[index % Tab::VARIANTS.len()]), Vec::new());
        self.rebuild_table();
    }

    /// Sorts by the next or previous visible column, wrapping around at the ends.
    fn sort_by_neighbour(&mut self, leftward: bool) {
        let (columns, from) = (self.table.columns, self.level.order.column);
        let mut others =
            (1..columns.len()).map(|by| (from + if leftward { columns.len() - by } else { by }) % columns.len());
        if let Some(column) = others.find(|&column| columns[column].min_screen_width <= self.screen_width) {
            self.sort(SortOrder { column, reversed: false });
        }
    }

    fn sort(&mut self, order: SortOrder) {
        (self.level.order, self.level.selected, self.level.cursor) = (order, None, 0);
        self.rebuild_table();
    }

    fn rebuild_table(&mut self) {
        let Some(state) = &self.state else { return };
        let level = &mut self.level;
        self.table = pages::build_table(state, &level.page);
        self.table.filter(&level.filter);
        self.table.sort(level.order);
        let followed = self.table.rows.iter().position(|row| Some(&row.key) == level.selected.as_ref());
        level.cursor = followed.unwrap_or(level.cursor).min(self.table.rows.len().saturating_sub(1));
    }
}
