//! The agent as a service: its life cycle, its config, and a node at its worst.

#[path = "../support/mod.rs"]
mod support;

mod hardship;
mod life_cycle;
mod logging;
mod reload;
