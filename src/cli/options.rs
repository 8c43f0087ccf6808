//! Flags that several commands share.

pub use super::config_flag::ConfigFlag;
use super::failure::Failure;
use super::in_effect::InEffect;
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::verdicts::{KernelAnswer, ObjectHistory, Reason, Verdict};
use crate::config::Config;
use crate::monitor::Monitor;
use crate::probe::ProbeChoice;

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
    pub fn max_rows(&self) -> usize {
        if self.all { usize::MAX } else { self.limit }
    }
}

/// Flags of the commands that scan the node.
#[derive(clap::Args)]
pub struct ScanFlags {
    /// How to read processes from the kernel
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

    /// Reads and analyses the whole node.
    pub fn scan(&self) -> Result<Analysis, Failure> {
        let mut monitor = self.monitor(&InEffect::load(&self.config)?)?;
        let analysis = monitor.scan().map_err(Failure::failed)?;
        Ok(Self::apply_agent_history(&mut monitor, analysis))
    }

    /// Judges the objects again with a running agent's history, if that could change a verdict.
    pub fn apply_agent_history(monitor: &mut Monitor, analysis: Analysis) -> Analysis {
        let has = |verdict| analysis.inventory.breakdown.with_verdict(verdict).count > 0;
        let is_ambiguous = || {
            analysis.segments().any(|(_, judgement)| judgement.reason == Reason::Kernel(KernelAnswer::AmbiguousName))
        };
        let may_change = [Verdict::Waiting, Verdict::Orphan, Verdict::Unknown].into_iter().any(has) || is_ambiguous();
        let Some(history) = may_change.then(client::object_history).and_then(Result::ok).flatten() else {
            return analysis;
        };
        monitor.analyser.history = history.into();
        monitor.reconsider(analysis)
    }
}
