//! The thread that raises limits, in the mode that `relief.mode` sets. While the mode is off, it sleeps.

use std::sync::Arc;
use std::time::Instant;

use super::shared::Shared;
use crate::config::{Config, Mode};
use crate::model::{Relief, ReliefOutcome, Removal};
use crate::relief::{Privileges, Reliever, Watcher};
use crate::{gc, probe};

pub fn run(shared: &Shared) -> Result<(), String> {
    while let Some(config) = shared.wait_for_config(|config| config.relief.mode != Mode::Off) {
        let mode = config.relief.mode;
        tracing::info!("relief.mode is {mode}, and relief.max_mount_size is {}", config.relief.max_mount_size);
        if let Some(problem) = Privileges::own().problem().filter(|_| mode == Mode::Enforce) {
            tracing::error!("{problem}; under systemd, run: {}", gc::drop_in_command(Privileges::DROP_IN));
        }
        let mut watcher = Watcher::new(Reliever::new(&config, mode, Removal::BY_AGENT));
        let is_current =
            |now: Arc<Config>| now.relief == config.relief && now.gc.audit_max_size == config.gc.audit_max_size;
        while shared.sleep_until(Instant::now() + Watcher::INTERVAL) && is_current(shared.config()) {
            let Some(report) = shared.report() else { continue };
            for relief in watcher.run_round(&report.analysis.snapshot, probe::now().uptime) {
                log(&relief);
                shared.record_relief(relief);
            }
        }
    }
    Ok(())
}

fn log(relief: &Relief) {
    match relief.outcome {
        ReliefOutcome::Raised | ReliefOutcome::WouldRaise => tracing::info!("{}", relief.summary()),
        ReliefOutcome::Refused => tracing::warn!("{}", relief.summary()),
        ReliefOutcome::Failed => tracing::error!("{}", relief.summary()),
    }
}
