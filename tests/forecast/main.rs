//! Forecasts, and OOM kills in the same guest, from the kernel through the agent to Alertmanager.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod agent;
mod kills;
mod lead_times;
