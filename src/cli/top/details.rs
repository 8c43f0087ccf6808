//! The lines below the table, which describe the selected row. `draw` escapes them.

use super::node_state::{NodeState, process_usages, resource_name};
use super::pages::Page;
use super::table::RowKey;
use crate::analysis::Share;
use crate::forecast::{LimitStatus, amount_text};
use crate::model::{Resource, Scope, Usage, WorkloadKind};
use crate::text;

/// The row's name, as shown in the breadcrumb path above a table that was opened from the row.
pub fn title(state: &NodeState, key: &RowKey) -> String {
    let snapshot = state.snapshot();
    let title = match key {
        RowKey::Mount(id) => Some(id.to_string()),
        RowKey::Workload(id) => Some(id.to_string()),
        RowKey::Process(id) => snapshot.process(*id).map(|process| format!("{} (pid {})", process.command, id.pid)),
        RowKey::Segment(id) => snapshot
            .inventory
            .segments
            .iter()
            .find(|segment| segment.id == *id)
            .map(|segment| segment.name.text().into()),
    };
    title.unwrap_or_default()
}

/// Returns at most three lines, or `None` if the row no longer exists.
pub fn describe(state: &NodeState, key: &RowKey) -> Option<Vec<String>> {
    let (analysis, snapshot, title) = (&state.analysis, state.snapshot(), title(state, key));
    let (mut lines, most_urgent) = match key {
        RowKey::Mount(id) => {
            let mount = snapshot.mounts.iter().find(|mount| mount.id == *id)?;
            let split = analysis.split(mount);
            let parts = [
                ("named", Some(split.named)),
                ("unlinked", Some(split.unlinked)),
                ("unattributed", split.unattributed),
            ];
            let parts = parts.into_iter().filter_map(|(part, bytes)| Some(format!("{} {part}", text::bytes(bytes?))));
            let limits = state.limits_of(&Scope::Mount(id.clone()));
            let lines = vec![
                format!("{title}: {}", parts.collect::<Vec<_>>().join(", ")),
                usages([(Resource::ShmBytes, mount.bytes), (Resource::ShmInodes, mount.inodes)]),
            ];
            (lines, limits.first())
        }
        RowKey::Workload(id) => {
            let workload = snapshot.workload(id)?;
            let owner = if id.kind == WorkloadKind::User {
                String::new()
            } else {
                format!(" of {}", snapshot.user(workload.uid))
            };
            let limits = state.limits_of_workload(workload);
            let lines = vec![
                format!("{title}{owner}: {}", share_text(Some(analysis.share_of_workload(id)))),
                usages(limits.iter().take(3).map(|limit| (limit.status.resource, Some(limit.status.usage)))),
            ];
            (lines, limits.first().copied())
        }
        RowKey::Process(id) => {
            let process = snapshot.process(*id)?;
            let lines = vec![
                format!("{}: {}", process.workload, process.command_line),
                format!(
                    "{}; {}",
                    share_text(analysis.share_of_process(*id)),
                    usages(process_usages(process, snapshot))
                ),
            ];
            (lines, state.by_process.get(id))
        }
        RowKey::Segment(id) => {
            let (segment, judgement) = analysis.segments().find(|(segment, _)| segment.id == *id)?;
            let place = snapshot.mount(id.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default();
            let owner_and_age = segment.facts.map(|facts| {
                format!(
                    ", owned by {}, {} old",
                    snapshot.user(facts.uid),
                    text::duration(snapshot.time.wall.since(facts.born))
                )
            });
            let verdict = format!("{}: {}", judgement.verdict().as_str(), analysis.reason(segment, judgement));
            (vec![format!("{title}{place}{}", owner_and_age.unwrap_or_default()), verdict], None)
        }
    };
    lines.extend(most_urgent.and_then(|limit| growth(&limit.status)));
    Some(lines)
}

pub fn empty_table_message(state: &NodeState, page: &Page) -> &'static str {
    match page.parent_row {
        Some(RowKey::Process(id)) if state.snapshot().process(id).is_none() => "That process has ended. Esc goes back.",
        Some(RowKey::Process(id)) if state.analysis.share_of_process(id).is_none() => {
            "That process's segments could not be read. Press ? for the reason."
        }
        Some(RowKey::Process(_)) => "That process holds no shared memory. Esc goes back.",
        Some(RowKey::Workload(_)) => "That workload has ended. Esc goes back.",
        Some(RowKey::Segment(_)) => "No visible process holds that segment. Esc goes back.",
        Some(RowKey::Mount(_)) => "That mount has no segments. Esc goes back.",
        None => "There is nothing to show.",
    }
}

fn share_text(share: Option<Share>) -> String {
    let Some(share) = share else { return "shared memory unknown".into() };
    let at_least = if share.unsized_segments > 0 { "at least " } else { "" };
    format!("{at_least}{} in {}", text::bytes(share.bytes), text::counted(share.segments, "segment"))
}

fn usages(limits: impl IntoIterator<Item = (Resource, Option<Usage>)>) -> String {
    let known = limits.into_iter().filter_map(|(resource, usage)| {
        let [used, limit] = [usage?.used, usage?.limit].map(|amount| amount_text(resource, amount));
        Some(format!("{} {used} of {limit}", resource_name(resource)))
    });
    known.collect::<Vec<_>>().join(", ")
}

fn growth(status: &LimitStatus) -> Option<String> {
    let (name, culprit) = (resource_name(status.resource), status.culprit.as_ref());
    let Some(forecast) = status.forecast else { return Some(format!("Largest holder of {name}: {}", culprit?)) };
    let because = culprit.map(|culprit| format!(" because of {culprit}")).unwrap_or_default();
    Some(format!("{name} +{}{because}", forecast.growth_text(status.resource)))
}
