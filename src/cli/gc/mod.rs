//! `shmwarden gc`: plans or applies one collection pass, or lists past removals.

mod history;
mod rows;
mod screen;

use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::blind_spots::{self, BlindSpotEntry};
use super::failure::{Failure, Outcome};
use super::filters::SegmentFilter;
use super::in_effect::InEffect;
use super::options::{JsonFlag, RowFlags, ScanFlags};
use super::output::{self, Streamed};
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::policy::Policy;
use crate::analysis::verdicts::Candidate;
use crate::config::Mode;
use crate::gc::{self, AuditLog, Collector, Pass};
use crate::model::Removal;
use crate::monitor::Monitor;
use crate::{paths, text};

/// Show which orphans would be removed and why; remove them with --apply
///
/// An orphan is an object of a known producer that no process holds or still needs. Without root, gc removes only your
/// own orphans. It keeps everything that a running agent's rules protect. Each removal is written to the audit log
/// first, and cannot be undone.
#[derive(clap::Args)]
pub struct Args {
    /// Remove the orphans, regardless of gc.mode
    #[arg(long)]
    apply: bool,
    /// Remove the orphans if gc.mode is "enforce"; otherwise only show them
    #[arg(long, conflicts_with = "apply")]
    follow_mode: bool,
    /// List what was removed, when, and by which rule; without root, only your own objects
    #[arg(long, conflicts_with_all = ["apply", "follow_mode", "min_age", "assume_full_view"])]
    history: bool,
    /// How long an orphan must have been unneeded and untouched [default: gc.min_age, or 10m]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    min_age: Option<Duration>,
    /// In a container: declare that no process outside it uses its mounts
    #[arg(long)]
    assume_full_view: bool,
    #[command(flatten)]
    filter: SegmentFilter,
    #[command(flatten)]
    rows: RowFlags,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

#[derive(Serialize)]
struct GcReport<'a, S> {
    applied: bool,
    freed_bytes: u64,
    would_free_bytes: u64,
    segments: S,
    notes: &'a [String],
    blind_spots: Vec<BlindSpotEntry>,
}

pub fn run(args: Args) -> Outcome {
    if args.history {
        return history::run(&args.filter, args.rows.max_rows(), args.json.json);
    }
    let mut in_effect = InEffect::load(&args.scan.config)?;
    in_effect.config.gc.assume_full_view |= args.assume_full_view;
    let config = &in_effect.config;
    args.filter.check(&config.catalogue())?;
    let apply = args.apply || (args.follow_mode && config.gc.mode == Mode::Enforce);
    let history = client::object_history();
    if let Some(no_answer) = in_effect.silent_agent.as_ref().or(history.as_ref().err()).filter(|_| apply) {
        let advice = "Try again, or restart or stop the agent";
        return Err(Failure::Failed(format!(
            "nothing was removed: {no_answer}, so its protect rules are unknown. {advice}"
        )));
    }
    gc::allow_many_leases();
    let history = history.ok().flatten().unwrap_or_default();
    let mut monitor = Monitor::new(config, args.scan.probe, history).map_err(Failure::failed)?;
    monitor.analyser.policy = Policy { min_age: args.min_age, ..in_effect.policy() }.into();

    let wanted = |orphan: &Candidate, analysis: &Analysis| {
        let (object, workload) = (&orphan.object, orphan.workload.as_deref());
        args.filter.allows(object.id.device, object.producer, Some(object.facts.uid), workload, analysis)
    };
    let log = AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, Removal::BY_COMMAND);
    let pass = match apply {
        true => Collector::default().collect(|| monitor.scan(), &log, wanted).map_err(Failure::failed)?,
        false => Pass::planned(monitor.scan().map_err(Failure::failed)?, wanted),
    };

    let rows = rows::of(&pass, &args.filter);
    let warnings = config.protect_warnings().iter().map(|warning| format!("Warning: {warning}.")).collect();
    let notes =
        [args.filter.hints(&pass.analysis.snapshot), screen::advice(&rows), pass.unrestored.clone(), warnings].concat();
    let printed = match args.json.json {
        true => output::print_json(&GcReport {
            applied: apply,
            freed_bytes: pass.total(&gc::Outcome::Removed).bytes,
            would_free_bytes: pass.total(&gc::Outcome::WouldRemove).bytes,
            segments: Streamed(rows.iter().map(|row| row.entry(&pass.analysis))),
            notes: &notes,
            blind_spots: blind_spots::blind_spots(&pass.analysis.snapshot),
        }),
        false => screen::print(&pass, &rows, args.rows.max_rows(), apply.then_some(&log), notes),
    };
    // A failed removal matters more than a closed pipe, so report it first.
    pass.failure().map_or(Ok(()), |(_, message)| Err(Failure::Failed(message)))?;
    printed?;
    Ok(ExitCode::SUCCESS)
}
