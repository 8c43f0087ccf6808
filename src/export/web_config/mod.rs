//! TLS and authentication.
