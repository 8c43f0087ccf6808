//! Running one job under close watch: `launch` keeps the job's behaviour as it is, and `observe`
//! measures it from another process.

pub mod launch;
pub mod observe;
mod report;

pub use report::{LeftBehind, LeftFile, LeftProcess, Peaks, ProcessPeak, Report, State};
