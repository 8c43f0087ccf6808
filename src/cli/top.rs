//! `shmwarden top`, the live screen.
//!
//! Three threads send events to the main thread: `scanner` sends a `NodeState` for each scan, and `screen` sends
//! keys and signals. The main thread applies each event to the `View`, which calls `pages` to build a `Table` from
//! the latest state. `draw` then paints that table.

mod cells;
mod details;
mod draw;
mod node_state;
mod pages;
mod scanner;
mod screen;
mod table;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::Signal;
use ratatui::crossterm::event::KeyEvent;

use super::failure::{Failure, Outcome};
use super::in_effect::InEffect;
use super::options::ScanFlags;
use crate::text;
use cells::Glyphs;
use node_state::NodeState;
use scanner::Scanner;
use screen::Screen;
use view::{Action, View};

/// Watch mounts, workloads and processes live
///
/// Press ? on the screen for the keys.
#[derive(clap::Args)]
pub struct Args {
    /// The time between two scans
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Draw with ASCII characters only
    #[arg(long)]
    ascii: bool,
    #[command(flatten)]
    scan: ScanFlags,
}

enum Event {
    Scanned(Result<Box<NodeState>, String>),
    Key(KeyEvent),
    Resized,
    Signal(Signal),
}

fn parse_interval(given: &str) -> Result<Duration, String> {
    let interval = text::parse_duration(given).map_err(|error| error.to_string())?;
    let usable = Duration::from_millis(100)..=Duration::from_secs(10);
    usable.contains(&interval).then_some(interval).ok_or_else(|| "the interval must be from 100ms to 10s".into())
}

pub fn run(args: Args) -> Outcome {
    let in_effect = InEffect::load(&args.scan.config)?;
    if !io::stdout().is_terminal() {
        return Err(Failure::usage("top needs a terminal. For a file or a pipe, use `shmwarden status` or `ps`."));
    }
    let (sender, events) = mpsc::channel();
    let terminal_error = |error: io::Error| Failure::failed(format!("cannot use the terminal: {error}"));
    // This comes first, since threads that start later inherit the blocked signals.
    screen::spawn_signal_thread(sender.clone()).map_err(terminal_error)?;
    let scanner = Scanner::new(args.scan.monitor(&in_effect)?);
    let mut screen = Screen::open().map_err(terminal_error)?;
    screen::spawn_key_thread(sender.clone());
    std::thread::spawn(move || scanner.run(args.interval, &sender));

    let (mut view, glyphs) = (View::default(), if args.ascii { &Glyphs::ASCII } else { &Glyphs::UNICODE });
    loop {
        screen.draw(|frame| draw::draw(frame, &mut view, glyphs)).map_err(terminal_error)?;
        // Handle all waiting events before the next frame, so that a held key does not lag.
        for event in events.recv().into_iter().chain(events.try_iter()) {
            let action = match event {
                Event::Scanned(state) => {
                    view.show(*state.map_err(Failure::failed)?);
                    Action::Nothing
                }
                Event::Key(key) => view.press(key),
                Event::Resized => Action::Nothing,
                Event::Signal(Signal::SIGTSTP) => screen.suspend().map(|()| Action::Nothing).map_err(terminal_error)?,
                Event::Signal(Signal::SIGCONT) => Action::ClearScreen,
                Event::Signal(signal) => return Ok((128 + signal as u8).into()),
            };
            match action {
                Action::Nothing => {}
                Action::ClearScreen => screen.enter().map_err(terminal_error)?,
                Action::Suspend => screen::stop_foreground_job(),
                Action::Quit => return Ok(ExitCode::SUCCESS),
            }
        }
    }
}
