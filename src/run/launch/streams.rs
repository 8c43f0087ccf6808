//! How the watcher gets to read the job's output, with the least change to where it goes.
//!
//! | the caller gave | the job gets | the watcher reads |
//! | --- | --- | --- |
//! | a file | that file | the file, behind the job |
//! | a terminal | a pseudo-terminal | the relay's copy |
//! | the writing end of an unnamed pipe | another pipe | the relay's copy |
//! | /dev/null as standard error | a pipe | the relay's copy |
//! | anything else | the same | nothing |
//!
//! No stand-in behaves as a socket does, which the job may read and ask for its peer, or as a named
//! pipe does, whose readers come and go.

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::pipe2;

use super::destination::{Destination, pipe_size, set_pipe_size};
use super::sys;
use super::terminal::Mirror;
use crate::probe::sys::path_of;

/// A stream that passes through the relay.
pub struct Channel {
    /// What the job writes comes out here. Reading never blocks.
    pub source: File,
    pub destination: Destination,
    /// Takes the watcher's copy.
    pub tap: File,
    /// For a terminal.
    pub mirror: Option<Mirror>,
    pub is_stderr: bool,
}

impl Channel {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let own = [self.source.as_fd(), self.destination.as_fd(), self.tap.as_fd()].map(|fd| fd.as_raw_fd());
        own.into_iter().chain(self.mirror.iter().flat_map(Mirror::descriptors))
    }
}

/// Where the watcher reads one stream. Reading never blocks.
pub struct Tap {
    pub file: File,
    /// It is the caller's own file, which `poll` cannot wait for and others may write to.
    pub is_log_file: bool,
    /// The watcher's own messages go to the same place.
    pub is_stderr: bool,
    pub is_stdout: bool,
}

/// What the job gets in place of these descriptors of the caller's.
pub struct Replacement {
    pub numbers: Vec<RawFd>,
    pub file: OwnedFd,
}

#[derive(Default)]
pub struct Streams {
    pub for_job: Vec<Replacement>,
    pub relayed: Vec<Channel>,
    pub taps: Vec<Tap>,
    /// The names of the streams that the watcher cannot read.
    pub unread: Vec<&'static str>,
}

impl Streams {
    /// `others` are the caller's descriptors above the standard three.
    pub fn intercept(others: &[RawFd], is_wanted: bool) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let reads_stdout = !sys::was_closed(1) && !is_null(&stdout.metadata()?);
        // Only one channel for both keeps their lines in order.
        let is_shared = reads_stdout && leads_to(1, &stderr.metadata()?);
        let mut streams = Self::default();
        if is_wanted && !sys::was_closed(2) {
            streams.add(stderr, if is_shared { vec![1, 2] } else { vec![2] }, others)?;
        }
        if is_wanted && reads_stdout && !is_shared {
            streams.add(stdout, vec![1], others)?;
        }
        streams.unread.extend((reads_stdout && !streams.taps.iter().any(|tap| tap.is_stdout)).then_some("stdout"));
        streams
            .unread
            .extend((!sys::was_closed(2) && !streams.taps.iter().any(|tap| tap.is_stderr)).then_some("stderr"));
        Ok(streams)
    }

    fn add(&mut self, destination: File, mut numbers: Vec<RawFd>, others: &[RawFd]) -> io::Result<()> {
        let (facts, is_stdout, is_stderr) = (destination.metadata()?, numbers.contains(&1), numbers.contains(&2));
        if facts.is_file()
            && let Ok(file) = read_behind(&destination)
        {
            self.taps.push(Tap { file, is_log_file: true, is_stderr, is_stdout });
            return Ok(());
        }
        let (mirror, source, for_job) = if destination.is_terminal() {
            // Where there are no pseudo-terminals to be had, the job keeps the real one.
            let Ok((mirror, source, for_job)) = Mirror::open(&destination, leads_to(0, &facts)) else { return Ok(()) };
            (Some(mirror), source, for_job)
        } else if is_null(&facts) || is_unnamed_pipe(&destination) {
            let (source, for_job) = pipe2(OFlag::O_CLOEXEC)?;
            (None, source, for_job)
        } else {
            return Ok(());
        };
        if let Some(size) = pipe_size(&destination) {
            set_pipe_size(&for_job, size);
            // What the job writes to a copy, as from `3>&1`, must not overtake the rest.
            numbers.extend(others.iter().filter(|&&fd| leads_to(fd, &facts) && sys::is_plain_output(fd)));
        }
        if !is_null(&facts) {
            fcntl(&for_job, FcntlArg::F_SETFL(flags_of(&destination)? & OFlag::O_NONBLOCK))?;
        }
        fcntl(&source, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (copy, tap) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let destination = Destination::new(destination);
        self.relayed.push(Channel { source: source.into(), destination, tap: tap.into(), mirror, is_stderr });
        self.taps.push(Tap { file: copy.into(), is_log_file: false, is_stderr, is_stdout });
        self.for_job.push(Replacement { numbers, file: for_job });
        Ok(())
    }
}

/// Opens the same file for reading, at the place where the job's output will begin.
fn read_behind(mut written: &File) -> io::Result<File> {
    let mut file = File::open(path_of(written))?;
    let appends = flags_of(written)?.contains(OFlag::O_APPEND);
    file.seek(if appends { SeekFrom::End(0) } else { SeekFrom::Start(written.stream_position()?) })?;
    Ok(file)
}

fn flags_of(file: &File) -> nix::Result<OFlag> {
    fcntl(file, FcntlArg::F_GETFL).map(OFlag::from_bits_retain)
}

fn is_unnamed_pipe(file: &File) -> bool {
    let has_no_name = std::fs::read_link(path_of(file)).is_ok_and(|target| !target.is_absolute());
    has_no_name && pipe_size(file).is_some() && sys::is_plain_output(file.as_raw_fd())
}

fn leads_to(fd: RawFd, file: &Metadata) -> bool {
    let facts = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    facts.is_ok_and(|facts| (facts.dev(), facts.ino()) == (file.dev(), file.ino()))
}

fn is_null(file: &Metadata) -> bool {
    file.file_type().is_char_device() && file.rdev() == nix::sys::stat::makedev(1, 3)
}
