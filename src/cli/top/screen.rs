//! Borrows the terminal, and gives it back as it was however `top` ends.

use std::io::{self, Stdout};
use std::mem::ManuallyDrop;
use std::sync::mpsc::Sender;

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use nix::sys::signal::{SigSet, killpg, raise};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, KeyEventKind};
use ratatui::crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::{Frame, Terminal};

use super::Event;

pub struct Screen {
    /// Its own `drop` panics once the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            give_back();
            report_panic(panic);
            // Without its other threads the screen would stand still, and look healthy.
            std::process::exit(101);
        }));
        let mut screen = Self { terminal: ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?) };
        screen.take_over()?;
        Ok(screen)
    }

    /// Also after another program has had the terminal. The next frame is painted whole.
    pub fn take_over(&mut self) -> io::Result<()> {
        terminal::disable_raw_mode()?;
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All))?;
        self.terminal.swap_buffers();
        Ok(())
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(render).map(drop)
    }

    /// Gives the terminal back until the shell continues this process.
    pub fn suspend(&mut self) -> io::Result<()> {
        give_back();
        // Not SIGSTOP: where no shell could continue the process, the kernel drops this one.
        let stop = SigSet::from(SIGTSTP);
        raise(SIGTSTP)?;
        stop.thread_unblock()?;
        stop.thread_block()?;
        self.take_over()
    }
}

/// Sends what Ctrl-Z sends outside raw mode. A script around `top` has to stop too, or the shell
/// would not take the terminal.
pub fn stop_foreground_job() {
    let _ = killpg(nix::unistd::getpgrp(), SIGTSTP);
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
    let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
    let _ = terminal::disable_raw_mode();
}

pub fn send_signals(events: Sender<Event>) -> io::Result<()> {
    let signals = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGCONT]);
    signals.thread_block()?;
    std::thread::spawn(move || while signals.wait().is_ok_and(|signal| events.send(Event::Signal(signal)).is_ok()) {});
    Ok(())
}

pub fn send_keys(events: Sender<Event>) {
    std::thread::spawn(move || {
        loop {
            let _ = match event::read() {
                Ok(event::Event::Key(key)) if key.kind != KeyEventKind::Release => events.send(Event::Key(key)),
                Ok(event::Event::Resize(..)) => events.send(Event::Resized),
                Ok(_) => continue,
                Err(_) => return drop(events.send(Event::Signal(SIGHUP))),
            };
        }
    });
}
