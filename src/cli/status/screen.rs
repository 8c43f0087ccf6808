//! Prints the overview as tables.

use std::io::{self, Write};
use std::time::Duration;

use super::overview::{
    ForecastEntry, LimitEntry, MountEntry, OrphansEntry, Overview, UncollectedEntry, VerdictEntry, WorkloadEntry,
};
use crate::agent::client;
use crate::cli::blind_spots;
use crate::cli::output::{self, DANGER, QUIET, WARNING};
use crate::cli::table::Column::{Left, Right};
use crate::cli::table::{Cell, Column, Table};
use crate::forecast::amount_text;
use crate::model::{AgentStatus, DryRunStatus, Snapshot, Usage, WorkloadKind};
use crate::text;

/// Rows in each table without `--all`, so that the tables fit on one screen.
const DEFAULT_ROWS: usize = 4;

pub fn print(overview: &Overview, snapshot: &Snapshot, all: bool) -> io::Result<()> {
    let mut screen = Screen { out: output::styled_stdout(), max_rows: if all { usize::MAX } else { DEFAULT_ROWS } };
    if overview.mounts.is_empty() {
        writeln!(screen.out, "No /dev/shm is visible.\n")?;
    }
    let columns = [
        Left("MOUNT"),
        Right("SIZE"),
        Right("USED"),
        Right("USE"),
        Right("NAMED"),
        Right("UNLINKED"),
        Right("UNATTRIBUTED"),
    ];
    screen.section(columns, overview.mounts.iter(), mount)?;
    let columns = [Left("RUNNING OUT"), Left("OF"), Right("FULL IN"), Right("GROWTH"), Left("CULPRIT")];
    screen.section(columns, overview.forecasts.iter(), forecast)?;
    let columns = [Left("NEAREST LIMIT"), Left("OF"), Right("USED"), Right("LIMIT"), Right("USE"), Left("PROCESS")];
    screen.section(columns, overview.limits.iter(), limit)?;
    let columns = [
        Left("WORKLOAD"),
        Left("KIND"),
        Left("USER"),
        Right("SHM"),
        Right("SEGMENTS"),
        Right("MEMORY"),
        Right("LIMIT"),
    ];
    screen.section(columns, overview.workloads.iter().filter(|entry| all || entry.shm_segments > Some(0)), workload)?;
    let columns = [
        Left("ORPHANS IN"),
        Left("PRODUCER"),
        Left("USER"),
        Right("COUNT"),
        Right("BYTES"),
        Right("OLDEST"),
        Left("WORKLOAD"),
    ];
    screen.section(columns, overview.orphans.iter(), orphans)?;
    let columns =
        [Left("UNCOLLECTED IN"), Left("PRODUCER"), Left("USER"), Right("COUNT"), Right("BYTES"), Right("OLDEST")];
    screen.section(columns, overview.uncollected.iter(), uncollected)?;
    screen.max_rows = usize::MAX;
    let columns = [Left("VERDICT"), Right("SEGMENTS"), Right("BYTES"), Left("REASON FOR THE LARGEST")];
    screen.section(columns, overview.verdicts.iter().filter(|entry| entry.segments > 0), verdict)?;
    write_notes(&mut screen.out, overview, snapshot)?;
    screen.out.flush()
}

struct Screen<W> {
    out: W,
    max_rows: usize,
}

impl<W: Write> Screen<W> {
    /// A section without rows is left out.
    fn section<T, const N: usize>(
        &mut self,
        columns: [Column; N],
        entries: impl Iterator<Item = T> + Clone,
        row: fn(T) -> [Cell; N],
    ) -> io::Result<()> {
        let (mut table, total) = (Table::new(columns), entries.clone().count());
        entries.take(self.max_rows).for_each(|entry| table.push(row(entry)));
        if total > 0 {
            table.write_truncated(&mut self.out, total, "--all")?;
            writeln!(self.out)?;
        }
        Ok(())
    }
}

fn mount(mount: &MountEntry) -> [Cell; 7] {
    [
        mount.id.into(),
        mount.size_bytes.map_or("no limit".into(), text::bytes).into(),
        text::bytes(mount.used_bytes).into(),
        Cell::ratio(mount.size_bytes.map(|limit| Usage { used: mount.used_bytes, limit })),
        text::bytes(mount.named_bytes).into(),
        text::bytes(mount.unlinked_bytes).into(),
        Cell::known(mount.unattributed_bytes, text::bytes),
    ]
}

fn forecast(entry: &ForecastEntry) -> [Cell; 5] {
    let left = entry.forecast.time_left();
    [
        entry.id.resource.as_str().into(),
        entry.id.scope_name().into(),
        Cell::from(text::duration(left)).styled(if left < Duration::from_secs(600) { DANGER } else { WARNING }),
        entry.forecast.growth_text(entry.id.resource).into(),
        Cell::optional(entry.culprit.map(ToString::to_string)),
    ]
}

fn limit(entry: &LimitEntry) -> [Cell; 6] {
    let resource = entry.id.resource;
    // fs.file-max is often set to the largest possible number, which means no limit.
    let has_limit = entry.usage.limit < 1 << 62;
    [
        resource.as_str().into(),
        entry.id.scope_name().into(),
        amount_text(resource, entry.usage.used).into(),
        Cell::optional(has_limit.then(|| amount_text(resource, entry.usage.limit))),
        Cell::ratio(Some(entry.usage)),
        Cell::optional(entry.command.zip(entry.pid).map(|(command, pid)| format!("{command} {pid}"))),
    ]
}

