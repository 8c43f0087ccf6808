//! `shmwarden doctor`: scans the node, runs the health check, and prints the findings.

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
use crate::diagnosis::{self, Evidence, Finding, HealthCheck, MissingPrivilege, MountGrowth, Severity, TensorGrowth};
use crate::gc::{self, Capabilities};
use crate::model::{AgentStatus, HostFacts, MissingFeature, ProbeInUse, ProbeKind};
use crate::monitor::Monitor;
use crate::probe::host;
use crate::probe::proc::ProcessFolder;
use crate::text;

const EXIT_CRITICAL_FINDING: u8 = 3;
/// Keeps several findings on one screen. `--json` has every fix.
const FIXES_SHOWN: usize = 3;

/// Check this node or container for problems that would make a job fail, and suggest fixes
///
/// The exit status is 3 if the next job that starts here is likely to fail, so this can serve as a
/// health check. Warnings, such as a running job's own problem, leave the status at 0.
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
struct DoctorReport {
    findings: Vec<Finding>,
    /// The probe and the blind spots are this command's, not the agent's.
    probe: ProbeInUse,
    blind_spots: Vec<BlindSpotEntry>,
    missing_features: Vec<MissingFeature>,
    agent: Option<AgentStatus>,
}

pub fn run(args: Args) -> Outcome {
    let in_effect = InEffect::load(&args.scan.config)?;
    let (analysis, tensor_growth, mount_growth) = scan(args.scan.monitor(&in_effect)?)?;
    let here = Evidence { settings: args.place.settings(), host: read_host(), ..Evidence::default() };
    let agent = client::agent_status();
    let has_bpf = agent
        .as_ref()
        .map_or(analysis.snapshot.probe.kind == ProbeKind::Bpf, |agent| agent.probe == ProbeKind::Bpf.as_str());
    let missing_features = host::missing_features(has_bpf, gc::refusal_means_held());
    let limit_statuses = client::limit_statuses().unwrap_or_default();
    let check = HealthCheck {
        analysis: &analysis,
        here: &here,
        own_pid: std::process::id(),
        tensor_growth: &tensor_growth,
        mount_growth: &mount_growth,
        limit_statuses: &limit_statuses,
    };
    let mut findings = check.findings();
    let privilege = Capabilities::own().missing(&in_effect.config.gc);
    let privilege =
        privilege.map(|missing| MissingPrivilege { problem: missing.problem(), command: missing.command() });
    let (gc_mode, relief_mode) = (in_effect.config.gc.mode, in_effect.config.relief.mode);
    findings.extend(diagnosis::check_agent(agent.as_ref(), gc_mode, relief_mode, privilege, &missing_features));
    let (probe, blind_spots) = (analysis.snapshot.probe.clone(), blind_spots::blind_spots(&analysis.snapshot));
    let report = DoctorReport { findings, probe, blind_spots, missing_features, agent };
    if args.json.json {
        output::print_json(&report)?;
    } else {
        let mut out = output::styled_stdout();
        write(&mut out, &report, &here.host, &analysis)?;
        out.flush()?;
    }
    let critical = report.findings.iter().any(|finding| finding.severity == Severity::Critical);
    Ok(if critical { EXIT_CRITICAL_FINDING.into() } else { ExitCode::SUCCESS })
}

fn read_host() -> HostFacts {
    let facts = host::read();
    // logind's RemoveIPC does not apply to root, but root runs the check on behalf of the node's users.
    if facts.is_root { HostFacts { remove_ipc: host::remove_ipc(), ..facts } } else { facts }
}

/// Scans once, and a few more times if a process may be accumulating tensors or a mount may be filling.
fn scan(mut monitor: Monitor) -> Result<(Analysis, TensorGrowth, MountGrowth), Failure> {
    let (mut tensors, mut mounts) = (TensorGrowth::default(), MountGrowth::default());
    loop {
        let analysis = monitor.scan().map_err(Failure::failed)?;
        tensors.observe(&analysis.snapshot);
        mounts.observe(&analysis.snapshot, |id| ProcessFolder::open_exactly(id).ok()?.bytes_written_to_memory());
        if !tensors.needs_another_reading() && !mounts.needs_another_reading() {
            return Ok((ScanFlags::apply_agent_history(&mut monitor, analysis), tensors, mounts));
        }
        std::thread::sleep(TensorGrowth::READ_INTERVAL);
    }
}

