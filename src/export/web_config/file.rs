//! The web config's keys, before validation. They match `web/tls_config.go` in Prometheus's exporter toolkit.

use serde::{Deserialize, Deserializer, de};

use super::mapping::{Names, Section};
use super::yaml;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub tls_server_config: Option<Section<Tls>>,
    pub http_server_config: Section<Http>,
    pub basic_auth_users: Option<Names>,
    pub rate_limit: Section<RateLimit>,
}

/// As in the toolkit, an empty string or list means the same as an omitted key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub cert: String,
    pub cert_file: String,
    pub key: String,
    pub key_file: String,
    pub client_ca: String,
    pub client_ca_file: String,
    pub client_auth_type: String,
    /// An `Option`, because an empty list here differs from an omitted key: in the toolkit it admits nobody.
    pub client_allowed_sans: Option<Vec<String>>,
    pub min_version: Option<String>,
    pub max_version: Option<String>,
    pub cipher_suites: Vec<String>,
    pub curve_preferences: Vec<String>,
    pub prefer_server_cipher_suites: Option<YamlBool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub http2: Option<YamlBool>,
    pub headers: Names,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimit {
    pub interval: Option<String>,
    pub burst: Option<u32>,
}

/// A YAML 1.1 boolean, as the toolkit reads it.
#[derive(Clone, Copy, PartialEq)]
pub struct YamlBool(pub bool);

impl<'de> Deserialize<'de> for YamlBool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Ok(Self(true)),
            "false" | "no" | "off" | "n" => Ok(Self(false)),
            other => Err(de::Error::custom(format!("expected true or false, not \"{other}\""))),
        }
    }
}

impl File {
    pub fn parse(text: &str) -> Result<Self, String> {
        yaml::parse::<Option<Section<Self>>>(text).map(|document| document.unwrap_or_default().0)
    }
}

/// Looks `word` up in `choices`, ignoring letter case. `key` is for the error message.
pub fn choose<T: Clone>(key: &str, word: &str, choices: &[(impl AsRef<str>, T)]) -> Result<T, String> {
    match choices.iter().find(|(name, _)| name.as_ref().eq_ignore_ascii_case(word)) {
        Some((_, value)) => Ok(value.clone()),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| name.as_ref()).collect();
            Err(format!("{key}: {word} is not supported; use one of {}", names.join(", ")))
        }
    }
}
