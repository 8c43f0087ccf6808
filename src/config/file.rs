//! Reads a config file, and says exactly where a bad one is wrong.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::{Config, document};
use crate::text;

const DEFAULT_PATH: &str = "/etc/shmwarden/config.toml";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}:{fault}", path.display())]
    Invalid { path: PathBuf, fault: Fault },
}

#[derive(Debug, thiserror::Error)]
#[error("{line}: {}{message}", if key.is_empty() { String::new() } else { format!("{key}: ") })]
pub struct Fault {
    line: usize,
    key: String,
    message: String,
}

/// Where the config is. Only the default file may be missing.
#[derive(Clone, Debug)]
pub struct ConfigSource {
    pub path: PathBuf,
    optional: bool,
}

impl ConfigSource {
    pub fn new(given: Option<&Path>) -> Self {
        Self { path: given.unwrap_or(DEFAULT_PATH.as_ref()).into(), optional: given.is_none() }
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        self.parse(self.read()?.as_deref().unwrap_or_default())
    }

    /// The file's text, or `None` if it is missing and may be.
    pub fn read(&self) -> Result<Option<String>, ConfigError> {
        let mut bytes = Vec::new();
        let unreadable = |source| Err(ConfigError::Unreadable { path: self.path.clone(), source });
        match std::fs::File::open(&self.path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(length) if length as u64 > MAX_BYTES => unreadable(io::Error::other("it is larger than 1 MiB")),
            Ok(_) => Ok(Some(text::decode(&bytes))),
            Err(error) if self.optional && error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => unreadable(error),
        }
    }

    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        Config::parse(text).map_err(|fault| ConfigError::Invalid { path: self.path.clone(), fault })
    }
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let fault = |offset: usize, key: &str, message: &str| Fault {
            line: text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1,
            key: text::shortened(key).into(),
            message: text::shortened(message).into(),
        };
        let root = document::parse(text).map_err(|error| fault(error.offset, "", &error.message))?;
        let config: Self =
            serde_path_to_error::deserialize(toml::Deserializer::from(root.clone())).map_err(|error| {
                let offset = error.inner().span().map_or(0, |span| span.start);
                fault(
                    offset,
                    error.path().to_string().trim_start_matches('.'),
                    &with_suggestion(error.inner().message()),
                )
            })?;
        match config.fault() {
            Some((key, message)) => Err(fault(offset_of(root.into_inner(), &key).unwrap_or(0), &key, &message)),
            None => Ok(config),
        }
    }
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion.
fn with_suggestion(message: &str) -> String {
    let Some(rest) = message.strip_prefix("unknown field ") else {
        return message.replace("missing field", "missing key");
    };
    let mut names = rest.split('`').skip(1).step_by(2);
    let (written, choices) = (names.next().unwrap_or_default(), names.collect::<Vec<_>>());
    match text::closest(written, choices.iter().copied()) {
        Some(guess) => format!("unknown key; did you mean \"{guess}\"?"),
        None => format!("unknown key; expected one of {}", choices.join(", ")),
    }
}

/// Where the value of a key such as `gc.rules[0].producer` starts.
fn offset_of(root: DeTable, key: &str) -> Option<usize> {
    let root = toml::Spanned::new(0..0, DeValue::Table(root));
    let mut steps = key.split(['.', '[', ']']).filter(|step| !step.is_empty());
    let value = steps.try_fold(&root, |value, step| match step.parse::<usize>() {
        Ok(index) => value.get_ref().get(index),
        Err(_) => value.get_ref().get(step),
    });
    Some(value?.span().start)
}
