//! The web config's keys, before validation. They match `web/tls_config.go` in Prometheus's exporter toolkit.

use std::fmt;

use serde::{Deserialize, Deserializer, de};

use super::mapping::{Names, Section};
use super::yaml;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    #[serde(deserialize_with = "present")]
    pub tls_server_config: Option<Section<Tls>>,
    #[serde(deserialize_with = "or_default")]
    pub http_server_config: Section<Http>,
    #[serde(deserialize_with = "present")]
    pub basic_auth_users: Option<Names>,
    #[serde(deserialize_with = "or_default")]
    pub rate_limit: Section<RateLimit>,
}

/// As in the toolkit, an empty string or list means the same as an omitted key.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub cert: Option<String>,
    pub cert_file: Option<String>,
    pub key: Option<String>,
    pub key_file: Option<String>,
    pub client_ca: Option<String>,
    pub client_ca_file: Option<String>,
    #[serde(deserialize_with = "protection")]
    pub client_auth_type: Option<String>,
    /// An empty list here differs from an omitted key: it admits nobody.
    #[serde(deserialize_with = "protection")]
    pub client_allowed_sans: Option<Vec<String>>,
    pub min_version: Option<String>,
    pub max_version: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub cipher_suites: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub curve_preferences: Vec<String>,
    pub prefer_server_cipher_suites: Option<YamlBool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub http2: Option<YamlBool>,
    #[serde(deserialize_with = "or_default")]
    pub headers: Names,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimit {
    pub interval: Option<String>,
    pub burst: Option<Burst>,
}

/// Reads a key that turns on a protection, and refuses it if it has no value.
///
/// YAML and the toolkit treat such a key as omitted. But a truncated file, or a template with a missing secret, has
/// such a key, and ignoring it would silently turn the protection off.
fn protection<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    match Option::deserialize(deserializer)? {
        None => Err(de::Error::custom("the key has no value; give it one, or remove it")),
        value => Ok(value),
    }
}

/// Reads a section without a value as an empty section, which differs from an omitted one.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<Option<T>, D::Error> {
    or_default(deserializer).map(Some)
}

/// Reads a key that may have no value.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[derive(Clone, Copy)]
pub struct Burst {
    pub requests: u32,
    /// The toolkit refuses a number in quotes.
    pub is_quoted: bool,
}

impl<'de> Deserialize<'de> for Burst {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BurstVisitor)
    }
}

struct BurstVisitor;

impl BurstVisitor {
    fn parse<E: de::Error>(written: impl ToString, is_quoted: bool) -> Result<Burst, E> {
        let requests = written.to_string().parse();
        let requests = requests.map_err(|_| E::custom("expected a whole number without quotes, such as 20"))?;
        Ok(Burst { requests, is_quoted })
    }
}

impl de::Visitor<'_> for BurstVisitor {
    type Value = Burst;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Burst, E> {
        Self::parse(number, false)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Burst, E> {
        Self::parse(number, false)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Burst, E> {
        Self::parse(number, false)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Burst, E> {
        Self::parse(text, true)
    }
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
