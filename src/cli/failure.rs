//! How a command fails: its error message and exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::text;

pub type Outcome = Result<ExitCode, Failure>;

/// Why a command stops early, which decides its exit status.
#[derive(Debug)]
pub enum Failure {
    Failed(String),
    /// Bad usage or a bad config.
    Usage(String),
    /// The reader closed the pipe, as `head` does. This is not an error.
    ClosedPipe,
}

impl Failure {
    pub fn failed(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }

    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Failed(message) => (1, message),
            Self::Usage(message) => (2, message),
            Self::ClosedPipe => return ExitCode::SUCCESS,
        };
        let lines: Vec<_> = message.lines().map(text::printable).collect();
        let _ = writeln!(io::stderr(), "shmwarden: {}", lines.join("\n"));
        ExitCode::from(status)
    }
}

/// Use this only for errors in writing the result. Other I/O errors need a message that says what was being done.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Failed(format!("cannot write the result: {error}")),
        }
    }
}
