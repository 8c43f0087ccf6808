//! Forecasts, from the kernel through the agent to Alertmanager. The tests of real OOM kills are here
//! too, since they use the same guest.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod agent;
mod lead_times;
mod oom_kills;
