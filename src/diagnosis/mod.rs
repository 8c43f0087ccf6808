//! Why a job failed or will fail, and what fixes it. Callers gather the [`Evidence`], and nothing
//! here reads the system.
//!
//! ```text
//! Log + Evidence ------> ranking, scoring -> Diagnosis    explain, run
//! Analysis + Evidence -> health_check -----> Findings     doctor
//! ```
//!
//! `advice` and `fixes` supply the text of each finding.

mod advice;
mod evidence;
mod finding;
mod fixes;
mod health_check;
mod incident_matching;
mod live_processes;
mod log;
mod own_removals;
mod ranking;
mod scoring;
pub mod sizing;
#[cfg(test)]
mod tests;

pub use advice::describe_growth;
pub use evidence::{
    Evidence, FileEvidence, JobFacts, JobStatus, OomKills, ProcessUsage, TensorCounts, UserSettings, WorstProcesses,
};
pub use finding::{Certainty, Diagnosis, Finding, Fix, Language, Severity};
pub use fixes::FixContext;
pub use health_check::{HealthCheck, MissingPrivilege, TensorGrowth, check_agent};
pub use incident_matching::{JobLocation, LogOrigin, match_incidents};
pub use live_processes::{too_new_files, worst_processes};
pub use log::{Log, LogScanner, read_log};
pub use own_removals::match_removals;
pub use ranking::{diagnose, near_limit_warning};
