//! shmwarden tracks a node's shared memory to its processes and workloads.
//!
//! This library exists only to keep `main.rs` small, and [`main`] is its only public item. Data flows one way, as
//! `docs/architecture.md` describes:
//!
//! ```text
//! probe -> model::Snapshot -> analysis -> export | cli
//!                                 `-----> gc
//! ```

mod agent;
mod analysis;
mod cli;
mod config;
mod diagnosis;
mod export;
mod forecast;
#[cfg(test)]
mod fuzz;
mod gc;
mod incidents;
mod model;
mod monitor;
mod paths;
mod probe;
mod producers;
mod relief;
mod rotating_log;
mod run;
mod text;

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
