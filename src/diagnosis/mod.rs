//! Why a job failed or will fail, and what fixes it.
//!
//! ```text
//! text ------------------------------> Log -.
//!                                            +-> rank, which weighs each cause -> Finding
//! machine, live, recorded -----> Measured --+
//!                                            +-> checkup -----------------------> Finding
//! a scan of the node ----------> Analysis -'
//! ```
//!
//! Only `machine` and `log::read` touch the outside. The rest decides from plain data.

mod advice;
mod checkup;
mod finding;
mod fixes;
mod live;
mod log;
pub mod machine;
mod measured;
mod rank;
mod recorded;
pub mod sizing;
mod weigh;

pub use checkup::{Checkup, TensorGrowth, agent_trouble};
pub use finding::{Certainty, Check, Diagnosis, Finding, Fix, Language, RuledOut, Severity};
pub use fixes::Case;
pub use log::{Log, LogScanner, read};
pub use measured::{Hit, JobStatus, Limits, Measured, Place, ProcessUsage, ShmFile, WatchedJob};
pub use rank::{diagnose, nearing};
pub use recorded::{JobLocation, LogOrigin};
