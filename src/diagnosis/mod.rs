//! Why a job failed or will fail, and what fixes it.
//!
//! ```text
//! text    -> log::Log -.
//!                       +-> rank (which weighs each cause) -> Finding, with its fixes
//! machine -> Measured -'
//! ```
//!
//! Only `machine` and `log::read` touch the outside. The rest decides from plain data.

mod advice;
mod finding;
mod fixes;
mod log;
pub mod machine;
mod measured;
mod rank;
pub mod sizing;
mod weigh;

pub use finding::{Certainty, Check, Diagnosis, Finding, Fix, Language, RuledOut, Severity};
pub use fixes::Case;
pub use log::{Log, LogScanner, read};
pub use measured::{Ending, Hit, Limits, Measured, Place, ProcessUsage, ShmFile, WatchedJob};
pub use rank::{diagnose, nearing};
