//! `shmwarden incidents`: lists the recorded limit hits and OOM kills.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::filters::allows;
use super::options::{ConfigFlag, JsonFlag, RowFlags};
use super::output::{self, HEADING, QUIET};
use super::table::{Cell, Column, Table};
use crate::config::Glob;
use crate::forecast::History;
use crate::incidents::{self, Incident};
use crate::model::{Cause, Pid, WallTime};
use crate::{agent, paths, probe, text};

/// Show the limit hits and OOM kills that the agent recorded, newest first
///
/// The records come from the running agent, or from its state folder if no agent answers. Root sees all incidents.
/// Other users see their own, and those in which the host's /dev/shm or the node ran out.
#[derive(clap::Args)]
pub struct Args {
    /// Only incidents of the last DURATION, such as 2h
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    since: Option<Duration>,
    /// Only incidents of this workload: its name, pod, container or job number, or a pattern such as 'vision/*'
    #[arg(long, short, value_name = "NAME")]
    workload: Vec<Glob>,
    /// Only incidents with this cause, such as memory_limit
    #[arg(long, value_parser = parse_cause)]
    cause: Option<Cause>,
    /// Only incidents of this process
    #[arg(long)]
    pid: Option<Pid>,
    /// Show the largest holders and the usage history for every incident, not only the latest
    #[arg(long)]
    details: bool,
    #[command(flatten)]
    rows: RowFlags,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    config: ConfigFlag,
}

fn parse_cause(name: &str) -> Result<Cause, String> {
    let found = Incident::CAUSES.into_iter().find(|cause| cause.as_str() == name);
    found.ok_or_else(|| format!("expected one of {}", Incident::CAUSES.map(Cause::as_str).join(", ")))
}

impl Args {
    fn matches(&self, incident: &Incident, now: WallTime) -> bool {
        let workload = incident.resource_user.workload.as_ref();
        self.since.is_none_or(|since| now.since(incident.time) <= since)
            && self.cause.is_none_or(|cause| cause == incident.cause)
            && self.pid.is_none_or(|pid| Some(pid) == incident.resource_user.pid())
            && allows(&self.workload, |name| workload.is_some_and(|id| name.matches_workload(id)))
    }
}

#[derive(Serialize)]
struct JsonReport<'a> {
    incidents: Vec<JsonEntry<'a>>,
    agent_running: bool,
    notes: &'a [String],
}

#[derive(Serialize)]
struct JsonEntry<'a> {
    #[serde(flatten)]
    incident: &'a Incident,
    summary: String,
}

struct Records {
    /// Oldest first.
    incidents: Vec<Incident>,
    from_agent: bool,
    notes: Vec<String>,
}

impl Records {
    fn load() -> Result<Self, Failure> {
        if let Some(incidents) = agent::client::incidents() {
            return Ok(Self { incidents, from_agent: true, notes: Vec::new() });
        }
        let folder = paths::state_folder();
        let loaded = incidents::load(&folder, incidents::MAX_KEPT_INCIDENTS);
        if let Some(error) = loaded.errors.last().filter(|_| loaded.incidents.is_empty()) {
            return Err(Failure::failed(format!("no agent answered, and {error}")));
        }
        let mut notes = vec![match loaded.incidents.len() {
            0 => format!(
                "No agent answered, and {} has no records. `shmwarden serve` records incidents.",
                folder.display()
            ),
            _ => format!("No agent answered. These records were read from {}.", folder.display()),
        }];
        notes.extend(loaded.errors.iter().map(|error| format!("Some records are missing: {error}.")));
        if loaded.damaged > 0 {
            notes.push(format!("Skipped {}.", text::counted(loaded.damaged, "damaged line")));
        }
        if loaded.newer > 0 {
            notes.push(format!("Skipped {} written by a newer shmwarden.", text::counted(loaded.newer, "record")));
        }
        Ok(Self { incidents: loaded.incidents.into(), from_agent: false, notes })
    }
}

pub fn run(args: Args) -> Outcome {
    args.config.load()?;
    let (records, now) = (Records::load()?, probe::now().wall);
    let mut matching: Vec<_> = records.incidents.iter().filter(|incident| args.matches(incident, now)).collect();
    matching.sort_by_key(|incident| incident.time);
    matching.reverse();

    if args.json.json {
        let incidents = matching.iter().map(|&incident| JsonEntry { incident, summary: incident.summary() }).collect();
        output::print_json(&JsonReport { incidents, agent_running: records.from_agent, notes: &records.notes })?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut out = output::styled_stdout();
    let shown = &matching[..matching.len().min(args.rows.max_rows())];
    match (matching.len(), records.incidents.len()) {
        (0, 0) => writeln!(out, "No incidents are on record.")?,
        (0, all) => writeln!(out, "No incident matches the filters ({} on record).", text::number(all as u64))?,
        _ => table(shown, now).write_truncated(&mut out, matching.len(), "--all")?,
    }
    for incident in shown.iter().take(if args.details { shown.len() } else { 1 }) {
        write_details(&mut out, incident)?;
    }
    for note in &records.notes {
        writeln!(out, "{QUIET}{}{QUIET:#}", text::printable(note))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn time_text(time: WallTime) -> String {
    time.rfc3339()[..19].replace('T', " ")
}

fn table(incidents: &[&Incident], now: WallTime) -> Table<7> {
    use Column::{Left, Right};
    let mut table = Table::new([
        Left("TIME (UTC)"),
        Right("AGO"),
        Left("CAUSE"),
        Left("WORKLOAD"),
        Right("PID"),
        Left("COMMAND"),
        Left("MOUNT"),
    ]);
    for incident in incidents {
        let resource_user = &incident.resource_user;
        table.push([
            time_text(incident.time).into(),
            text::duration(now.since(incident.time)).into(),
            incident.cause.as_str().into(),
            Cell::optional(resource_user.workload.as_ref().map(|workload| &workload.name)),
            Cell::optional(resource_user.pid().map(|pid| pid.to_string())),
            Cell::optional(resource_user.command.as_ref()),
            Cell::optional(incident.mount.as_ref()),
        ]);
    }
    table
}

fn write_details(out: &mut impl Write, incident: &Incident) -> io::Result<()> {
    let (time, resource_user) = (time_text(incident.time), incident.resource_user.to_string());
    writeln!(out, "\n{HEADING}{time}  {}{HEADING:#}", text::printable(&resource_user))?;
    writeln!(out, "  {}", text::printable(&incident.what_happened()))?;
    if let (Some(history), Some(usage)) = (&incident.history, incident.usage)
        && let [first, _, ..] = history.used[..]
    {
        let lasted =
            text::duration(Duration::from_secs(u64::from(history.interval_seconds) * history.used.len() as u64));
        writeln!(
            out,
            "  use in the previous {lasted}, from {}:  {}",
            incident.amount_text(first),
            sparkline(history, usage.limit)
        )?;
    }
    // A process is the only holder of its own descriptors and mappings.
    if !matches!(incident.cause, Cause::FdLimit | Cause::MapCount) && !incident.holders.is_empty() {
        writeln!(out, "  largest holders:")?;
        for holder in &incident.holders {
            writeln!(
                out,
                "  {:>10}  {}",
                incident.amount_text(holder.amount),
                text::printable(&holder.resource_user.to_string())
            )?;
        }
    }
    Ok(())
}

/// The scale runs from zero to `limit`.
fn sparkline(history: &History, limit: u64) -> String {
    let bar =
        |&used: &u64| ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((used as f64 / limit as f64 * 8.0) as usize).min(7)];
    history.used.iter().map(bar).collect()
}
