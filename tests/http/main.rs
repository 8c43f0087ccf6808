//! The agent's HTTP server: TLS, authentication and misbehaving clients. The peers are OpenSSL,
//! curl and Prometheus.

#[path = "../support/mod.rs"]
mod support;

mod client_certificates;
mod hidepid;
mod late_certificate;
mod listeners;
mod overload;
mod pages;
mod passwords;
mod server;
mod tls;
mod web_config;
