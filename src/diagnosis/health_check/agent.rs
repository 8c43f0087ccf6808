//! Checks whether the agent can do everything that its config asks for.

use super::warning;
use crate::config::Mode;
use crate::diagnosis::{Finding, Fix};
use crate::model::{AgentStatus, Cause, MissingFeature};

/// The agent reads the limits every second, so data this old means that the agent is stuck.
const MAX_DATA_AGE_SECONDS: u64 = 60;

/// A privilege that removal needs and that this process lacks.
pub struct MissingPrivilege {
    pub problem: String,
    /// The shell command that grants the privilege under systemd.
    pub command: String,
}

/// The modes and `privilege` come from this command's own config and process, and are used only if no agent answers.
pub fn check_agent(
    agent: Option<&AgentStatus>,
    gc_mode: Mode,
    relief_mode: Mode,
    privilege: Option<MissingPrivilege>,
    missing: &[MissingFeature],
) -> Option<Finding> {
    let enforces = agent.map_or(gc_mode == Mode::Enforce, |agent| agent.gc_mode == Mode::Enforce.to_string());
    let mut problems = agent.map(|agent| agent.troubles.clone()).unwrap_or_default();
    let mut privilege_command = agent.and_then(|agent| agent.privilege_command.clone());
    let mut fixes = Vec::new();
    match agent {
        Some(agent) if agent.data_age_seconds > MAX_DATA_AGE_SECONDS => {
            problems.push(format!("the agent's latest reading is {} seconds old", agent.data_age_seconds));
        }
        None if enforces => {
            problems.push("gc.mode is \"enforce\", but no agent answers, so nothing is collected".into());
            if let Some(MissingPrivilege { problem, command }) = privilege {
                problems.push(problem);
                privilege_command = Some(command);
            }
        }
        _ => {}
    }
    if agent.is_none() && relief_mode == Mode::Enforce {
        problems.push("relief.mode is \"enforce\", but no agent answers, so no limit is raised".into());
    }
    if agent.is_none() && !problems.is_empty() {
        fixes.push(Fix::new("start_agent", "Start the agent").shell("systemctl enable --now shmwarden"));
    }
    for missing in missing.iter().filter(|missing| enforces && missing.stops_collection()) {
        problems.push(format!("gc.mode is \"enforce\", but without {}, {}", missing.needs, missing.cost));
    }
    let evidence = Vec::from_iter(problems.iter().map(|problem| format!("{problem}.")));
    fixes.extend(
        privilege_command.map(|command| Fix::new("agent_rights", "Under systemd, grant the privilege").shell(command)),
    );
    fixes.push(Fix::new("agent_log", "Read the agent's log").shell("journalctl -u shmwarden -n 50"));
    let fixes = fixes.into_iter().map(Fix::by_admin).collect();
    (!evidence.is_empty()).then(|| {
        warning(Cause::AgentLimited, "The agent cannot do everything that its config asks for.", evidence, fixes)
    })
}
