use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::{JsonFlag, ScanFlags};
use super::output::{self, HEADING};
use crate::analysis::Analysis;
use crate::config::GcMode;
use crate::diagnosis::machine::{self, MissingFeature};
use crate::diagnosis::{Checkup, Finding, Log, Measured, Piles, Severity};
use crate::model::ProbeInUse;
use crate::monitor::Monitor;
use crate::text;

const FOUND_SOMETHING_CRITICAL: u8 = 3;
const FIXES_SHOWN: usize = 3;

/// Check this node or container for what would make a job fail, with fixes
///
/// It ends with status 3 if the next job that starts here is likely to fail, so it can serve as a
/// health check. Warnings, such as a running job's own trouble, leave the status at 0.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

#[derive(Serialize)]
struct Report {
    findings: Vec<Finding>,
    /// This command's own.
    probe: ProbeInUse,
    missing_features: Vec<MissingFeature>,
}

pub fn run(args: Args) -> Outcome {
    let config = args.scan.config.load()?;
    let (analysis, piles) = watch(args.scan.monitor_with(&config)?)?;
    let mut here = machine::measure(&Log::default());
    args.place.apply(&mut here);
    if here.is_root {
        // logind spares root, who asks on behalf of the node's users.
        here.remove_ipc = machine::remove_ipc();
    }
    let probe = analysis.snapshot.probe.clone();
    let missing_features = machine::missing_features(&probe);
    let mut troubles = Vec::new();
    if config.gc.mode == GcMode::Enforce {
        let stops = missing_features.iter().filter(|missing| missing.stops_collection());
        troubles.extend(
            stops.map(|missing| format!("gc.mode is \"enforce\", but without {}, {}.", missing.needs, missing.cost)),
        );
    }
    let checkup = Checkup { analysis: &analysis, here: &here, piles: &piles, outlooks: &[], agent_troubles: &troubles };
    let report = Report { findings: checkup.findings(), probe, missing_features };
    if args.json.json {
        output::print_json(&report)?;
    } else {
        let mut out = output::styled_stdout();
        write(&mut out, &report, &here, &analysis)?;
        out.flush()?;
    }
    let critical = report.findings.iter().any(|finding| finding.severity == Severity::Critical);
    Ok(if critical { FOUND_SOMETHING_CRITICAL.into() } else { ExitCode::SUCCESS })
}

/// Scans once, and a few times more if some process may be piling up tensors.
fn watch(mut monitor: Monitor) -> Result<(Analysis, Piles), Failure> {
    let mut piles = Piles::default();
    loop {
        let analysis = monitor.scan().map_err(Failure::failed)?;
        piles.observe(&analysis.snapshot);
        if !piles.needs_another_reading() {
            return Ok((analysis, piles));
        }
        std::thread::sleep(Piles::READ_EVERY);
    }
}

/// The first line is the worst finding, which makes a reason for draining a node.
fn write(out: &mut impl Write, report: &Report, here: &Measured, analysis: &Analysis) -> io::Result<()> {
    let width = findings::width_of(&io::stdout());
    for finding in &report.findings {
        findings::write_risk(out, finding, FIXES_SHOWN, width)?;
        writeln!(out)?;
    }
    writeln!(out, "{HEADING}{}{HEADING:#}", verdict(&report.findings))?;
    let mut row = |title: &str, words: &str| findings::write_prose(out, &format!("  {title:<14}"), words, width);
    row("A job gets", &what_a_job_gets(here))?;
    row("Probe", &format!("{}: {}", report.probe.kind.as_str(), report.probe.reason))?;
    for (spot, count) in analysis.snapshot.blind_spots.iter() {
        row("Out of sight", &spot.describe(count))?;
    }
    for missing in &report.missing_features {
        row("Kernel lacks", &format!("{} ({}): {}", missing.feature, missing.needs, missing.cost))?;
    }
    Ok(())
}

fn verdict(findings: &[Finding]) -> String {
    let count = |severity| findings.iter().filter(|finding| finding.severity == severity).count() as u64;
    match (count(Severity::Critical), count(Severity::Warning)) {
        (0, 0) => "All clear.".into(),
        (0, warnings) => format!("Nothing critical; {}.", text::counted(warnings, "warning")),
        (critical, warnings) => format!("{critical} critical; {}.", text::counted(warnings, "warning")),
    }
}

fn what_a_job_gets(here: &Measured) -> String {
    let parts = [
        here.shm_bytes.map(|mount| format!("{} free in /dev/shm", text::bytes(mount.free()))),
        here.memory_ceiling().map(|bytes| format!("{} of memory", text::bytes(bytes))),
        here.limits.fds.map(|limit| text::counted(limit, "open file")),
        here.limits.mappings.map(|limit| text::counted(limit, "mapping")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
