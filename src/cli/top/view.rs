//! What the user has chosen to see, and what each key does to that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::details;
use super::feed::Board;
use super::pages::{self, Page, Tab};
use super::sheet::{Order, Sheet, Subject};

pub enum Action {
    Stay,
    Repaint,
    Suspend,
    Quit,
}

/// One level of a drill-down. Going back finds it as it was left.
pub struct Level {
    pub page: Page,
    /// What the row that was opened to get here is called.
    pub title: String,
    pub order: Order,
    pub filter: String,
    /// Until the user moves it, the selection stays on the top row, whichever that is.
    selected: Option<Subject>,
    pub cursor: usize,
    /// The first row on the screen.
    pub scroll: usize,
}

impl Level {
    fn new(page: Page, title: String) -> Self {
        let order = Order { column: page.tab.first_order(), reversed: false };
        Self { page, title, order, filter: String::new(), selected: None, cursor: 0, scroll: 0 }
    }

    fn whole(tab: Tab) -> Self {
        Self::new(Page { tab, of: None }, String::new())
    }
}

pub struct View {
    /// `None` until the first reading.
    pub board: Option<Board>,
    pub level: Level,
    pub above: Vec<Level>,
    /// The rows of `level`, filtered and sorted.
    pub sheet: Sheet,
    pub typing_filter: bool,
    pub showing_help: bool,
    pub paused: bool,
    /// The screen's columns and the table's rows in the last frame.
    pub size: (u16, usize),
}

impl Default for View {
    fn default() -> Self {
        Self {
            board: None,
            level: Level::whole(Tab::Workloads),
            above: Vec::new(),
            sheet: Sheet::default(),
            typing_filter: false,
            showing_help: false,
            paused: false,
            size: (0, 0),
        }
    }
}

impl View {
    pub fn show(&mut self, board: Board) -> Action {
        if !self.paused || self.board.is_none() {
            self.board = Some(board);
            self.refill();
        }
        Action::Stay
    }

    pub fn selected(&self) -> Option<&Subject> {
        self.sheet.rows.get(self.level.cursor).map(|row| &row.subject)
    }

    pub fn press(&mut self, key: KeyEvent) -> Action {
        let page = self.size.1.max(1) as isize;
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
            KeyCode::BackTab => self.switch(self.level.page.tab as usize + Tab::ALL.len() - 1),
            KeyCode::Char('s' | '>') => self.sort_by_neighbour(false),
            KeyCode::Char('S' | '<') => self.sort_by_neighbour(true),
            KeyCode::Char('r') => self.sort(Order { reversed: !self.level.order.reversed, ..self.level.order }),
            KeyCode::Char('/') => self.typing_filter = true,
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Char('?') | KeyCode::F(1) => self.showing_help = true,
            _ => {}
        }
        Action::Stay
    }

    fn control(&mut self, letter: char) -> Action {
        match letter {
            'c' => return Action::Quit,
            'z' => return Action::Suspend,
            'l' => return Action::Repaint,
            // What some terminals send for Backspace.
            'h' => return self.press(KeyCode::Backspace.into()),
            _ => {}
        }
        Action::Stay
    }

    fn type_filter(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(letter) => self.level.filter.push(letter),
            KeyCode::Backspace => drop(self.level.filter.pop()),
            KeyCode::Esc => (self.level.filter, self.typing_filter) = (String::new(), false),
            KeyCode::Enter => self.typing_filter = false,
            _ => return,
        }
        self.refill();
    }

    fn step(&mut self, rows: isize) {
        self.level.cursor = self.level.cursor.saturating_add_signed(rows).min(self.sheet.rows.len().saturating_sub(1));
        self.level.selected = self.selected().cloned();
    }

    fn open(&mut self) {
        let Some((board, subject)) = self.board.as_ref().zip(self.selected().cloned()) else { return };
        let below = Level::new(Page::beneath(&subject), details::title(board, &subject));
        self.level.selected = Some(subject);
        self.above.push(std::mem::replace(&mut self.level, below));
        self.refill();
    }

    fn back(&mut self) {
        if let Some(level) = self.above.pop() {
            self.level = level;
            self.refill();
        }
    }

    fn switch(&mut self, index: usize) {
        (self.level, self.above) = (Level::whole(Tab::ALL[index % Tab::ALL.len()]), Vec::new());
        self.refill();
    }

    /// Goes round the columns that are on the screen.
    fn sort_by_neighbour(&mut self, leftward: bool) {
        let (columns, from) = (self.sheet.columns, self.level.order.column);
        let mut others =
            (1..columns.len()).map(|by| (from + if leftward { columns.len() - by } else { by }) % columns.len());
        if let Some(column) = others.find(|&column| columns[column].from_columns <= self.size.0) {
            self.sort(Order { column, reversed: false });
        }
    }

    fn sort(&mut self, order: Order) {
        (self.level.order, self.level.selected, self.level.cursor) = (order, None, 0);
        self.refill();
    }

    fn refill(&mut self) {
        let Some(board) = &self.board else { return };
        let level = &mut self.level;
        self.sheet = pages::sheet(board, &level.page);
        self.sheet.filter(&level.filter);
        self.sheet.sort(level.order);
        let followed = self.sheet.rows.iter().position(|row| Some(&row.subject) == level.selected.as_ref());
        level.cursor = followed.unwrap_or(level.cursor).min(self.sheet.rows.len().saturating_sub(1));
    }
}
