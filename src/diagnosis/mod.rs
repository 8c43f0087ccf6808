//! Why a job failed or will fail, and what fixes it. Callers gather the [`Evidence`], and nothing
//! here reads the system.
//!
//! ```text
//! Log + Evidence ------> ranking, scoring -> Diagnosis    explain, run
//! Log + Evidence ------> growth -----------> Findings     run, for a job that did not fail
//! Analysis + Evidence -> health_check -----> Findings     doctor
//! ```
//!
//! `advice` and `fixes` supply the text of each finding.

mod advice;
mod evidence;
mod finding;
mod fixes;
mod growth;
mod health_check;
mod incident_matching;
mod job_limit;
mod live_processes;
mod log;
mod log_facts;
mod own_removals;
mod ranking;
mod scoring;
pub mod sizing;
#[cfg(test)]
mod tests;

pub use advice::describe_growth;
pub use evidence::{
    Evidence, FileEvidence, JobFacts, JobGrowth, JobStatus, KeptTensors, OomKills, ProcessUsage, SteadyRise,
    TensorCounts, UserSettings, WorkerMemory, WorstProcesses,
};
pub use finding::{Certainty, Diagnosis, Finding, Fix, Language, Severity};
pub use fixes::FixContext;
pub use growth::warnings as growth_warnings;
pub use health_check::{HealthCheck, MissingPrivilege, MountGrowth, TensorGrowth, check_agent};
pub use incident_matching::{JobLocation, LogOrigin, match_incidents};
pub use job_limit::JobLimit;
pub use live_processes::{leftovers, producer_of, too_new_files, worst_processes};
pub use log::{Log, LogScanner, read_log};
pub use own_removals::match_removals;
pub use ranking::{diagnose, near_limit_warning};
