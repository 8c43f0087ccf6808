//! Flags that several commands share.

use std::path::PathBuf;

use super::failure::Failure;
use super::in_effect::InEffect;
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::verdicts::{KernelAnswer, ObjectHistory, Reason, Verdict};
use crate::config::{Config, ConfigSource};
use crate::monitor::Monitor;
use crate::probe::ProbeChoice;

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

#[derive(clap::Args)]
pub struct RowFlags {
    /// Show this many rows of the table
    #[arg(long, short = 'n', value_name = "ROWS", default_value_t = 25)]
    limit: usize,
    /// Show every row
    #[arg(long, short, conflicts_with = "limit")]
    all: bool,
}

impl RowFlags {
    pub fn most(&self) -> usize {
        if self.all { usize::MAX } else { self.limit }
    }
}

impl ConfigFlag {
    pub fn source(&self) -> ConfigSource {
        ConfigSource::new(self.config.as_deref())
    }

    pub fn load(&self) -> Result<Config, Failure> {
        self.source().load().map_err(Failure::usage)
    }

    /// For commands that hardly need it, which a fault in the system's config should not stop.
    pub fn load_if_given(&self) -> Result<Config, Failure> {
        self.load().or_else(|failure| if self.config.is_some() { Err(failure) } else { Ok(Config::default()) })
    }
}

/// For the commands that read the node.
#[derive(clap::Args)]
pub struct ScanFlags {
    /// How to read the kernel
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub probe: ProbeChoice,
    #[command(flatten)]
    pub config: ConfigFlag,
}

impl ScanFlags {
    pub fn monitor(&self, in_effect: &InEffect) -> Result<Monitor, Failure> {
        let mut monitor = self.monitor_with(&in_effect.config)?;
        monitor.analyser.policy = in_effect.policy().into();
        Ok(monitor)
    }

    pub fn monitor_with(&self, config: &Config) -> Result<Monitor, Failure> {
        Monitor::new(config, self.probe, ObjectHistory::default()).map_err(Failure::failed)
    }

    /// Everything, read now. Where that leaves a verdict open, a running agent may have seen more.
    pub fn scan(&self) -> Result<Analysis, Failure> {
        let mut monitor = self.monitor(&InEffect::load(&self.config)?)?;
        let analysis = monitor.scan().map_err(Failure::failed)?;
        Ok(Self::with_the_agents_help(&mut monitor, analysis))
    }

    pub fn with_the_agents_help(monitor: &mut Monitor, analysis: Analysis) -> Analysis {
        let has = |verdict| analysis.inventory.breakdown.with_verdict(verdict).count > 0;
        let is_ambiguous =
            || analysis.segments().any(|(_, one)| one.reason == Reason::Kernel(KernelAnswer::AmbiguousName));
        let is_open = [Verdict::Waiting, Verdict::Orphan, Verdict::Unknown].into_iter().any(has) || is_ambiguous();
        let Some(history) = is_open.then(client::object_history).and_then(Result::ok).flatten() else {
            return analysis;
        };
        monitor.analyser.history = history.into();
        monitor.reconsider(analysis)
    }
}
