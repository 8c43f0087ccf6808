//! The pseudo-terminal (pty) that replaces the real terminal as the job's output.
//!
//! The real terminal stays the job's input and its controlling terminal. So the kernel delivers Ctrl-C and Ctrl-Z, and
//! no keys that were typed ahead are lost. Some programs use their output descriptor as the terminal: curses sets its
//! modes there, and `less` reads its keys there. For them, modes are copied to the real terminal, and keys to the pty.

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

use crate::probe::sys::path_of;
use crate::run::launch::sys;

/// The kernel has no event for a change of terminal modes, so the relay polls.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// Poll faster after output: a program restores the modes just after its last output, and the next starts soon after.
const POLL_INTERVAL_AFTER_OUTPUT: Duration = Duration::from_millis(1);
/// If keys stay unread for this long, no program is reading the real terminal.
const UNREAD_KEYS_TIMEOUT: Duration = Duration::from_millis(80);

/// A pty whose size and modes are kept in step with the real terminal.
pub struct PseudoTerminal {
    /// Non-blocking, if the terminal could be reopened.
    real: File,
    master: File,
    /// The path of the job's end.
    path: PathBuf,
    /// The pty's modes when they were last copied to the real terminal.
    modes: Termios,
    initial_modes: Termios,
    real_modes_after_copy: Option<Termios>,
    /// Whether the real terminal is the job's controlling terminal.
    is_controlling: bool,
    /// Whether the real terminal is the job's standard input.
    is_input: bool,
    /// Since when keys have been waiting on the real terminal.
    keys_since: Option<Instant>,
}

impl PseudoTerminal {
    /// Opens a pty with the size and modes of `real`. Also returns the master and the job's end.
    pub fn open(real: &File, is_input: bool) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let mut modes = tcgetattr(real)?;
        // The real terminal turns \n into \r\n, so the pty must not do that too.
        modes.output_flags.remove(OutputFlags::OPOST);
        let pair = nix::pty::openpty(sys::window_size(real).as_ref(), &modes)?;
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        let modes = tcgetattr(&pair.master)?;
        let pty = Self {
            real: reopen(real).map_or_else(|| real.try_clone(), Ok)?,
            master: pair.master.try_clone()?.into(),
            path: ttyname(&pair.slave)?,
            initial_modes: modes.clone(),
            modes,
            real_modes_after_copy: None,
            is_controlling: tcgetpgrp(real).is_ok(),
            is_input,
            keys_since: None,
        };
        Ok((pty, pair.master, pair.slave))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        [&self.real, &self.master].into_iter().map(AsRawFd::as_raw_fd)
    }

    /// The time until the next update.
    pub fn interval(&self, since_output: Duration) -> Duration {
        if self.has_changed_modes() && since_output < POLL_INTERVAL {
            POLL_INTERVAL_AFTER_OUTPUT
        } else {
            POLL_INTERVAL
        }
    }

    /// Whether a program has set modes on the pty. The program may restore them at any moment.
    fn has_changed_modes(&self) -> bool {
        self.modes != self.initial_modes
    }

    /// Copies modes and keys while the supervisor or the job is in the foreground. `at_end` means that this may be the
    /// last call.
    pub fn update(&mut self, supervisor_and_job: [Pid; 2], at_end: bool) {
        self.keys_since = has_input(&self.real).then(|| self.keys_since.unwrap_or_else(Instant::now));
        let Ok(new) = tcgetattr(&self.master) else { return };
        let has_work = self.keys_since.is_some() || new != self.modes;
        // While the job is in the background, another program owns the terminal.
        if has_work && (!self.is_controlling || supervisor_and_job.into_iter().any(is_in_foreground)) {
            let _ = self.copy_modes(new, at_end);
            self.forward_keys(at_end);
        }
    }

    /// Copies the real terminal's window size to the pty. Returns whether the size has changed.
    pub fn copy_size(&self) -> bool {
        let Some((old, new)) = sys::window_size(&self.master).zip(sys::window_size(&self.real)) else { return false };
        let has_changed = (old.ws_row, old.ws_col) != (new.ws_row, new.ws_col);
        if has_changed {
            sys::set_window_size(&self.master, &new);
        }
        has_changed
    }

    /// Copies only the modes that changed, since the job may set other modes through its standard input.
    fn copy_modes(&mut self, new: Termios, at_end: bool) -> nix::Result<()> {
        let old = &self.modes;
        if new == *old {
            return Ok(());
        }
        let mut real = tcgetattr(&self.real)?;
        // A pager has exited, and a line editor has set modes on the real terminal since the last poll. The editor
        // would never see Enter if the modes that the pager restored overwrote its own.
        if !at_end
            && new == self.initial_modes
            && self.real_modes_after_copy.as_ref().is_some_and(|copied| *copied != real)
        {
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
        self.real_modes_after_copy = tcgetattr(&self.real).ok();
        Ok(())
    }

    /// Forwards typed keys if a program waits for them on the pty. Otherwise the keys stay unread.
    fn forward_keys(&mut self, at_end: bool) -> Option<()> {
        let (since, mut job_end) = (self.keys_since?, open_without_blocking(&self.path)?);
        // A terminal allows one reader at a time, so even an empty read fails while another reader waits.
        let is_reading = job_end.read(&mut []).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        // A program that waits in `poll` cannot be detected. Assume one if the job probably reads keys from the pty.
        let may_poll =
            !self.is_input && (!self.is_controlling || self.has_changed_modes()) && !at_end && !has_input(&job_end);
        if !(is_reading || may_poll && since.elapsed() >= UNREAD_KEYS_TIMEOUT) || !has_input(&self.real) {
            return None;
        }
        let mut keys = [0; 4096];
        match self.real.read(&mut keys).ok()? {
            0 => self.master.write_all(&[self.modes.control_chars[SpecialCharacterIndices::VEOF as usize]]).ok(),
            length if self.modes.local_flags.contains(LocalFlags::ECHO) => {
                // The real terminal has echoed the keys. EXTPROC suppresses a second echo, and the poll in
                // `has_input` makes the pty process the keys while EXTPROC is set.
                self.set_external_processing(true);
                let written = self.master.write_all(&keys[..length]);
                has_input(&job_end);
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

/// Opens the same terminal again, with O_NONBLOCK.
pub fn reopen(terminal: &File) -> Option<File> {
    // Device 5:2 is /dev/ptmx, a pty master. Opening it again would make a new pseudo-terminal.
    if terminal.metadata().ok()?.rdev() == nix::sys::stat::makedev(5, 2) {
        return None;
    }
    let path = if tcgetpgrp(terminal).is_ok() { "/dev/tty".into() } else { path_of(terminal) };
    open_without_blocking(path.as_ref())
}

fn has_input(terminal: &File) -> bool {
    poll(&mut [PollFd::new(terminal.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

/// Reads /proc, because `tcgetpgrp` does not work in the relay's separate session.
fn is_in_foreground(pid: Pid) -> bool {
    let stat = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.tpgid == stat.pgrp)
}

fn open_without_blocking(path: &Path) -> Option<File> {
    File::options().read(true).write(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path).ok()
}
