//! How the watcher gets to read the job's output, with the least change to where it goes.
//!
//! | the caller gave | the job gets | the watcher reads |
//! | --- | --- | --- |
//! | a file | that file | the file, behind the job |
//! | a terminal | a pseudo-terminal | the relay's copy |
//! | a pipe or a socket | a pipe | the relay's copy |

use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::pipe2;

use super::{sys, terminal};

/// A stream that passes through the relay.
pub struct Relayed {
    /// What the job writes comes out here.
    pub source: File,
    /// The path of the job's end, if that is a pseudo-terminal.
    pub terminal: Option<PathBuf>,
    pub destination: File,
}

/// A relayed stream, and the pipe that takes the watcher's copy of it.
pub struct Channel {
    pub stream: Relayed,
    pub tap: File,
}

impl Channel {
    pub fn descriptors(&self) -> [RawFd; 3] {
        [&self.stream.source, &self.stream.destination, &self.tap].map(AsRawFd::as_raw_fd)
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

#[derive(Default)]
pub struct Streams {
    /// What replaces the job's standard output and error.
    pub for_job: [Option<OwnedFd>; 2],
    pub relayed: Vec<Channel>,
    pub taps: Vec<Tap>,
}

impl Streams {
    pub fn intercept() -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let (out, err) = (stdout.metadata()?, stderr.metadata()?);
        let mut streams = Self::default();
        if !sys::was_closed(2) {
            streams.for_job[1] = streams.add(stderr, true)?;
        }
        if sys::was_closed(1) || is_discarded(&stdout) {
            return Ok(streams);
        }
        streams.for_job[0] = if (out.dev(), out.ino()) == (err.dev(), err.ino()) {
            // Only one channel for both keeps their lines in order.
            streams.taps.iter_mut().for_each(|tap| tap.is_stdout = true);
            streams.for_job[1].as_ref().map(OwnedFd::try_clone).transpose()?
        } else {
            streams.add(stdout, false)?
        };
        Ok(streams)
    }

    /// Returns what the job gets in place of `destination`.
    fn add(&mut self, destination: File, is_stderr: bool) -> io::Result<Option<OwnedFd>> {
        let kind = destination.metadata()?.file_type();
        if kind.is_file()
            && let Ok(file) = read_behind(&destination)
        {
            self.taps.push(Tap { file, is_log_file: true, is_stderr, is_stdout: !is_stderr });
            return Ok(None);
        }
        let (source, for_job, terminal) = if destination.is_terminal() {
            // Where there are no pseudo-terminals to be had, the job keeps the real one.
            let Ok((source, for_job, path)) = terminal::open_like(&destination) else { return Ok(None) };
            (source, for_job, Some(path))
        } else if kind.is_fifo() || kind.is_socket() || kind.is_file() || is_discarded(&destination) {
            let (source, for_job) = pipe2(OFlag::O_CLOEXEC)?;
            (source, for_job, None)
        } else {
            return Ok(None);
        };
        fcntl(&source, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (copy, tap) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        self.relayed
            .push(Channel { stream: Relayed { source: source.into(), terminal, destination }, tap: tap.into() });
        self.taps.push(Tap { file: copy.into(), is_log_file: false, is_stderr, is_stdout: !is_stderr });
        Ok(Some(for_job))
    }
}

/// Opens the same file for reading, at the place where the job's output will begin.
fn read_behind(mut written: &File) -> io::Result<File> {
    let mut file = File::open(format!("/proc/self/fd/{}", written.as_raw_fd()))?;
    let appends = OFlag::from_bits_retain(fcntl(written, FcntlArg::F_GETFL)?).contains(OFlag::O_APPEND);
    file.seek(if appends { SeekFrom::End(0) } else { SeekFrom::Start(written.stream_position()?) })?;
    Ok(file)
}

fn is_discarded(file: &File) -> bool {
    let null = nix::sys::stat::makedev(1, 3);
    file.metadata().is_ok_and(|facts| facts.file_type().is_char_device() && facts.rdev() == null)
}
