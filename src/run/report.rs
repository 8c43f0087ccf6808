//! What `run` knows of a job. These types are also its JSON.

use serde::Serialize;

use crate::diagnosis::{Diagnosis, Finding, JobStatus, Measured, ProcessUsage};
use crate::model::{Pid, Usage};

/// Raised when a field changes its meaning or goes.
const VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    pub state: State,
    /// As a shell gives it: 128 and the signal's number for a job that a signal ended.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub duration_seconds: Option<f64>,
    /// False if the watcher died or could not be started.
    pub watched_throughout: bool,
    /// The job printed faster than the watcher could read, so an error may have been missed.
    pub output_skipped: bool,
    /// `stdout` and `stderr`, if reading them would have changed them for the job or was not wanted.
    pub unread_output: Vec<&'static str>,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    /// The limits that the job came near, in the order of their warnings.
    pub warnings: Vec<Finding>,
    pub peaks: Peaks,
    /// The size of /dev/shm that fits the job's peak with room to spare. Only a job that
    /// succeeded has shown its whole need.
    pub shm_size_needed_bytes: Option<u64>,
    pub left_behind: Option<LeftBehind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Succeeded,
    Failed,
}

impl Report {
    /// A report that knows nothing but how the job ended.
    pub fn bare(ending: JobStatus) -> Self {
        let (state, exit_code, signal) = match ending {
            JobStatus::Running => (State::Running, None, None),
            JobStatus::Exited(0) => (State::Succeeded, Some(0), None),
            JobStatus::Exited(code) => (State::Failed, Some(code), None),
            JobStatus::Signalled(signal) => (State::Failed, Some(128 + signal), Some(signal)),
        };
        Self {
            version: VERSION,
            state,
            exit_code,
            signal,
            duration_seconds: None,
            watched_throughout: false,
            output_skipped: false,
            unread_output: Vec::new(),
            diagnosis: Diagnosis::default(),
            warnings: Vec::new(),
            peaks: Peaks::default(),
            shm_size_needed_bytes: None,
            left_behind: None,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Peaks {
    /// The job's own part of `shm_bytes`.
    pub job_shm_bytes: Option<u64>,
    pub shm_bytes: Option<Usage>,
    pub shm_inodes: Option<Usage>,
    pub open_fds: Option<ProcessPeak>,
    pub mappings: Option<ProcessPeak>,
    pub cgroup_memory: Option<Usage>,
    pub node_memory: Option<Usage>,
    pub processes: Option<u64>,
}

impl Peaks {
    pub fn new(measured: &Measured, job_shm_bytes: Option<u64>, processes: u64) -> Self {
        let of_process = |process: &ProcessUsage| ProcessPeak {
            usage: process.usage,
            pid: process.pid,
            command: process.command.clone(),
        };
        Self {
            job_shm_bytes,
            shm_bytes: measured.shm_bytes,
            shm_inodes: measured.shm_inodes,
            open_fds: measured.fds.as_ref().map(of_process),
            mappings: measured.mappings.as_ref().map(of_process),
            cgroup_memory: measured.memory,
            node_memory: measured.node_memory,
            // A job can end before the first look.
            processes: Some(processes.max(1)),
        }
    }
}

/// The process that came nearest to one of its own limits.
#[derive(Debug, Serialize)]
pub struct ProcessPeak {
    #[serde(flatten)]
    pub usage: Usage,
    pub pid: Pid,
    pub command: String,
}

#[derive(Debug, Default, Serialize)]
pub struct LeftBehind {
    /// Largest first.
    pub files: Vec<LeftFile>,
    pub processes: Vec<LeftProcess>,
}

#[derive(Debug, Serialize)]
pub struct LeftFile {
    /// Within /dev/shm.
    pub name: String,
    pub producer: String,
    pub size_bytes: u64,
    pub allocated_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct LeftProcess {
    pub pid: Pid,
    pub command: String,
}
