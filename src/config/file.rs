//! Reads a config file. An error names the line and the key.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::{Config, document};
use crate::text;

const DEFAULT_PATH: &str = "/etc/shmwarden/config.toml";
/// Stops a wrong path, such as /dev/zero or a checkpoint, from being read into memory.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}:{error}", path.display())]
    Invalid { path: PathBuf, error: ParseError },
}

#[derive(Debug, thiserror::Error)]
#[error("{line}: {}{message}", if key.is_empty() { String::new() } else { format!("{key}: ") })]
pub struct ParseError {
    line: usize,
    key: String,
    message: String,
}

/// The config's path. The default file may be missing, but a file given with `--config` must exist.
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

    /// The file's text, or `None` if the default file is missing.
    pub fn read(&self) -> Result<Option<String>, ConfigError> {
        let mut bytes = Vec::new();
        let unreadable = |source| Err(ConfigError::Unreadable { path: self.path.clone(), source });
        match std::fs::File::open(&self.path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(length) if length as u64 > MAX_BYTES => unreadable(io::Error::other("the file is larger than 1 MiB")),
            Ok(_) => Ok(Some(text::decode(&bytes))),
            Err(error) if self.optional && error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => unreadable(error),
        }
    }

    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        Config::parse(text).map_err(|error| ConfigError::Invalid { path: self.path.clone(), error })
    }
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let error_at = |offset: usize, key: &str, message: &str| ParseError {
            line: text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1,
            key: text::shortened(key).into(),
            message: text::shortened(message).into(),
        };
        let root = document::parse(text).map_err(|error| error_at(error.offset, "", &error.message))?;
        let deserializer = toml::Deserializer::from(root.clone());
        let config: Self = serde_path_to_error::deserialize(deserializer).map_err(|error| {
            let (key, error) = (error.path().to_string(), error.inner());
            let offset = error.span().map_or(0, |span| span.start);
            error_at(offset, key.trim_start_matches('.'), &reword_serde_message(error.message()))
        })?;
        match config.validate() {
            Ok(()) => Ok(config),
            Err((key, message)) => Err(error_at(offset_of(root.into_inner(), &key).unwrap_or(0), &key, &message)),
        }
    }
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion.
fn reword_serde_message(message: &str) -> String {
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

/// The byte offset of the value of a key such as `gc.rules[0].producer`.
fn offset_of(root: DeTable, key: &str) -> Option<usize> {
    let root = toml::Spanned::new(0..0, DeValue::Table(root));
    let mut steps = key.split(['.', '[', ']']).filter(|step| !step.is_empty());
    let value = steps.try_fold(&root, |value, step| match step.parse::<usize>() {
        Ok(index) => value.get_ref().get(index),
        Err(_) => value.get_ref().get(step),
    });
    Some(value?.span().start)
}
