//! What keeps the agent from doing all that its config asks.

use super::warning;
use crate::config::{Gc, GcMode};
use crate::diagnosis::machine::MissingFeature;
use crate::diagnosis::{Finding, Fix};
use crate::gc::{Capabilities, Privilege};
use crate::model::AgentStatus;
use crate::model::Cause;

/// The agent reads the limits each second.
const STALE_SECONDS: u64 = 60;

/// `settings` and `rights` are this command's own, which stand in where no agent runs.
pub fn agent_trouble(
    agent: Option<&AgentStatus>,
    settings: &Gc,
    capabilities: Capabilities,
    missing: &[MissingFeature],
) -> Option<Finding> {
    let enforces = agent.map_or(settings.mode == GcMode::Enforce, |agent| agent.gc_mode == GcMode::Enforce.to_string());
    let mut troubles = agent.map(|agent| agent.troubles.clone()).unwrap_or_default();
    let mut privilege_command = agent.and_then(|agent| agent.privilege_command.clone());
    let mut fixes = Vec::new();
    match agent {
        Some(agent) if agent.data_age_seconds > STALE_SECONDS => {
            troubles.push(format!("its latest reading is {} seconds old", agent.data_age_seconds));
        }
        None if enforces => {
            troubles.push("gc.mode is \"enforce\", but no agent answers, so nothing is collected".into());
            troubles.extend(capabilities.missing(settings).map(Privilege::problem));
            privilege_command = capabilities.missing(settings).map(Privilege::command);
            fixes.push(Fix::advice("start_agent", "Start it").shell("systemctl enable --now shmwarden"));
        }
        _ => {}
    }
    for missing in missing.iter().filter(|missing| enforces && missing.stops_collection()) {
        troubles.push(format!("gc.mode is \"enforce\", but without {}, {}", missing.needs, missing.cost));
    }
    let evidence = Vec::from_iter(troubles.iter().map(|trouble| format!("{trouble}.")));
    fixes.extend(
        privilege_command.map(|command| Fix::advice("agent_rights", "Under systemd, give it the right").shell(command)),
    );
    fixes.push(Fix::advice("agent_log", "See the agent's own account").shell("journalctl -u shmwarden -n 50"));
    let fixes = fixes.into_iter().map(Fix::by_admin).collect();
    (!evidence.is_empty())
        .then(|| warning(Cause::AgentLimited, "The agent cannot do all that its config asks.", evidence, fixes))
}
