//! The config's keys and their defaults.
//!
//! `docs/contributing.md` has the steps for adding a key.

mod custom_producer;
mod document;
mod file;
mod overlap;
mod protect;
mod rules;
#[cfg(test)]
mod tests;
mod validate;
mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::SerializeDisplay;
use strum::{Display, VariantArray};

use crate::producers::Catalogue;
pub use custom_producer::CustomProducer;
pub use file::ConfigSource;
pub use rules::{Action, Rule};
pub use values::{DurationValue, Glob, ListenAddress, Ratio, Size, User};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Config {
    pub web: Web,
    pub scan: Scan,
    pub metrics: Metrics,
    pub gc: Gc,
    pub relief: Relief,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub producers: Vec<CustomProducer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Web {
    #[serde(deserialize_with = "values::listen_addresses", serialize_with = "values::one_or_list")]
    pub listen_address: Vec<ListenAddress>,
    /// Empty means no web config.
    #[serde(deserialize_with = "values::absolute_path_or_empty")]
    pub config_file: PathBuf,
}

impl Default for Web {
    fn default() -> Self {
        Self { listen_address: vec![ListenAddress::default()], config_file: PathBuf::new() }
    }
}

impl Web {
    pub fn config_file(&self) -> Option<&Path> {
        Some(self.config_file.as_path()).filter(|path| !path.as_os_str().is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Scan {
    #[serde(deserialize_with = "values::at_least_a_second")]
    pub inventory_interval: DurationValue,
    #[serde(deserialize_with = "values::cpu_percent")]
    pub cpu_percent: f64,
    #[serde(deserialize_with = "values::absolute_paths")]
    pub extra_mounts: Vec<PathBuf>,
    #[serde(deserialize_with = "values::absolute_paths")]
    pub docker_roots: Vec<PathBuf>,
    #[serde(deserialize_with = "values::count")]
    pub max_files_per_user: usize,
}

impl Default for Scan {
    fn default() -> Self {
        Self {
            inventory_interval: DurationValue(Duration::from_secs(5)),
            cpu_percent: 2.0,
            extra_mounts: Vec::new(),
            docker_roots: vec!["/var/lib/docker".into()],
            max_files_per_user: 130_000,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Metrics {
    #[serde(deserialize_with = "values::count")]
    pub max_mounts: usize,
    #[serde(deserialize_with = "values::count")]
    pub max_workloads: usize,
    #[serde(deserialize_with = "values::count")]
    pub max_processes: usize,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { max_mounts: 24, max_workloads: 48, max_processes: 24 }
    }
}

/// The value of `gc.mode` and of `relief.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, VariantArray, SerializeDisplay)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    #[default]
    Off,
    DryRun,
    Enforce,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Gc {
    #[serde(deserialize_with = "values::keyword")]
    pub mode: Mode,
    pub min_age: DurationValue,
    #[serde(deserialize_with = "values::not_zero")]
    pub interval: DurationValue,
    pub assume_full_view: bool,
    pub pressure: Ratio,
    pub pressure_min_age: DurationValue,
    /// Zero means no limit.
    #[serde(deserialize_with = "values::count")]
    pub max_objects_per_pass: usize,
    pub max_bytes_per_pass: Size,
    #[serde(deserialize_with = "values::at_least_a_mebibyte")]
    pub audit_max_size: Size,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
}

impl Default for Gc {
    fn default() -> Self {
        Self {
            mode: Mode::DryRun,
            min_age: DurationValue(Duration::from_secs(600)),
            interval: DurationValue(Duration::from_secs(60)),
            assume_full_view: false,
            pressure: Ratio(0.5),
            pressure_min_age: DurationValue(Duration::from_secs(30)),
            max_objects_per_pass: 0,
            max_bytes_per_pass: Size(0),
            audit_max_size: Size(64 << 20),
            rules: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Relief {
    #[serde(deserialize_with = "values::keyword")]
    pub mode: Mode,
    #[serde(deserialize_with = "values::at_least_a_mebibyte")]
    pub max_mount_size: Size,
}

impl Default for Relief {
    fn default() -> Self {
        Self { mode: Mode::Off, max_mount_size: Size(64 << 30) }
    }
}

impl Config {
    /// The built-in producers, followed by the config's own.
    pub fn catalogue(&self) -> Catalogue {
        Catalogue::new(self.producers.iter().map(CustomProducer::to_producer))
    }
}
