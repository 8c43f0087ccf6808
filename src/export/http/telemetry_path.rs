//! `--web.telemetry-path`: the path at which the metrics are served.

use std::fmt;
use std::str::FromStr;

/// Has only characters that need no escaping in a URL or in HTML.
#[derive(Clone, Debug)]
pub struct TelemetryPath(String);

impl TelemetryPath {
    /// As in other exporters, a path that ends in a slash also matches everything below it.
    pub(super) fn matches(&self, requested: &str) -> bool {
        requested.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || self.0.ends_with('/'))
    }

    pub(super) fn relative_to_root(&self) -> &str {
        &self.0[1..]
    }
}

impl Default for TelemetryPath {
    fn default() -> Self {
        Self("/metrics".into())
    }
}

impl FromStr for TelemetryPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err("expected a path that begins with a slash, such as /metrics".into());
        }
        if !text.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~+=,@".contains(c)) {
            return Err("a path may have only letters, digits and the characters / - . _ ~ + = , @".into());
        }
        // Clients remove these parts before they send a request.
        if text.contains("//") || text.split('/').any(|part| part == "." || part == "..") {
            return Err("a path may not have an empty part, \".\" or \"..\"".into());
        }
        if [super::pages::HEALTHY, super::pages::READY].contains(&text) {
            return Err("that path is used by a health check".into());
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for TelemetryPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
