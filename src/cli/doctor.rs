use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use super::blind_spots::{self, BlindSpotEntry};
use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::in_effect::InEffect;
use super::options::{JsonFlag, ScanFlags};
use super::output::{self, HEADING};
use crate::agent::client;
use crate::analysis::Analysis;
use crate::diagnosis::machine::{self, MissingFeature};
use crate::diagnosis::{self, Checkup, Finding, Log, Measured, Severity, TensorGrowth};
use crate::gc::Capabilities;
use crate::model::AgentStatus;
use crate::model::{ProbeInUse, ProbeKind};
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
    /// This command's own, like the blind spots.
    probe: ProbeInUse,
    blind_spots: Vec<BlindSpotEntry>,
    missing_features: Vec<MissingFeature>,
    agent: Option<AgentStatus>,
}

pub fn run(args: Args) -> Outcome {
    let in_effect = InEffect::load(&args.scan.config)?;
    let (analysis, piles) = watch(args.scan.monitor(&in_effect)?)?;
    let mut here = machine::measure(&Log::default());
    args.place.apply(&mut here);
    if here.is_root {
        // logind spares root, who asks on behalf of the node's users.
        here.remove_ipc = machine::remove_ipc();
    }
    let agent = client::agent_status();
    let has_bpf = agent
        .as_ref()
        .map_or(analysis.snapshot.probe.kind == ProbeKind::Bpf, |agent| agent.probe == ProbeKind::Bpf.as_str());
    let missing_features = machine::missing_features(has_bpf);
    let limit_statuses = client::limit_statuses().unwrap_or_default();
    let mut findings =
        Checkup { analysis: &analysis, here: &here, piles: &piles, limit_statuses: &limit_statuses }.findings();
    findings.extend(diagnosis::agent_trouble(
        agent.as_ref(),
        &in_effect.config.gc,
        Capabilities::own(),
        &missing_features,
    ));
    let (probe, blind_spots) = (analysis.snapshot.probe.clone(), blind_spots::blind_spots(&analysis.snapshot));
    let report = Report { findings, probe, blind_spots, missing_features, agent };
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
fn watch(mut monitor: Monitor) -> Result<(Analysis, TensorGrowth), Failure> {
    let mut piles = TensorGrowth::default();
    loop {
        let analysis = monitor.scan().map_err(Failure::failed)?;
        piles.observe(&analysis.snapshot);
        if !piles.needs_another_reading() {
            return Ok((ScanFlags::with_the_agents_help(&mut monitor, analysis), piles));
        }
        std::thread::sleep(TensorGrowth::READ_EVERY);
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
    let absent = if client::is_silent() { "does not answer" } else { "not running" };
    let Some(agent) = &report.agent else {
        return row("Agent", &format!("{absent}, so there are no forecasts or incidents"));
    };
    row(
        "Agent",
        &format!("{}, gc.mode {}, through {}: {}", agent.version, agent.gc_mode, agent.probe, agent.probe_reason),
    )?;
    if !agent.missing_hooks.is_empty() {
        let hooks = agent.missing_hooks.join(", ");
        row("", &format!("it has no hooks for {hooks}, so such a limit hit between two readings can be missed"))?;
    }
    agent.blind_spots.iter().try_for_each(|spot| row("", &format!("out of its sight: {spot}")))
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
