//! Writes the JSON report of `run` to a file or a standard stream.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::run::{JobState, RunReport, launch};

/// Opened before the job starts, so that a bad path is reported at once.
pub struct ReportFile {
    file: File,
    /// True for a regular file. It can get an early report while the job still runs, which the final report replaces.
    rewritable: bool,
    /// 0 for standard output and 1 for standard error.
    stream: Option<usize>,
}

impl ReportFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        // A path such as /dev/stderr may be the job's log, which must not be emptied.
        let identity = |facts: std::fs::Metadata| (facts.dev(), facts.ino());
        for (index, stream) in [io::stdout().as_fd(), io::stderr().as_fd()].into_iter().enumerate() {
            let file = File::from(stream.try_clone_to_owned()?);
            if path.metadata().map(identity).ok() == Some(identity(file.metadata()?)) {
                return Ok(Self { file, rewritable: false, stream: Some(index) });
            }
        }
        let file = File::create(path)?;
        Ok(Self { rewritable: file.metadata()?.is_file(), file, stream: None })
    }

    pub fn on_stdout() -> io::Result<Self> {
        Ok(Self { file: io::stdout().as_fd().try_clone_to_owned()?.into(), rewritable: false, stream: Some(0) })
    }

    /// Writes the only report of an unwatched job. A stream gets it before the job's output, since `run` is gone later.
    pub fn write_before_exec(&self, report: &RunReport) -> io::Result<()> {
        if self.rewritable {
            return self.write(report, [false; 2]);
        }
        launch::print_before_exec(&self.file, format!("{}\n", serde_json::to_string(report)?).as_bytes());
        Ok(())
    }

    /// `mid_line` says whether the job left its standard output, and its standard error, in the middle of a line.
    pub fn write(&self, report: &RunReport, mid_line: [bool; 2]) -> io::Result<()> {
        if self.rewritable {
            let json = serde_json::to_string_pretty(report)? + "\n";
            self.file.write_all_at(json.as_bytes(), 0)?;
            self.file.set_len(json.len() as u64)
        } else if report.state == JobState::Running {
            Ok(())
        } else {
            let start = if self.stream.is_some_and(|stream| mid_line[stream]) { "\n" } else { "" };
            match launch::print(&self.file, format!("{start}{}\n", serde_json::to_string(report)?).as_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                result => result,
            }
        }
    }
}

impl AsRawFd for ReportFile {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