fn workload(workload: &WorkloadEntry) -> [Cell; 7] {
    let container = workload.container.filter(|_| workload.kind == WorkloadKind::Pod);
    [
        container.map_or(workload.name.into(), |container| format!("{} ({container})", workload.name)).into(),
        workload.kind.as_str().into(),
        (&workload.user).into(),
        Cell::known(workload.shm_bytes, text::bytes),
        Cell::known(workload.shm_segments, text::number),
        Cell::known(workload.memory_unreclaimable_bytes, text::bytes),
        Cell::optional(workload.memory_limit_bytes.map(text::bytes)),
    ]
}

fn orphans(entry: &OrphansEntry) -> [Cell; 7] {
    [
        Cell::optional(entry.mount),
        entry.producer.into(),
        (&entry.user).into(),
        text::number(entry.count).into(),
        Cell::from(text::bytes(entry.bytes)).styled(WARNING),
        text::duration(Duration::from_secs(entry.oldest_age_seconds)).into(),
        Cell::optional(entry.workload),
    ]
}

fn uncollected(entry: &UncollectedEntry) -> [Cell; 6] {
    [
        Cell::optional(entry.mount),
        entry.producer.into(),
        (&entry.user).into(),
        text::number(entry.count).into(),
        text::bytes(entry.bytes).into(),
        text::duration(Duration::from_secs(entry.oldest_age_seconds)).into(),
    ]
}

fn verdict(entry: &VerdictEntry) -> [Cell; 4] {
    [
        entry.verdict.as_str().into(),
        text::number(entry.segments).into(),
        text::bytes(entry.bytes).into(),
        Cell::optional(entry.reason.as_ref()),
    ]
}

fn write_notes(out: &mut impl Write, overview: &Overview, snapshot: &Snapshot) -> io::Result<()> {
    let mut notes = Vec::new();
    if let Some(latest) = overview.incidents.first() {
        let (count, ago) = (overview.incidents.len() as u64, text::duration(snapshot.time.wall.since(latest.time)));
        notes.push(format!(
            "{} in the last day (shmwarden incidents). The latest, {ago} ago:",
            text::counted(count, "incident")
        ));
        notes.push(format!("  {}", latest.summary()));
    }
    let dry_run = overview.agent.as_ref().and_then(|agent| agent.dry_run.as_ref());
    if !overview.orphans.is_empty() && dry_run.is_none_or(|dry_run| dry_run.used_again == 0) {
        notes.push("To remove the orphans: shmwarden gc --apply".into());
    }
    notes.extend(dry_run.into_iter().flat_map(dry_run_notes));
    notes.extend(overview.agent.iter().flat_map(|agent| relief_notes(agent, snapshot)));
    notes.extend(overview.agent.iter().flat_map(|agent| &agent.troubles).map(|trouble| format!("Warning: {trouble}")));
    let commands = overview.agent.iter().flat_map(|agent| &agent.privilege_command);
    notes.extend(commands.map(|command| format!("Under systemd, run: {command}")));
    output::write_lines(out, notes)?;
    let absent = if client::is_agent_silent() { "The agent does not answer" } else { "No agent is running" };
    let (probe, reason) = (overview.probe.kind.as_str(), &overview.probe.reason);
    let agent = match &overview.agent {
        None => format!("{absent}, so there are no forecasts."),
        Some(agent) if agent.probe == probe => format!("The agent is running; gc.mode is {}.", agent.gc_mode),
        Some(agent) => {
            format!("The agent uses the {} probe ({}); gc.mode is {}.", agent.probe, agent.probe_reason, agent.gc_mode)
        }
    };
    writeln!(out, "{QUIET}Probe: {probe} ({reason}).\n{}{QUIET:#}", text::printable(&agent))?;
    blind_spots::write(out, snapshot)
}

fn relief_notes(agent: &AgentStatus, snapshot: &Snapshot) -> Vec<String> {
    let heading = match (agent.relief.is_empty(), agent.relief_mode.as_str()) {
        (true, "" | "off") => return Vec::new(),
        (true, mode) => format!("relief.mode is {mode}."),
        (false, mode) => format!("relief.mode is {mode}. The latest decisions:"),
    };
    let latest = agent.relief.iter().take(DEFAULT_ROWS);
    let lines =
        latest.map(|it| format!("  {} ago: {}", text::duration(snapshot.time.wall.since(it.time)), it.summary()));
    [heading].into_iter().chain(lines).collect()
}

fn dry_run_notes(dry_run: &DryRunStatus) -> Vec<String> {
    let freed =
        format!("Since the agent started, its dry run would have freed {}", text::bytes(dry_run.would_free_bytes));
    match (dry_run.would_free_bytes, dry_run.used_again) {
        (0, 0) => Vec::new(),
        (_, 0) => vec![format!("{freed}. None of that was seen to be used again.")],
        (_, count) => {
            let warning = format!(
                "Warning: the dry run would have removed {} that {} used again. Add a protect rule before you remove anything.",
                text::counted(count, "object"),
                if count == 1 { "was" } else { "were" },
            );
            let latest = dry_run.latest_used_again.iter().rev().take(DEFAULT_ROWS).map(|used| format!("  {used}"));
            [format!("{freed}."), warning].into_iter().chain(latest).collect()
        }
    }
}
