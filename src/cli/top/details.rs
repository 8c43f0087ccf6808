//! The sentences under the table, about the selected row. They are escaped when drawn.

use super::feed::Board;
use super::pages::{Page, resource_name, standings_of_workload};
use super::sheet::Subject;
use crate::analysis::Share;
use crate::forecast::{LimitStatus, amount_text};
use crate::model::{Resource, Scope, Usage, WorkloadKind};
use crate::text;

/// What a row is called in the path of a drill-down.
pub fn title(board: &Board, subject: &Subject) -> String {
    let snapshot = board.snapshot();
    let title = match subject {
        Subject::Mount(id) => Some(id.to_string()),
        Subject::Workload(id) => Some(id.to_string()),
        Subject::Process(id) => snapshot.process(*id).map(|process| format!("{} (pid {})", process.command, id.pid)),
        Subject::Segment(id) => snapshot
            .inventory
            .segments
            .iter()
            .find(|segment| segment.id == *id)
            .map(|segment| segment.name.text().into()),
    };
    title.unwrap_or_default()
}

/// At most three lines.
pub fn describe(board: &Board, subject: &Subject) -> Option<Vec<String>> {
    let (analysis, snapshot, title) = (&board.analysis, board.snapshot(), title(board, subject));
    let (mut lines, limit_status) = match subject {
        Subject::Mount(id) => {
            let mount = snapshot.mounts.iter().find(|mount| mount.id == *id)?;
            let split = analysis.split(mount);
            let parts = [
                ("named", Some(split.named)),
                ("unlinked", Some(split.unlinked)),
                ("unattributed", split.unattributed),
            ];
            let parts = parts.into_iter().filter_map(|(part, bytes)| Some(format!("{} {part}", text::bytes(bytes?))));
            let standings = board.standings_of(&Scope::Mount(id.clone()));
            let lines = vec![
                format!("{title}: {}", parts.collect::<Vec<_>>().join(", ")),
                usages([(Resource::ShmBytes, mount.bytes), (Resource::ShmInodes, mount.inodes)]),
            ];
            (lines, standings.first())
        }
        Subject::Workload(id) => {
            let workload = snapshot.workload(id)?;
            let owner = if id.kind == WorkloadKind::User {
                String::new()
            } else {
                format!(" of {}", snapshot.user(workload.uid))
            };
            let standings = standings_of_workload(board, workload);
            let lines = vec![
                format!("{title}{owner}: {}", holdings(Some(analysis.share_of_workload(id)))),
                usages(
                    standings
                        .iter()
                        .take(3)
                        .map(|standing| (standing.limit_status.resource, Some(standing.limit_status.usage))),
                ),
            ];
            (lines, standings.first().copied())
        }
        Subject::Process(id) => {
            let process = snapshot.process(*id)?;
            let limits = [
                (Resource::OpenFds, process.fd_usage()),
                (Resource::Mappings, process.mapping_usage(snapshot.node.max_map_count)),
            ];
            let lines = vec![
                format!("{}: {}", process.workload, process.command_line),
                format!("{}; {}", holdings(analysis.share_of_process(*id)), usages(limits)),
            ];
            (lines, board.by_process.get(id))
        }
        Subject::Segment(id) => {
            let (segment, judgement) = analysis.segments().find(|(segment, _)| segment.id == *id)?;
            let place = snapshot.mount(id.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default();
            let facts = segment.facts.map(|facts| {
                format!(
                    ", of {}, {} old",
                    snapshot.user(facts.uid),
                    text::duration(snapshot.time.wall.since(facts.born))
                )
            });
            let verdict = format!("{}: {}", judgement.verdict().as_str(), analysis.reason(segment, judgement));
            (vec![format!("{title}{place}{}", facts.unwrap_or_default()), verdict], None)
        }
    };
    lines.extend(limit_status.and_then(|standing| growth(&standing.limit_status)));
    Some(lines)
}

pub fn why_empty(board: &Board, page: &Page) -> &'static str {
    match page.of {
        Some(Subject::Process(id)) if board.snapshot().process(id).is_none() => {
            "That process has ended. Esc goes back."
        }
        Some(Subject::Process(id)) if board.analysis.share_of_process(id).is_none() => {
            "What that process holds could not be read. Press ? for why."
        }
        Some(Subject::Process(_)) => "That process holds no shared memory. Esc goes back.",
        Some(Subject::Workload(_)) => "That workload has ended. Esc goes back.",
        Some(Subject::Segment(_)) => "No process in sight holds that segment. Esc goes back.",
        Some(Subject::Mount(_)) => "That mount has no segments. Esc goes back.",
        None => "There are none.",
    }
}

fn holdings(share: Option<Share>) -> String {
    let Some(share) = share else { return "holdings unknown".into() };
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

fn growth(limit_status: &LimitStatus) -> Option<String> {
    let (name, culprit) = (resource_name(limit_status.resource), limit_status.culprit.as_ref());
    let Some(forecast) = limit_status.forecast else { return Some(format!("Most {name}: {}", culprit?)) };
    let because = culprit.map(|culprit| format!(" because of {culprit}")).unwrap_or_default();
    Some(format!("{name} +{}{because}", forecast.growth_text(limit_status.resource)))
}
