//! Limit hits and OOM kills: noticing them, and keeping their records. `docs/incidents.md` says
//! what counts as one.

mod detector;
mod episodes;
mod files;
#[cfg(test)]
mod fuzzed;
mod limits;
mod oom;
mod oom_cause;
mod oom_counters;
mod record;
mod recorder;
mod store;
#[cfg(test)]
mod tests;

pub use detector::Detector;
pub use files::load;
pub use oom_cause::classify_oom;
pub use record::{Holding, Incident, Oom, OomReason, Source};
pub use recorder::Recorder;
pub use store::{KEEP, Store};

const MAX_HOLDERS: usize = 5;
