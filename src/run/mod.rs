//! Runs one job and watches it. `launch` keeps the job's behaviour unchanged, and `observe` measures the
//! job from another process.

pub mod holders;
pub mod launch;
mod memory_record;
pub mod observe;
mod report;
pub mod rescue;

pub use memory_record::MemoryRecord;
pub use report::{JobState, LeftBehind, LeftFile, LeftProcess, Peaks, ProcessPeak, RunReport};
