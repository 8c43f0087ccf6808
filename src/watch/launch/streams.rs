//! How the watcher gets to read the job's output, with the least change to where it goes.
//!
//! | the caller gave | the job gets | the watcher reads |
//! | --- | --- | --- |
//! | a file | that file | the file, behind the job |
//! | a terminal | a pseudo-terminal | the relay's copy |
//! | a pipe | another pipe | the relay's copy |
//! | a stream socket that is not also its input | another socket | the relay's copy |
//! | any other socket or device | the same | nothing |

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use nix::unistd::pipe2;

use super::destination::Destination;
use super::sys;
use super::terminal::Mirror;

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
}

impl Streams {
    /// `others` are the caller's descriptors above the standard three.
    pub fn intercept(others: &[RawFd]) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let reads_stdout = !sys::was_closed(1) && !is_null(&stdout.metadata()?);
        // Only one channel for both keeps their lines in order.
        let is_shared = reads_stdout && leads_to(1, &stderr.metadata()?);
        let mut streams = Self::default();
        if !sys::was_closed(2) {
            streams.add(stderr, if is_shared { vec![1, 2] } else { vec![2] }, others)?;
        }
        if reads_stdout && !is_shared {
            streams.add(stdout, vec![1], others)?;
        }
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
            let Ok((mirror, source, for_job)) = Mirror::open(&destination) else { return Ok(()) };
            (Some(mirror), source, for_job)
        } else if getsockopt(&destination, sockopt::SockType) == Ok(SockType::Stream) && !leads_to(0, &facts) {
            let (source, for_job) = UnixStream::pair()?;
            (None, source.into(), for_job.into())
        } else if facts.file_type().is_fifo() || facts.is_file() || is_null(&facts) {
            let (source, for_job) = pipe2(OFlag::O_CLOEXEC)?;
            (None, source, for_job)
        } else {
            return Ok(());
        };
        if facts.file_type().is_fifo() {
            // What the job writes to a copy, as from `3>&1`, must not overtake the rest.
            numbers.extend(others.iter().filter(|&&fd| leads_to(fd, &facts) && sys::is_write_only(fd)));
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
    let mut file = File::open(format!("/proc/self/fd/{}", written.as_raw_fd()))?;
    let appends = OFlag::from_bits_retain(fcntl(written, FcntlArg::F_GETFL)?).contains(OFlag::O_APPEND);
    file.seek(if appends { SeekFrom::End(0) } else { SeekFrom::Start(written.stream_position()?) })?;
    Ok(file)
}

fn leads_to(fd: RawFd, file: &Metadata) -> bool {
    let facts = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    facts.is_ok_and(|facts| (facts.dev(), facts.ino()) == (file.dev(), file.ino()))
}

fn is_null(file: &Metadata) -> bool {
    file.file_type().is_char_device() && file.rdev() == nix::sys::stat::makedev(1, 3)
}
