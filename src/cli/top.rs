//! The live screen.
//!
//! ```text
//! feed (a thread that scans) -> Board -> pages -> Sheet -> draw
//!                               keys -> view -----^
//! ```

mod cells;
mod details;
mod draw;
mod feed;
mod pages;
mod screen;
mod sheet;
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
use feed::{Board, Feed};
use screen::Screen;
use view::{Action, View};

/// Watch mounts, workloads and processes live
///
/// Press ? on the screen for the keys.
#[derive(clap::Args)]
pub struct Args {
    /// The time between two readings
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Draw with ASCII characters only
    #[arg(long)]
    ascii: bool,
    #[command(flatten)]
    scan: ScanFlags,
}

enum Event {
    Read(Result<Box<Board>, String>),
    Key(KeyEvent),
    Resized,
    Signal(Signal),
}

fn parse_interval(given: &str) -> Result<Duration, String> {
    let interval = text::parse_duration(given).map_err(|error| error.to_string())?;
    let usable = Duration::from_millis(100)..=Duration::from_secs(10);
    usable.contains(&interval).then_some(interval).ok_or_else(|| "it must be from 100ms to 10s".into())
}

pub fn run(args: Args) -> Outcome {
    let in_effect = InEffect::load(&args.scan.config)?;
    if !io::stdout().is_terminal() {
        return Err(Failure::usage("top needs a terminal. For a file or a pipe use `shmwarden status` or `ps`."));
    }
    let (sender, events) = mpsc::channel();
    let trouble = |error: io::Error| Failure::failed(format!("cannot use the terminal: {error}"));
    // Before any other thread starts, since each inherits the blocked signals.
    screen::send_signals(sender.clone()).map_err(trouble)?;
    let feed = Feed::new(args.scan.monitor(&in_effect)?);
    let mut screen = Screen::open().map_err(trouble)?;
    screen::send_keys(sender.clone());
    std::thread::spawn(move || feed.run(args.interval, &sender));

    let (mut view, glyphs) = (View::default(), if args.ascii { &Glyphs::ASCII } else { &Glyphs::UNICODE });
    loop {
        screen.draw(|frame| draw::screen(frame, &mut view, glyphs)).map_err(trouble)?;
        // All that is waiting is taken before the next frame, so that a held key does not lag.
        for event in events.recv().into_iter().chain(events.try_iter()) {
            let action = match event {
                Event::Read(board) => view.show(*board.map_err(Failure::failed)?),
                Event::Key(key) => view.press(key),
                Event::Resized => Action::Stay,
                Event::Signal(Signal::SIGTSTP) => screen.suspend().map(|()| Action::Stay).map_err(trouble)?,
                Event::Signal(Signal::SIGCONT) => Action::Repaint,
                Event::Signal(signal) => return Ok((128 + signal as u8).into()),
            };
            match action {
                Action::Stay => {}
                Action::Repaint => screen.take_over().map_err(trouble)?,
                Action::Suspend => screen::stop_foreground_job(),
                Action::Quit => return Ok(ExitCode::SUCCESS),
            }
        }
    }
}
