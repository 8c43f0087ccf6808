//! The report of `run`. These types are also its JSON.

use serde::{Serialize, Serializer};

use super::holders::Holders;
use super::rescue::Changes;
use crate::diagnosis::{Diagnosis, Evidence, Finding, JobStatus, ProcessUsage};
use crate::model::{Pid, Usage};

/// Raise this when a field is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct RunReport {
    version: u32,
    pub state: JobState,
    /// As in a shell: if a signal ended the job, 128 plus the signal's number.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub duration_seconds: Option<f64>,
    /// False if the watcher died or could not be started.
    pub watched_throughout: bool,
    /// The job printed faster than the watcher could read, so an error may have been missed.
    pub output_skipped: bool,
    /// `stdout` or `stderr`, if the user turned reading off or reading would have affected the job.
    pub unread_output: Vec<&'static str>,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    pub warnings: Warnings,
    pub peaks: Peaks,
    /// The size of /dev/shm that fits the job's peak with room to spare. Only a job that
    /// succeeded has shown its whole need.
    pub shm_size_needed_bytes: Option<u64>,
    pub left_behind: Option<LeftBehind>,
    /// Only with `--find-holders`.
    pub holders: Option<Holders>,
    /// Only with `--rescue`.
    pub rescue: Option<Changes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Succeeded,
    Failed,
}

impl RunReport {
    /// A report with only the job's status.
    pub fn from_status(status: JobStatus) -> Self {
        let (state, exit_code, signal) = match status {
            JobStatus::Running => (JobState::Running, None, None),
            JobStatus::Exited(0) => (JobState::Succeeded, Some(0), None),
            JobStatus::Exited(code) => (JobState::Failed, Some(code), None),
            JobStatus::Signalled(signal) => (JobState::Failed, Some(128 + signal), Some(signal)),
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
            warnings: Warnings::default(),
            peaks: Peaks::default(),
            shm_size_needed_bytes: None,
            left_behind: None,
            holders: None,
            rescue: None,
        }
    }
}

/// One list in the JSON.
#[derive(Debug, Default)]
pub struct Warnings {
    /// The limits that the job came near, in the order in which they were printed.
    pub near_limit: Vec<Finding>,
    /// The limits that a longer run would reach. They are printed with the last report.
    pub growth: Vec<Finding>,
}

impl Warnings {
    pub fn iter(&self) -> impl Iterator<Item = &Finding> {
        self.near_limit.iter().chain(&self.growth)
    }
}

impl Serialize for Warnings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Peaks {
    /// The job's own part of `shm_bytes`.
    pub job_shm_bytes: Option<u64>,
    /// The tensors that `--rescue` kept out of /dev/shm.
    pub rescued_bytes: Option<u64>,
    pub shm_bytes: Option<Usage>,
    pub shm_inodes: Option<Usage>,
    pub shm_quota: Option<Usage>,
    pub open_fds: Option<ProcessPeak>,
    pub mappings: Option<ProcessPeak>,
    pub cgroup_memory: Option<Usage>,
    pub node_memory: Option<Usage>,
    pub processes: Option<u64>,
}

impl Peaks {
    pub fn new(evidence: &Evidence, job_shm_bytes: Option<u64>, processes: u64) -> Self {
        let of_process = |process: &ProcessUsage| ProcessPeak {
            usage: process.usage,
            pid: process.pid,
            command: process.command.clone(),
        };
        Self {
            job_shm_bytes,
            rescued_bytes: evidence.rescued_bytes(),
            shm_bytes: evidence.usage().shm_bytes,
            shm_inodes: evidence.usage().shm_inodes,
            shm_quota: evidence.usage().shm_quota,
            open_fds: evidence.processes.fds.as_ref().map(of_process),
            mappings: evidence.processes.mappings.as_ref().map(of_process),
            cgroup_memory: evidence.usage().cgroup_memory,
            node_memory: evidence.usage().node_memory,
            // A job can end before the first sample.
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
    /// Relative to /dev/shm.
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
