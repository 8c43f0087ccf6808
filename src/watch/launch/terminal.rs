//! The pseudo-terminal that stands in for the real one on the job's output.
//!
//! The real terminal stays the job's input and its controlling terminal, so the kernel itself
//! delivers Ctrl-C and Ctrl-Z, and nothing typed ahead is swallowed. What is left to do here is for
//! programs that treat their output as the terminal: curses sets its modes there, and `less` reads
//! its keys there.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{O_NOCTTY, O_NONBLOCK, SIGWINCH};
use nix::sys::termios::{OutputFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp, ttyname};

use super::streams::Relayed;
use super::sys;

/// A pseudo-terminal with the size and modes of `real`: our end, the job's end and its path.
pub fn open_like(real: &File) -> io::Result<(OwnedFd, OwnedFd, PathBuf)> {
    let mut modes = tcgetattr(real)?;
    // The real terminal turns \n into \r\n, and once is enough.
    modes.output_flags.remove(OutputFlags::OPOST);
    let pair = nix::pty::openpty(sys::window_size(real).as_ref(), &modes)?;
    for end in [&pair.master, &pair.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    let path = ttyname(&pair.slave)?;
    Ok((pair.master, pair.slave, path))
}

/// Keeps the two terminals alike.
pub struct Mirror<'a> {
    stream: &'a Relayed,
    path: &'a Path,
    /// The stand-in's modes when they were last carried over.
    modes: Termios,
    first_modes: Termios,
    /// The real terminal's modes just after that.
    left: Option<Termios>,
    /// The real terminal, opened not to block, if it is the controlling one.
    keyboard: Option<File>,
}

impl<'a> Mirror<'a> {
    pub fn new(stream: &'a Relayed) -> Option<Self> {
        let keyboard = tcgetpgrp(&stream.destination).ok().and_then(|_| open_without_blocking("/dev/tty".as_ref()));
        let (path, modes) = (stream.terminal.as_deref()?, tcgetattr(&stream.source).ok()?);
        Some(Self { stream, path, first_modes: modes.clone(), modes, left: None, keyboard })
    }

    /// A program has set modes on the stand-in, and may give them up at any moment.
    pub fn is_altered(&self) -> bool {
        self.modes != self.first_modes
    }

    /// `at_end` says that there may be no later chance.
    pub fn update(&mut self, job: Option<Pid>, at_end: bool) {
        self.copy_size();
        // In the background the terminal is another program's.
        let is_ours = |group| group == getpgrp() || job.is_some_and(|job| getpgid(Some(job)) == Ok(group));
        if tcgetpgrp(&self.stream.destination).ok().is_none_or(is_ours) {
            let _ = self.copy_modes(at_end);
            self.pass_keys();
        }
    }

    fn copy_size(&self) {
        let Some(size) = sys::window_size(&self.stream.destination) else { return };
        if sys::window_size(&self.stream.source)
            .is_some_and(|old| (old.ws_row, old.ws_col) != (size.ws_row, size.ws_col))
        {
            sys::set_window_size(&self.stream.source, &size);
            // The job had the kernel's signal already, and may have read the old size then.
            sys::send(Pid::from_raw(0), SIGWINCH);
        }
    }

    /// Carries over only what changed, since the job may set other modes through its input.
    fn copy_modes(&mut self, at_end: bool) -> nix::Result<()> {
        let (old, new) = (&self.modes, tcgetattr(&self.stream.source)?);
        if new == *old {
            return Ok(());
        }
        let mut real = tcgetattr(&self.stream.destination)?;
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
        tcsetattr(&self.stream.destination, SetArg::TCSANOW, &real)?;
        self.left = tcgetattr(&self.stream.destination).ok();
        Ok(())
    }

    /// Hands typed keys to a program that waits for them on the stand-in, and takes none otherwise.
    fn pass_keys(&self) {
        let Some(mut keyboard) = self.keyboard.as_ref() else { return };
        if rustix::io::ioctl_fionread(keyboard).unwrap_or(0) == 0 {
            return;
        }
        // A terminal takes one reader at a time, so even an empty read is refused while another waits.
        let awaited = open_without_blocking(self.path)
            .is_some_and(|mut end| end.read(&mut []).is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        let mut keys = [0; 256];
        if awaited && let Ok(length) = keyboard.read(&mut keys) {
            let _ = (&self.stream.source).write(&keys[..length]);
        }
    }
}

fn open_without_blocking(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path).ok()
}
