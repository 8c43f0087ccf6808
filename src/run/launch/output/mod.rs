//! Chooses how the watcher reads the job's output, with the least change for the job.
//!
//! | the launcher gave | the job gets | the watcher reads |
//! | --- | --- | --- |
//! | a file | that file | the file itself |
//! | a terminal | a pseudo-terminal | the relay's copy |
//! | the writing end of an unnamed pipe | another pipe | the relay's copy |
//! | /dev/null as standard error | a pipe | the relay's copy |
//! | anything else | the same | nothing |
//!
//! Sockets and named pipes are not replaced, because no substitute behaves the same. The job may read from a socket or
//! ask for its peer, and the readers of a named pipe come and go.

pub mod destination;
pub mod pseudo_terminal;

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::pipe2;

use super::sys;
use crate::probe::sys::path_of;
use destination::{Destination, pipe_size, set_pipe_size};
use pseudo_terminal::PseudoTerminal;

/// The files that the relay needs for one stream.
pub struct StreamEnds {
    /// The job's output is read from here. Reading never blocks.
    pub source: File,
    pub destination: Destination,
    /// The writing end of the watcher's [`Tap`].
    pub tap: File,
    /// Set if the destination is a terminal.
    pub pty: Option<PseudoTerminal>,
    pub is_stderr: bool,
}

impl StreamEnds {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let own = [self.source.as_fd(), self.destination.as_fd(), self.tap.as_fd()].map(|fd| fd.as_raw_fd());
        own.into_iter().chain(self.pty.iter().flat_map(PseudoTerminal::descriptors))
    }
}

/// The file from which the watcher reads a copy of one stream. Reading never blocks.
pub struct Tap {
    pub file: File,
    /// The stream goes to a regular file. `poll` cannot wait for that file, and other processes may write to it.
    pub is_log_file: bool,
    /// The watcher's own messages go to this stream too.
    pub is_stderr: bool,
    pub is_stdout: bool,
}

/// A file that the job gets in place of the launcher's descriptors with these numbers.
pub struct Replacement {
    pub numbers: Vec<RawFd>,
    pub file: OwnedFd,
}

#[derive(Default)]
pub struct Streams {
    pub for_job: Vec<Replacement>,
    pub relayed: Vec<StreamEnds>,
    pub taps: Vec<Tap>,
    /// The names of the streams that the watcher cannot read.
    pub unread: Vec<&'static str>,
}

impl Streams {
    /// Sets up the taps for standard output and error. `other_fds` are the inherited descriptors above 2.
    pub fn intercept(other_fds: &[RawFd], read_output: bool) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let reads_stdout = !sys::was_closed(1) && !is_null(&stdout.metadata()?);
        // If both streams go to the same place, they must share one pipe to keep their lines in order.
        let is_shared = reads_stdout && is_same_file(1, &stderr.metadata()?);
        let mut streams = Self::default();
        if read_output && !sys::was_closed(2) {
            streams.add(stderr, if is_shared { vec![1, 2] } else { vec![2] }, other_fds)?;
        }
        if read_output && reads_stdout && !is_shared {
            streams.add(stdout, vec![1], other_fds)?;
        }
        streams.unread.extend((reads_stdout && !streams.taps.iter().any(|tap| tap.is_stdout)).then_some("stdout"));
        streams
            .unread
            .extend((!sys::was_closed(2) && !streams.taps.iter().any(|tap| tap.is_stderr)).then_some("stderr"));
        Ok(streams)
    }

    fn add(&mut self, destination: File, mut numbers: Vec<RawFd>, other_fds: &[RawFd]) -> io::Result<()> {
        let (metadata, is_stdout, is_stderr) = (destination.metadata()?, numbers.contains(&1), numbers.contains(&2));
        if metadata.is_file()
            && let Ok(file) = reopen_for_reading(&destination)
        {
            self.taps.push(Tap { file, is_log_file: true, is_stderr, is_stdout });
            return Ok(());
        }
        let (pty, source, for_job) = if destination.is_terminal() {
            // If no pseudo-terminal is available, the job keeps the real terminal.
            let Ok((pty, source, for_job)) = PseudoTerminal::open(&destination, is_same_file(0, &metadata)) else {
                return Ok(());
            };
            (Some(pty), source, for_job)
        } else if is_null(&metadata) || is_unnamed_pipe(&destination) {
            let (source, for_job) = pipe2(OFlag::O_CLOEXEC)?;
            (None, source, for_job)
        } else {
            return Ok(());
        };
        if let Some(size) = pipe_size(&destination) {
            set_pipe_size(&for_job, size);
            // Output to a duplicate of the pipe, as from `3>&1`, must not overtake the rest.
            numbers.extend(other_fds.iter().filter(|&&fd| is_same_file(fd, &metadata) && sys::is_plain_output(fd)));
        }
        if !is_null(&metadata) {
            fcntl(&for_job, FcntlArg::F_SETFL(flags_of(&destination)? & OFlag::O_NONBLOCK))?;
        }
        fcntl(&source, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (copy, tap) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let destination = Destination::new(destination);
        self.relayed.push(StreamEnds { source: source.into(), destination, tap: tap.into(), pty, is_stderr });
        self.taps.push(Tap { file: copy.into(), is_log_file: false, is_stderr, is_stdout });
        self.for_job.push(Replacement { numbers, file: for_job });
        Ok(())
    }
}

/// Opens the same file for reading, at the offset where the job's output will begin.
fn reopen_for_reading(mut written: &File) -> io::Result<File> {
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

fn is_same_file(fd: RawFd, file: &Metadata) -> bool {
    let metadata = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    metadata.is_ok_and(|metadata| (metadata.dev(), metadata.ino()) == (file.dev(), file.ino()))
}

fn is_null(file: &Metadata) -> bool {
    file.file_type().is_char_device() && file.rdev() == nix::sys::stat::makedev(1, 3)
}
