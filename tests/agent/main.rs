//! The agent as a service: start and stop, logging, reloading, and running on a broken or overloaded node.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/guest.rs"]
mod guest;

mod lifecycle;
mod logging;
mod reload;
mod resilience;
mod systemd;
