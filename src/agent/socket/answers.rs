//! Builds the answer to a request. Root gets everything. Other users get the totals and their own details.

use std::time::Duration;

use serde::Serialize;

use crate::agent::http_viewer;
use crate::agent::protocol::Request;
use crate::agent::shared::Shared;
use crate::analysis::ledger::LeakTotals;
use crate::config::{Config, Mode};
use crate::export::report::AgentReport;
use crate::export::visibility::{self, ROOT, Visible};
use crate::forecast::{LimitHistory, LimitStatus};
use crate::gc::{self, Capabilities, Privilege};
use crate::model::{AgentStatus, BlindSpot, DryRunStatus, Uid};
use crate::{probe, relief};

/// As long as `status` shows incidents.
const RELIEF_SHOWN_FOR: Duration = Duration::from_secs(86_400);

type Items<'a> = Box<dyn Iterator<Item = Vec<u8>> + Send + 'a>;

/// Each item is encoded only when it is sent, so a slow reader uses little memory.
pub fn items<'a>(request: Request, viewer: Uid, report: &'a AgentReport, shared: &'a Shared) -> Items<'a> {
    let limit_statuses = || Visible::to(viewer, report).limit_statuses();
    match request {
        Request::AgentStatus => encoded(std::iter::once(agent_status(viewer, report, shared))),
        Request::LimitStatuses => encoded(limit_statuses()),
        Request::Histories => encoded(limit_statuses().filter_map(|LimitStatus { resource, scope, .. }| {
            Some(LimitHistory { history: shared.forecaster().history(resource, &scope)?, resource, scope })
        })),
        Request::Incidents => encoded(visibility::incidents(viewer, report)),
        Request::ObjectHistory { pid_namespace, time_namespace } => {
            let same_namespaces =
                (probe::own_pid_namespace(), probe::own_time_namespace()) == (Some(pid_namespace), time_namespace);
            let history = &report.analysis.inventory.history;
            let records = history.records_of(move |uid| same_namespaces && [ROOT, uid].contains(&viewer));
            let is_hidden = viewer != ROOT && http_viewer::proc_hides_processes();
            encoded(records.map(move |(id, record)| (id, if is_hidden { record.without_processes() } else { record })))
        }
        // `removals.rs` answers this request, since it reads the disk.
        Request::Removals => Box::new(std::iter::empty()),
        Request::Policy => {
            let config = shared.config();
            let Config { gc, producers, relief, .. } = Config::clone(&config);
            let mut policy = Config { gc, producers, relief, ..Config::default() };
            if viewer != ROOT {
                policy.gc.rules.iter_mut().for_each(|rule| rule.redact_for(viewer));
            }
            encoded(toml::to_string(&policy).into_iter())
        }
    }
}

fn encoded<'a>(items: impl Iterator<Item = impl Serialize> + Send + 'a) -> Items<'a> {
    Box::new(items.filter_map(|item| serde_json::to_vec(&item).ok()))
}

fn agent_status(viewer: Uid, report: &AgentReport, shared: &Shared) -> AgentStatus {
    let (snapshot, health) = (&report.analysis.snapshot, shared.full_health());
    // A failure may name another user's file, and a config error may quote the config.
    let for_viewer = |detail: Option<String>, summary: &str| {
        detail.map(|detail| if viewer == ROOT { detail } else { format!("{summary}; its log says why") })
    };
    let config_error = health.config_error.map(|error| format!("the agent keeps its previous config: {error}"));
    let relief_problem = (health.relief_mode == Mode::Enforce).then(|| relief::Privileges::own().problem()).flatten();
    let relief_command = relief_problem.as_ref().map(|_| gc::drop_in_command(relief::Privileges::DROP_IN));
    let troubles = [
        for_viewer(config_error, "the agent refused its config file and keeps the previous config"),
        health
            .web_config_rejected
            .then(|| "the agent cannot use its web config or certificate; its log says why".into()),
        for_viewer(health.collection.failure, "the agent's collector is failing"),
        relief_problem,
    ];
    let missing = Capabilities::own().missing(&shared.config().gc).filter(|_| health.collection.mode == Mode::Enforce);
    let blind_spots = snapshot.blind_spots.iter().filter(|&(spot, _)| spot != BlindSpot::PendingProcesses);
    AgentStatus {
        version: env!("CARGO_PKG_VERSION").into(),
        gc_mode: health.collection.mode.to_string(),
        probe: snapshot.probe.kind.as_str().into(),
        probe_reason: snapshot.probe.reason.to_string(),
        missing_hooks: snapshot
            .probe
            .hooks
            .iter()
            .filter(|(_, attached)| !attached)
            .map(|&(hook, _)| hook.into())
            .collect(),
        data_age_seconds: probe::now().since(snapshot.time).as_secs(),
        blind_spots: blind_spots.map(|(spot, count)| spot.describe(count)).collect(),
        troubles: troubles.into_iter().flatten().collect(),
        privilege_command: missing.map(Privilege::command).or(relief_command),
        dry_run: (health.collection.mode == Mode::DryRun).then(|| dry_run_status(viewer, &health.leaks)),
        relief_mode: health.relief_mode.to_string(),
        relief: visibility::reliefs(viewer, health.relief.latest(RELIEF_SHOWN_FOR, probe::now().wall))
            .cloned()
            .collect(),
    }
}

fn dry_run_status(viewer: Uid, totals: &LeakTotals) -> DryRunStatus {
    let visible = totals.latest_used_again.iter().filter(|used| [ROOT, used.uid].contains(&viewer));
    DryRunStatus {
        would_free_bytes: totals.would_free.total_bytes,
        used_again: totals.used_again.values().sum(),
        latest_used_again: visible.map(|used| used.description.clone()).collect(),
    }
}
