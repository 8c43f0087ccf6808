//! The file as it is written. The keys are those of the toolkit's `web/tls_config.go`.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};

use crate::text;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "keys such as tls_server_config and basic_auth_users")]
pub struct File {
    #[serde(deserialize_with = "or_empty")]
    pub tls_server_config: Tls,
    #[serde(deserialize_with = "or_empty")]
    pub http_server_config: Http,
    #[serde(deserialize_with = "or_empty")]
    pub basic_auth_users: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_empty")]
    pub rate_limit: RateLimit,
}

/// As in the toolkit, an empty text or list is the same as a key left out.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "indented keys such as cert_file")]
pub struct Tls {
    #[serde(deserialize_with = "or_empty")]
    pub cert: String,
    #[serde(deserialize_with = "or_empty")]
    pub cert_file: String,
    #[serde(deserialize_with = "or_empty")]
    pub key: String,
    #[serde(deserialize_with = "or_empty")]
    pub key_file: String,
    #[serde(deserialize_with = "or_empty")]
    pub client_ca: String,
    #[serde(deserialize_with = "or_empty")]
    pub client_ca_file: String,
    #[serde(deserialize_with = "or_empty")]
    pub client_auth_type: String,
    /// The exception: there an empty list admits nobody.
    pub client_allowed_sans: Option<Vec<String>>,
    pub min_version: Option<String>,
    pub max_version: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    pub cipher_suites: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub curve_preferences: Vec<String>,
    pub prefer_server_cipher_suites: Option<Switch>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "indented keys such as headers")]
pub struct Http {
    pub http2: Option<Switch>,
    #[serde(deserialize_with = "or_empty")]
    pub headers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the indented keys interval and burst")]
pub struct RateLimit {
    pub interval: Option<String>,
    pub burst: Option<u32>,
}

/// A boolean of YAML 1.1, which the toolkit reads.
#[derive(Clone, Copy, PartialEq)]
pub struct Switch(pub bool);

impl<'de> Deserialize<'de> for Switch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Ok(Self(true)),
            "false" | "no" | "off" | "n" => Ok(Self(false)),
            other => Err(de::Error::custom(format!("expected true or false, not \"{other}\""))),
        }
    }
}

fn or_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl File {
    pub fn parse(text: &str) -> Result<Self, String> {
        // Pasted from a web page, these would become part of a key.
        let text = &text.replace('\u{a0}', " ");
        let describe = |error: serde_yaml_ng::Error| foreign_line(text, &error).unwrap_or(explain(&error.to_string()));
        // Only this reading notices a user or header that is given twice.
        if serde_yaml_ng::from_str::<serde_yaml_ng::Value>(text).map_err(describe)?.is_null() {
            return Ok(Self::default());
        }
        serde_yaml_ng::from_str(text).map_err(describe)
    }
}

/// Names what YAML's own message calls a character that cannot start any token.
fn foreign_line(text: &str, error: &serde_yaml_ng::Error) -> Option<String> {
    let number = error.location()?.line();
    match text.lines().nth(number.checked_sub(1)?)?.trim_start_matches(' ') {
        line if line.starts_with('\t') => Some(format!("line {number} is indented with a tab; YAML needs spaces")),
        line if line.starts_with("```") => Some(format!("line {number} is a Markdown fence; remove it")),
        _ => None,
    }
}

/// Rewords serde's message: it suggests no key, and quotes misplaced text, which may be a secret.
fn explain(message: &str) -> String {
    if let Some((place, rest)) = message.split_once("unknown field ") {
        let mut quoted = rest.split('`').skip(1).step_by(2);
        let key = quoted.next().unwrap_or_default();
        let line = rest.rfind(" at line ").map_or("", |start| &rest[start..]);
        return format!("{place}the key {key}{line} is not supported; {}", suggest(key, &quoted.collect::<Vec<_>>()));
    }
    match (message.split_once("string \""), message.rsplit_once("\", expected")) {
        (Some((before, _)), Some((_, after))) => format!("{before}text, expected{after}"),
        _ => message.to_owned(),
    }
}

fn suggest(word: &str, choices: &[&str]) -> String {
    match text::closest(word, choices.iter().copied()) {
        Some(choice) => format!("did you mean {choice}?"),
        None => format!("use one of {}", choices.join(", ")),
    }
}

/// The value that `word` names, in any letter case, as the value of `key`.
pub fn choose<T: Clone>(key: &str, word: &str, choices: &[(impl AsRef<str>, T)]) -> Result<T, String> {
    match choices.iter().find(|(name, _)| name.as_ref().eq_ignore_ascii_case(word)) {
        Some((_, value)) => Ok(value.clone()),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| name.as_ref()).collect();
            Err(format!("{key}: {word} is not supported; use one of {}", names.join(", ")))
        }
    }
}
