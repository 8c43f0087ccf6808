//! What keeps the agent from doing all that its config asks.

use super::warning;
use crate::agent::Condition;
use crate::config::GcMode;
use crate::diagnosis::machine::MissingFeature;
use crate::diagnosis::{Finding, Fix};
use crate::gc::Rights;
use crate::model::Cause;

/// The agent reads the limits each second.
const STALE_SECONDS: u64 = 60;

/// `mode` and `rights` are this command's own, which stand in where no agent runs.
pub fn agent_trouble(
    agent: Option<&Condition>,
    mode: GcMode,
    rights: Rights,
    missing: &[MissingFeature],
) -> Option<Finding> {
    let enforces = agent.map_or(mode == GcMode::Enforce, |agent| agent.gc_mode == GcMode::Enforce.to_string());
    let mut troubles = agent.map(|agent| agent.troubles.clone()).unwrap_or_default();
    let mut fixes = Vec::new();
    match agent {
        Some(agent) if agent.data_age_seconds > STALE_SECONDS => {
            troubles.push(format!("its latest reading is {} seconds old", agent.data_age_seconds));
        }
        None if enforces => {
            troubles.push("gc.mode is \"enforce\", but no agent answers, so nothing is collected".into());
            troubles.extend(rights.shortfall());
            fixes.push(Fix::advice("start_agent", "Start it").shell("systemctl enable --now shmwarden"));
        }
        _ => {}
    }
    for missing in missing.iter().filter(|missing| enforces && missing.stops_collection()) {
        troubles.push(format!("gc.mode is \"enforce\", but without {}, {}", missing.needs, missing.cost));
    }
    // A command is kept apart, since prose is wrapped.
    let evidence = Vec::from_iter(troubles.iter().map(|trouble| match trouble.split_once("; under systemd, run: ") {
        Some((fact, command)) => {
            fixes.push(Fix::advice("agent_rights", "Under systemd, give it the right").shell(command));
            format!("{fact}.")
        }
        None => format!("{trouble}."),
    }));
    fixes.push(Fix::advice("agent_log", "See the agent's own account").shell("journalctl -u shmwarden -n 50"));
    let fixes = fixes.into_iter().map(Fix::by_admin).collect();
    (!evidence.is_empty())
        .then(|| warning(Cause::AgentLimited, "The agent cannot do all that its config asks.", evidence, fixes))
}
