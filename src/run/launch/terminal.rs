//! The pseudo-terminal that stands in for the real one on the job's output.
//!
//! The real terminal stays the job's input and its controlling terminal, so the kernel itself
//! delivers Ctrl-C and Ctrl-Z, and nothing typed ahead is swallowed. What is left to do here is for
//! programs that treat their output as the terminal: curses sets its modes there, and `less` reads
//! its keys there.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, tcgetpgrp, ttyname};

use super::sys;
use crate::probe::sys::path_of;

/// Nothing announces that a terminal's modes have changed.
const INTERVAL: Duration = Duration::from_millis(40);
/// A program gives its modes up just after its last output, and the next one starts soon after.
const INTERVAL_AFTER_OUTPUT: Duration = Duration::from_millis(1);
/// No program is waiting on the real terminal if keys stay unread for this long.
const UNREAD_TIMEOUT: Duration = Duration::from_millis(80);

/// Keeps the two terminals alike.
pub struct Mirror {
    /// Opened not to block, where that is possible.
    real: File,
    master: File,
    /// The path of the job's end.
    path: PathBuf,
    /// The stand-in's modes when they were last carried over.
    modes: Termios,
    first_modes: Termios,
    /// The real terminal's modes just after that.
    left: Option<Termios>,
    is_controlling: bool,
    is_input: bool,
    /// Since when keys have been waiting on the real terminal.
    keys_since: Option<Instant>,
}

impl Mirror {
    /// Opens a pseudo-terminal with the size and modes of `real`. Also returns our end and the job's.
    pub fn open(real: &File, is_input: bool) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let mut modes = tcgetattr(real)?;
        // The real terminal turns \n into \r\n, and once is enough.
        modes.output_flags.remove(OutputFlags::OPOST);
        let pair = nix::pty::openpty(sys::window_size(real).as_ref(), &modes)?;
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        let modes = tcgetattr(&pair.master)?;
        let mirror = Self {
            real: reopen(real).map_or_else(|| real.try_clone(), Ok)?,
            master: pair.master.try_clone()?.into(),
            path: ttyname(&pair.slave)?,
            first_modes: modes.clone(),
            modes,
            left: None,
            is_controlling: tcgetpgrp(real).is_ok(),
            is_input,
            keys_since: None,
        };
        Ok((mirror, pair.master, pair.slave))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        [&self.real, &self.master].into_iter().map(AsRawFd::as_raw_fd)
    }

    /// The time until the next update.
    pub fn interval(&self, since_output: Duration) -> Duration {
        if self.is_altered() && since_output < INTERVAL { INTERVAL_AFTER_OUTPUT } else { INTERVAL }
    }

    /// A program has set modes on the stand-in, and may give them up at any moment.
    fn is_altered(&self) -> bool {
        self.modes != self.first_modes
    }

    /// Carries modes and keys over while one of `owners` is in the foreground. `at_end` says that
    /// there may be no later chance.
    pub fn update(&mut self, owners: [Pid; 2], at_end: bool) {
        self.keys_since = has_input(&self.real).then(|| self.keys_since.unwrap_or_else(Instant::now));
        let Ok(new) = tcgetattr(&self.master) else { return };
        let has_news = self.keys_since.is_some() || new != self.modes;
        // In the background the terminal is another program's.
        if has_news && (!self.is_controlling || owners.into_iter().any(is_in_foreground)) {
            let _ = self.copy_modes(new, at_end);
            self.pass_keys(at_end);
        }
    }

    /// Returns whether the size has changed.
    pub fn copy_size(&self) -> bool {
        let Some((old, new)) = sys::window_size(&self.master).zip(sys::window_size(&self.real)) else { return false };
        let has_changed = (old.ws_row, old.ws_col) != (new.ws_row, new.ws_col);
        if has_changed {
            sys::set_window_size(&self.master, &new);
        }
        has_changed
    }

    /// Carries over only what changed, since the job may set other modes through its input.
    fn copy_modes(&mut self, new: Termios, at_end: bool) -> nix::Result<()> {
        let old = &self.modes;
        if new == *old {
            return Ok(());
        }
        let mut real = tcgetattr(&self.real)?;
        // A pager has ended, and a line editor took the real terminal before that was noticed. It
        // would wait for ever if the pager's parting modes came on top of its own.
        if !at_end && new == self.first_modes && self.left.as_ref().is_some_and(|left| *left != real) {
            return Ok(());
        }
        real.input_flags ^= (real.input_flags ^ new.input_flags) & (old.input_flags ^ new.input_flags);
        real.local_flags ^= (real.local_flags ^ new.local_flags) & (old.local_flags ^ new.local_flags);
        let changed = (old.output_flags ^ new.output_flags) - OutputFlags::OPOST;
        real.output_flags ^= (real.output_flags ^ new.output_flags) & changed;
        for (index, key) in real.control_chars.iter_mut().enumerate() {
            if old.control_chars[index] != new.control_chars[index] {
                *key = new.control_chars[index];
            }
        }
        self.modes = new;
        tcsetattr(&self.real, SetArg::TCSANOW, &real)?;
        self.left = tcgetattr(&self.real).ok();
        Ok(())
    }

    /// Hands typed keys to a program that waits for them on the stand-in, and takes none otherwise.
    fn pass_keys(&mut self, at_end: bool) -> Option<()> {
        let (since, mut end) = (self.keys_since?, open_without_blocking(&self.path)?);
        // A terminal takes one reader at a time, so even an empty read is refused while another waits.
        let is_reading = end.read(&mut []).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        // Nothing shows a wait in `poll`. It is assumed where the job's output is its likely way to the keys.
        let may_poll = !self.is_input && (!self.is_controlling || self.is_altered()) && !at_end && !has_input(&end);
        if !(is_reading || may_poll && since.elapsed() >= UNREAD_TIMEOUT) || !has_input(&self.real) {
            return None;
        }
        let mut keys = [0; 4096];
        match self.real.read(&mut keys).ok()? {
            0 => self.master.write_all(&[self.modes.control_chars[SpecialCharacterIndices::VEOF as usize]]).ok(),
            length if self.modes.local_flags.contains(LocalFlags::ECHO) => {
                // The real terminal has echoed them. Polling makes the stand-in take them in while it does not.
                self.set_external_processing(true);
                let written = self.master.write_all(&keys[..length]);
                has_input(&end);
                self.set_external_processing(false);
                written.ok()
            }
            length => self.master.write_all(&keys[..length]).ok(),
        }
    }

    fn set_external_processing(&self, is_on: bool) {
        if let Ok(mut modes) = tcgetattr(&self.master) {
            modes.local_flags.set(LocalFlags::EXTPROC, is_on);
            let _ = tcsetattr(&self.master, SetArg::TCSANOW, &modes);
        }
    }
}

/// The same terminal, opened not to block.
pub fn reopen(terminal: &File) -> Option<File> {
    // Opening a master again would make a new pseudo-terminal.
    if terminal.metadata().ok()?.rdev() == nix::sys::stat::makedev(5, 2) {
        return None;
    }
    let path = if tcgetpgrp(terminal).is_ok() { "/dev/tty".into() } else { path_of(terminal) };
    open_without_blocking(path.as_ref())
}

fn has_input(terminal: &File) -> bool {
    poll(&mut [PollFd::new(terminal.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

/// The relay is in a session of its own, where `tcgetpgrp` does not work.
fn is_in_foreground(pid: Pid) -> bool {
    let stat = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.tpgid == stat.pgrp)
}

fn open_without_blocking(path: &Path) -> Option<File> {
    File::options().read(true).write(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path).ok()
}