/// The first line is the worst finding, which a scheduler can use as the reason for draining the node.
fn write(out: &mut impl Write, report: &DoctorReport, host: &HostFacts, analysis: &Analysis) -> io::Result<()> {
    let width = findings::width_of(&io::stdout());
    for finding in &report.findings {
        findings::write_risk(out, finding, FIXES_SHOWN, width)?;
        writeln!(out)?;
    }
    writeln!(out, "{HEADING}{}{HEADING:#}", summary(&report.findings))?;
    let mut row = |title: &str, value: &str| findings::write_prose(out, &format!("  {title:<14}"), value, width);
    row("A job gets", &what_a_job_gets(host))?;
    row("Probe", &format!("{}: {}", report.probe.kind.as_str(), report.probe.reason))?;
    for (spot, count) in analysis.snapshot.blind_spots.iter() {
        row("Not visible", &spot.describe(count))?;
    }
    for missing in &report.missing_features {
        row("Kernel lacks", &format!("{} ({}): {}", missing.feature, missing.needs, missing.cost))?;
    }
    let absent = if client::is_agent_silent() { "does not answer" } else { "not running" };
    let Some(agent) = &report.agent else {
        return row("Agent", &format!("{absent}, so there are no forecasts or incidents"));
    };
    let has_same_probe = agent.probe == report.probe.kind.as_str() && *agent.probe_reason == *report.probe.reason;
    let probe = match has_same_probe {
        true => "with the same probe".into(),
        false => format!("through {}: {}", agent.probe, agent.probe_reason),
    };
    row("Agent", &format!("{}, gc.mode {}, {probe}", agent.version, agent.gc_mode))?;
    if !agent.missing_hooks.is_empty() {
        let limits = limits_of_hooks(&agent.missing_hooks);
        row(
            "",
            &format!("the agent lacks BPF hooks, so between two readings it can miss a hit of these limits: {limits}"),
        )?;
    }
    let own_spots = Vec::from_iter(analysis.snapshot.blind_spots.iter().map(|(spot, count)| spot.describe(count)));
    let mut other_spots = agent.blind_spots.iter().filter(|spot| !own_spots.contains(spot));
    other_spots.try_for_each(|spot| row("", &format!("not visible to the agent: {spot}")))
}

/// The limits that these hooks watch. The hooks of one limit are next to each other.
fn limits_of_hooks(hooks: &[String]) -> String {
    let mut limits = Vec::from_iter(hooks.iter().map(|hook| match hook.as_str() {
        "descriptor" => "a process's open files",
        "open_file" => "the node's open files",
        "mapping" | "mapping_split" => "mappings",
        "tmpfs_write" | "tmpfs_fault" | "tmpfs_fallocate" => "a mount's size",
        "tmpfs_inode" => "a mount's inodes",
        "oom_kill" => "memory",
        unknown => unknown,
    }));
    limits.dedup();
    limits.join(", ")
}

fn summary(findings: &[Finding]) -> String {
    let count = |severity| findings.iter().filter(|finding| finding.severity == severity).count() as u64;
    match (count(Severity::Critical), count(Severity::Warning)) {
        (0, 0) => "All clear.".into(),
        (0, warnings) => format!("Nothing critical; {}.", text::counted(warnings, "warning")),
        (critical, warnings) => format!("{critical} critical; {}.", text::counted(warnings, "warning")),
    }
}

fn what_a_job_gets(host: &HostFacts) -> String {
    let parts = [
        host.usage.shm_bytes.map(|mount| format!("{} free in /dev/shm", text::bytes(mount.free()))),
        host.usage.shm_quota.map(|quota| format!("{} left of this user's quota there", text::bytes(quota.free()))),
        host.usage.memory_ceiling().map(|bytes| format!("{} of memory", text::bytes(bytes))),
        host.limits.fds.map(|limit| text::counted(limit, "open file")),
        host.limits.mappings.map(|limit| text::counted(limit, "mapping")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn hooks_are_named_by_their_limits_and_each_limit_once() {
        let hooks = ["mapping", "mapping_split", "tmpfs_write", "tmpfs_fault", "oom_kill"].map(String::from);
        assert_eq!(super::limits_of_hooks(&hooks), "mappings, a mount's size, memory");
    }
}
