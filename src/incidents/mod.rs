//! Limit hits and OOM kills: noticing them, and keeping their records.

mod record;

pub use record::{Holding, Incident, Oom, OomReason, Source};
