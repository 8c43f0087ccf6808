//! Sets up the terminal, reads keys and signals, and restores the terminal on every kind of exit.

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
    /// ratatui's `drop` panics if the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore_terminal();
            report_panic(panic);
            // If only one thread died, the screen would freeze but look healthy.
            std::process::exit(101);
        }));
        let mut screen = Self { terminal: ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?) };
        screen.enter()?;
        Ok(screen)
    }

    /// Enters raw mode and the alternate screen, even if another program has changed the terminal. The next frame is
    /// painted in full.
    pub fn enter(&mut self) -> io::Result<()> {
        terminal::disable_raw_mode()?;
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All))?;
        self.terminal.swap_buffers();
        Ok(())
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(render).map(drop)
    }

    /// Restores the terminal, and stops until the shell continues this process.
    pub fn suspend(&mut self) -> io::Result<()> {
        restore_terminal();
        // Use SIGTSTP, not SIGSTOP: the kernel discards SIGTSTP if no shell could continue the process.
        let stop = SigSet::from(SIGTSTP);
        raise(SIGTSTP)?;
        stop.thread_unblock()?;
        stop.thread_block()?;
        self.enter()
    }
}

/// Sends SIGTSTP to the process group, as Ctrl-Z does outside raw mode. A script that runs `top` must stop too, or the
/// shell would not take the terminal back.
pub fn stop_foreground_job() {
    let _ = killpg(nix::unistd::getpgrp(), SIGTSTP);
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}

fn restore_terminal() {
    let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
    let _ = terminal::disable_raw_mode();
}

pub fn spawn_signal_thread(events: Sender<Event>) -> io::Result<()> {
    let signals = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGCONT]);
    signals.thread_block()?;
    std::thread::spawn(move || while signals.wait().is_ok_and(|signal| events.send(Event::Signal(signal)).is_ok()) {});
    Ok(())
}

pub fn spawn_key_thread(events: Sender<Event>) {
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
