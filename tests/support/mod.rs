//! Helpers for the integration tests. Each test binary includes this module with `#[path]`.

#![allow(dead_code, unused_imports, reason = "each test binary uses only some of the helpers")]

pub mod agent;
pub mod job;
pub mod product;
pub mod prometheus;
pub mod sandbox;
pub mod shm;
pub mod tmux;
pub mod tools;

pub use agent::{Agent, Scrape};
pub use job::Job;
pub use product::{entries, entry, json, json_of, shmwarden, stdout_of};
pub use prometheus::Prometheus;
pub use sandbox::{eventually, mount_tmpfs, scratch, sh};
