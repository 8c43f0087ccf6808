//! Proves and removes orphans. This is the only code that changes another program's files.
//!
//! Types enforce the order of the steps. Only the verdicts can construct a
//! [`Candidate`](crate::analysis::verdicts::Candidate), only the audit log can turn that into an `Intent`, and only a
//! lease gives a `Proven`. Removal needs both the `Intent` and the `Proven`.

mod audit;
mod audit_reader;
mod error;
mod lease;
mod lease_checker;
mod outcome;
mod pass;
mod plan;
mod privileges;
mod proof;
mod removal;
mod sysv;
mod target;
#[cfg(test)]
mod tests;

pub use audit::{AuditLog, OpenLog};
pub use audit_reader::{AuditFollower, AuditReader, Chunk};
pub use error::GcError;
pub use lease::{allow_many_leases, refusal_means_held};
pub use lease_checker::LeaseChecker;
pub use outcome::Outcome;
pub use pass::{Collector, Pass};
pub use privileges::{Capabilities, Privilege, drop_in_command};
