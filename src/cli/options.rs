//! Flags that several commands share.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct ConfigFlag {
    /// The config file [default: /etc/shmwarden/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct JsonFlag {
    /// Print the complete result as one JSON object
    #[arg(long)]
    pub json: bool,
}
