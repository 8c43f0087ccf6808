//! Forecasts and incidents, from the kernel through the agent to Alertmanager.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

mod agent;
mod incidents;
mod kills;
mod lead_times;
mod lowered_limits;
mod socket;
mod state;
