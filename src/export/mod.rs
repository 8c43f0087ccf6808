//! Metrics and HTTP. This reads the latest report, and never the kernel.

pub mod http;
pub mod metrics;
pub mod report;
pub mod visibility;
pub mod web_config;
