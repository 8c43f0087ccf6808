//! What the integration tests share. Each test binary includes it with `#[path]`.

#![allow(dead_code, unused_imports, reason = "no one test binary uses all of it")]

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
