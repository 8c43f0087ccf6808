//! Serves the agent's latest report as metrics over HTTP. Nothing here reads the node itself.

pub mod http;
pub mod metrics;
mod relief_history;
pub mod report;
pub mod visibility;
pub mod web_config;
