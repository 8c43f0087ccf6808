//! `shmwarden ps`: lists processes with their limits.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use serde::Serialize;

use super::blind_spots::{self, BlindSpotEntry};
use super::failure::Outcome;
use super::filters::{OwnerFilter, allows};
use super::options::{JsonFlag, RowFlags, ScanFlags};
use super::output;
use super::table::{Cell, Column, Table};
use crate::analysis::Analysis;
use crate::config::Glob;
use crate::model::{Pid, Process, Uid, Usage, WorkloadKind};
use crate::text;

/// List processes with their shared memory and their use of each limit
///
/// ALONE is the memory that no other process holds. Ending the process frees it, except for named files.
#[derive(clap::Args)]
pub struct Args {
    /// Only commands that match, such as 'python*'
    #[arg(value_name = "PATTERN")]
    commands: Vec<Glob>,
    #[command(flatten)]
    filter: OwnerFilter,
    /// Only this process
    #[arg(long, short, value_delimiter = ',')]
    pid: Vec<Pid>,
    /// The order of the rows
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    sort: Order,
    #[command(flatten)]
    rows: RowFlags,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Order {
    /// Processes past half of a limit first, then by shared memory
    #[default]
    Risk,
    /// Most shared memory first
    Shm,
    /// Most file descriptors first
    Fds,
    /// Most mappings first
    Mappings,
    /// By pid
    Pid,
}

#[derive(Serialize)]
struct Listing<'a> {
    processes: &'a [Entry<'a>],
    blind_spots: Vec<BlindSpotEntry>,
}

#[derive(Serialize)]
struct Entry<'a> {
    pid: Pid,
    command: &'a str,
    uid: Uid,
    user: Arc<str>,
    workload: &'a str,
    workload_kind: WorkloadKind,
    mappings: Option<u64>,
    mappings_limit: Option<u64>,
    open_fds: Option<u64>,
    open_fds_limit: Option<u64>,
    shm_mappings: Option<u32>,
    shm_fds: Option<u32>,
    shm_segments: Option<u64>,
    shm_bytes: Option<u64>,
    shm_exclusive_bytes: Option<u64>,
    /// Segments of unknown size, which the byte counts do not include.
    unsized_segments: Option<u64>,
    #[serde(skip)]
    fd_usage: Option<Usage>,
    #[serde(skip)]
    nearest_limit_ratio: f64,
}

pub fn run(args: Args) -> Outcome {
    let analysis = args.scan.scan()?;
    let wanted = analysis.snapshot.processes.iter().filter(|process| args.wants(process));
    let mut entries: Vec<_> = wanted.map(|process| Entry::new(process, &analysis)).collect();
    entries.sort_by_key(|entry| {
        let percent = (entry.nearest_limit_ratio * 100.0) as u64;
        Reverse(match args.sort {
            Order::Risk => [Some(percent).filter(|&percent| percent >= 50), entry.shm_bytes, Some(percent)],
            Order::Shm => [entry.shm_bytes, entry.shm_segments, None],
            Order::Fds => [entry.open_fds, None, None],
            Order::Mappings => [entry.mappings, None, None],
            Order::Pid => [None; 3],
        })
    });
    if args.json.json {
        output::print_json(&Listing {
            processes: &entries,
            blind_spots: blind_spots::blind_spots(&analysis.snapshot),
        })?;
    } else {
        print(&entries, args.rows.max_rows(), &analysis)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn wants(&self, process: &Process) -> bool {
        self.filter.allows(Some(process.uid), Some(&process.workload))
            && allows(&self.commands, |command| command.matches(&process.command))
            && allows(&self.pid, |&pid| pid == process.id.pid)
    }
}

impl<'a> Entry<'a> {
    fn new(process: &'a Process, analysis: &Analysis) -> Self {
        let snapshot = &analysis.snapshot;
        let (share, holder) = (analysis.share_of_process(process.id), snapshot.inventory.holder(process.id));
        let sized = share.filter(|share| share.segments == 0 || share.unsized_segments < share.segments);
        Self {
            pid: process.id.pid,
            command: &process.command,
            uid: process.uid,
            user: snapshot.user(process.uid),
            workload: &process.workload.name,
            workload_kind: process.workload.kind,
            mappings: process.mappings,
            mappings_limit: snapshot.node.max_map_count,
            open_fds: process.open_fds,
            open_fds_limit: process.open_fds_limit,
            shm_mappings: holder.map(|holder| holder.shm_mappings),
            shm_fds: holder.map(|holder| holder.shm_fds),
            shm_segments: share.map(|share| share.segments),
            shm_bytes: sized.map(|share| share.bytes),
            shm_exclusive_bytes: sized.map(|share| share.exclusive_bytes),
            unsized_segments: share.map(|share| share.unsized_segments),
            fd_usage: process.fd_usage(),
            nearest_limit_ratio: process.nearest_limit_ratio(snapshot.node.max_map_count),
        }
    }
}

fn print(entries: &[Entry], max_rows: usize, analysis: &Analysis) -> io::Result<()> {
    use Column::{Left, Right};
    let mut table = Table::new([
        Right("PID"),
        Left("COMMAND"),
        Left("USER"),
        Right("SHM"),
        Right("ALONE"),
        Right("SEGMENTS"),
        Right("FDS"),
        Right("OF LIMIT"),
        Right("MAPPINGS"),
        Right("OF LIMIT"),
        Left("WORKLOAD"),
    ]);
    for entry in entries.iter().take(max_rows) {
        let at_least = if entry.unsized_segments > Some(0) { ">" } else { "" };
        let bytes = |bytes| format!("{at_least}{}", text::bytes(bytes));
        table.push([
            entry.pid.to_string().into(),
            entry.command.into(),
            (&entry.user).into(),
            Cell::known(entry.shm_bytes, bytes),
            Cell::known(entry.shm_exclusive_bytes, bytes),
            Cell::known(entry.shm_segments, text::number),
            Cell::known(entry.open_fds, text::number),
            Cell::ratio(entry.fd_usage),
            Cell::known(entry.mappings, text::number),
            Cell::ratio(entry.mappings.zip(entry.mappings_limit).map(|(used, limit)| Usage { used, limit })),
            entry.workload.into(),
        ]);
    }
    let mut out = output::styled_stdout();
    match entries {
        [] => {
            writeln!(out, "No process matches ({} in total).", text::number(analysis.snapshot.processes.len() as u64))?
        }
        _ => table.write_truncated(&mut out, entries.len(), "--all")?,
    }
    blind_spots::write(&mut out, &analysis.snapshot)?;
    out.flush()
}
