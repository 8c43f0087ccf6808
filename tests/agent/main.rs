//! The agent as a service: start and stop, logging, reloading, and running on a broken or overloaded node.

#[path = "../support/mod.rs"]
mod support;

mod lifecycle;
mod logging;
mod reload;
mod resilience;
