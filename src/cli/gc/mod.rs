mod rows;
mod screen;

use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::filters::SegmentFilter;
use super::options::{JsonFlag, RowFlags, ScanFlags};
use super::output::{self, Streamed};
use super::sight::{self, OutOfSight};
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::policy::Policy;
use crate::analysis::verdicts::Candidate;
use crate::gc::{self, AuditLog, Collector, Pass};
use crate::monitor::Monitor;
use crate::{paths, text};

/// Show which orphans would be removed and why; remove them with --apply
///
/// Only proved orphans go: objects of a known producer that nobody holds and nobody can still come
/// for. Without root it collects your own. Each removal is first written to the audit log.
#[derive(clap::Args)]
pub struct Args {
    /// Remove the orphans, whatever gc.mode is
    #[arg(long)]
    apply: bool,
    /// How long an orphan must have lain untouched [default: the config's, or 10m]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    min_age: Option<Duration>,
    /// In a container: declare that no process out of sight uses the mounts in sight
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
struct Report<'a, S> {
    applied: bool,
    freed_bytes: u64,
    would_free_bytes: u64,
    segments: S,
    notes: &'a [String],
    blind_spots: Vec<OutOfSight>,
}

pub fn run(args: Args) -> Outcome {
    let mut config = args.scan.config.load()?;
    args.filter.check(&config.catalogue())?;
    config.gc.assume_full_view |= args.assume_full_view;
    gc::allow_many_leases();
    let sightings = client::sightings().unwrap_or_default();
    let mut monitor = Monitor::new(&config, args.scan.probe, sightings.into()).map_err(Failure::failed)?;
    monitor.analyst.policy = Policy { min_age: args.min_age, ..Policy::new(&config.gc) }.into();

    let wanted = |orphan: &Candidate, analysis: &Analysis| {
        let (object, workload) = (&orphan.object, orphan.workload.as_deref());
        args.filter.allows(object.id.device, object.producer, Some(object.facts.uid), workload, analysis)
    };
    let log = AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, "gc");
    let pass = match args.apply {
        true => Collector::default().collect(|| monitor.scan(), &log, wanted).map_err(Failure::failed)?,
        false => Pass::planned(monitor.scan().map_err(Failure::failed)?, wanted),
    };

    let rows = rows::of(&pass, &args.filter);
    let notes = [args.filter.hints(&pass.analysis.snapshot), screen::advice(&rows), pass.unrestored.clone()].concat();
    let printed = match args.json.json {
        true => output::print_json(&Report {
            applied: args.apply,
            freed_bytes: pass.total(&gc::Outcome::Removed).bytes,
            would_free_bytes: pass.total(&gc::Outcome::WouldRemove).bytes,
            segments: Streamed(rows.iter().map(|row| row.entry(&pass.analysis))),
            notes: &notes,
            blind_spots: sight::blind_spots(&pass.analysis.snapshot),
        }),
        false => screen::print(&pass, &rows, args.rows.most(), args.apply.then_some(&log), notes),
    };
    // A failure to remove outranks a reader that has gone.
    pass.failure().map_or(Ok(()), |(_, message)| Err(Failure::Failed(message)))?;
    printed?;
    Ok(ExitCode::SUCCESS)
}
