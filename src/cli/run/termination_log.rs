//! Writes a failed job's diagnosis where `kubectl describe pod` shows it.

use std::io::Write;

use crate::cli::findings::{self, Layout, MAX_LINES};
use crate::run::{JobState, RunReport};

/// The kubelet creates this file, unless the pod sets `terminationMessagePath`.
const PATH: &str = "/dev/termination-log";
/// The kubelet keeps only the last 4,096 bytes, and the cause comes first.
const MAX_BYTES: usize = 4096;

/// Does nothing outside a pod, or if the job has written a message of its own.
pub fn write(report: &RunReport) {
    let is_empty_file = std::fs::metadata(PATH).is_ok_and(|file| file.is_file() && file.len() == 0);
    if report.state != JobState::Failed || report.diagnosis.findings.is_empty() || !is_empty_file {
        return;
    }
    let mut plain = anstream::StripStream::new(b"shmwarden: ".to_vec());
    let _ =
        findings::write_diagnosis(&mut plain, &report.diagnosis, Layout { max_lines: Some(MAX_LINES), width: None });
    let message = String::from_utf8_lossy(&plain.into_inner()).into_owned();
    let message = &message[..message.floor_char_boundary(MAX_BYTES)];
    let _ = std::fs::File::options().append(true).open(PATH).and_then(|mut file| file.write_all(message.as_bytes()));
}
