//! The `--config` flag.

use std::path::PathBuf;

use super::failure::Failure;
use crate::config::{Config, ConfigSource};

#[derive(clap::Args)]
pub struct ConfigFlag {
    /// The config file [default: /etc/shmwarden/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl ConfigFlag {
    pub fn source(&self) -> ConfigSource {
        ConfigSource::new(self.config.as_deref())
    }

    pub fn load(&self) -> Result<Config, Failure> {
        self.source().load().map_err(Failure::usage)
    }

    /// For commands that barely use the config. If the default file has an error, returns the default settings. An
    /// error in a file given with `--config` is reported.
    pub fn load_or_default(&self) -> Result<Config, Failure> {
        self.load().or_else(|failure| if self.config.is_some() { Err(failure) } else { Ok(Config::default()) })
    }
}
