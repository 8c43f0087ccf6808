//! Proves and removes orphans. This is the only code that changes another program's files.
//!
//! The types carry the order of things. Only the verdicts make a [`Candidate`](crate::analysis::verdicts::Candidate),
//! only the audit log turns one into an `Intent`, only the kernel's lease makes a `Proven`, and
//! removal takes both.

mod audit;
mod error;
mod lease;
mod lease_checker;
mod pass;
mod plan;
mod privileges;
mod proof;
mod removal;
mod sysv;
mod target;
#[cfg(test)]
mod tests;

pub use audit::AuditLog;
pub use error::GcError;
pub use lease::{allow_many_leases, refusal_means_held};
pub use lease_checker::LeaseChecker;
pub use pass::{Collector, Outcome, Pass};
pub use privileges::{Capabilities, Privilege};
