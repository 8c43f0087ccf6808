//! Detects limit hits and OOM kills, and stores their records. `docs/incidents.md` says what counts
//! as an incident.
//!
//! Each snapshot goes to the [`Detector`]. Its incidents go to the [`Recorder`], and from there to the [`Store`].

mod detector;
mod episodes;
mod files;
#[cfg(test)]
mod fuzzed;
mod limits;
mod oom_cause;
mod oom_counters;
mod oom_kills;
mod oom_peaks;
mod record;
mod recorder;
mod store;
#[cfg(test)]
mod tests;

pub use detector::Detector;
pub use files::load;
pub use oom_cause::classify_oom;
pub use record::{Incident, Source};
pub use recorder::Recorder;
pub use store::{MAX_KEPT_INCIDENTS, Store};
