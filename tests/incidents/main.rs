//! Incidents at real limits, their storage, and the local socket that serves them.

#[path = "../support/mod.rs"]
mod support;

mod helpers;
mod limit_hits;
mod lowered_limits;
mod socket;
mod storage;
