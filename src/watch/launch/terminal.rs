//! The pseudo-terminal that stands in for the real one on the job's output.
//!
//! The real terminal stays the job's input and its controlling terminal, so the kernel itself
//! delivers Ctrl-C and Ctrl-Z, and nothing typed ahead is swallowed. What is left to do here is for
//! programs that treat their output as the terminal: curses sets its modes there, and `less` reads
//! its keys there.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::sys::termios::{OutputFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, tcgetpgrp, ttyname};

use super::sys;

/// Keeps the two terminals alike.
pub struct Mirror {
    real: File,
    master: File,
    /// The path of the job's end.
    path: PathBuf,
    /// The stand-in's modes when they were last carried over.
    modes: Termios,
    first_modes: Termios,
    /// The real terminal's modes just after that.
    left: Option<Termios>,
    /// The real terminal, opened not to block, if it is the controlling one.
    keyboard: Option<File>,
}

impl Mirror {
    /// Opens a pseudo-terminal with the size and modes of `real`. Also returns our end and the job's.
    pub fn open(real: &File) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let mut modes = tcgetattr(real)?;
        // The real terminal turns \n into \r\n, and once is enough.
        modes.output_flags.remove(OutputFlags::OPOST);
        let pair = nix::pty::openpty(sys::window_size(real).as_ref(), &modes)?;
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        let modes = tcgetattr(&pair.master)?;
        let mirror = Self {
            real: real.try_clone()?,
            master: pair.master.try_clone()?.into(),
            path: ttyname(&pair.slave)?,
            first_modes: modes.clone(),
            modes,
            left: None,
            keyboard: tcgetpgrp(real).ok().and_then(|_| open_without_blocking("/dev/tty".as_ref())),
        };
        Ok((mirror, pair.master, pair.slave))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        [&self.real, &self.master].into_iter().chain(&self.keyboard).map(AsRawFd::as_raw_fd)
    }

    /// A program has set modes on the stand-in, and may give them up at any moment.
    pub fn is_altered(&self) -> bool {
        self.modes != self.first_modes
    }

    /// Carries modes and keys over while one of `owners` is in the foreground. `at_end` says that
    /// there may be no later chance.
    pub fn update(&mut self, owners: [Pid; 2], at_end: bool) {
        let has_keys = self.keyboard.as_ref().is_some_and(|keys| rustix::io::ioctl_fionread(keys).unwrap_or(0) > 0);
        let Ok(new) = tcgetattr(&self.master) else { return };
        // In the background the terminal is another program's.
        if (has_keys || new != self.modes) && (self.keyboard.is_none() || owners.into_iter().any(is_in_foreground)) {
            let _ = self.copy_modes(new, at_end);
            self.pass_keys();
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
    fn pass_keys(&self) {
        let Some(mut keyboard) = self.keyboard.as_ref() else { return };
        // A terminal takes one reader at a time, so even an empty read is refused while another waits.
        let awaited = open_without_blocking(&self.path)
            .is_some_and(|mut end| end.read(&mut []).is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        let mut keys = [0; 256];
        if awaited && let Ok(length) = keyboard.read(&mut keys) {
            let _ = (&self.master).write(&keys[..length]);
        }
    }
}

/// The relay is in a session of its own, where `tcgetpgrp` does not work.
fn is_in_foreground(pid: Pid) -> bool {
    let stat = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.tpgid == stat.pgrp)
}

fn open_without_blocking(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path).ok()
}
