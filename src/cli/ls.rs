//! `shmwarden ls`: lists segments.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::blind_spots::{self, BlindSpotEntry};
use super::failure::Outcome;
use super::filters::{SegmentFilter, allows};
use super::options::{JsonFlag, RowFlags, ScanFlags};
use super::output::{self, Streamed, WARNING};
use super::segment_entry::SegmentEntry;
use super::table::{Cell, Column, Table};
use crate::analysis::Analysis;
use crate::analysis::verdicts::{Judgement, Verdict};
use crate::config::Glob;
use crate::model::{Kind, Pid, Segment};
use crate::text;

/// List segments with their holders and verdicts, including segments that /bin/ls cannot show
#[derive(clap::Args)]
pub struct Args {
    /// Only names that match, such as 'torch_*'
    #[arg(value_name = "PATTERN")]
    names: Vec<Glob>,
    #[command(flatten)]
    filter: SegmentFilter,
    /// Only segments that this process holds
    #[arg(long, short, value_delimiter = ',')]
    pid: Vec<Pid>,
    /// Only segments of this kind
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    kind: Vec<Kind>,
    /// Only segments with this verdict
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    verdict: Vec<Verdict>,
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
    /// Most allocated bytes first
    #[default]
    Size,
    /// Oldest first
    Age,
    /// Most holders first
    Holders,
    /// By name
    Name,
}

type Row<'a> = (&'a Segment, &'a Judgement);

#[derive(Serialize)]
struct Listing<S> {
    segments: S,
    blind_spots: Vec<BlindSpotEntry>,
}

pub fn run(args: Args) -> Outcome {
    let analysis = args.scan.scan()?;
    args.filter.check(&analysis.inventory.catalogue)?;
    let mut rows: Vec<Row> = analysis.segments().filter(|&row| args.wants(row, &analysis)).collect();
    rows.sort_unstable_by_key(|(segment, _)| (&segment.name, segment.id));
    match args.sort {
        Order::Size => rows.sort_by_key(|(segment, _)| Reverse(segment.known_bytes())),
        Order::Age => rows.sort_by_key(|(segment, _)| (segment.facts.is_none(), segment.facts.map(|facts| facts.born))),
        Order::Holders => rows.sort_by_key(|(segment, _)| Reverse(segment.holders.len())),
        Order::Name => {}
    }
    if args.json.json {
        let segments =
            Streamed(rows.iter().map(|(segment, judgement)| SegmentEntry::new(segment, judgement, &analysis)));
        output::print_json(&Listing { segments, blind_spots: blind_spots::blind_spots(&analysis.snapshot) })?;
    } else {
        print(&rows, &args, &analysis)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn wants(&self, (segment, judgement): Row, analysis: &Analysis) -> bool {
        let holders = analysis.snapshot.inventory.holders_of(segment);
        // `--workload` matches the workload of any holder, or the segment's last known workload.
        let workloads = holders.clone().map(|holder| Some(&*holder.workload));
        let mut workloads = workloads.chain([judgement.workload.as_deref()]);
        workloads.any(|workload| {
            self.filter.allows(segment.id.device, judgement.producer, segment.uid(), workload, analysis)
        }) && allows(&self.names, |name| name.matches(&segment.name.text()))
            && allows(&self.pid, |&pid| holders.clone().any(|holder| holder.id.pid == pid))
            && allows(&self.kind, |&kind| kind == segment.kind)
            && allows(&self.verdict, |&verdict| verdict == judgement.verdict())
    }
}

fn print(rows: &[Row], args: &Args, analysis: &Analysis) -> io::Result<()> {
    use Column::{Left, Right};
    let mut table = Table::new([
        Left("NAME"),
        Left("MOUNT"),
        Left("KIND"),
        Left("PRODUCER"),
        Right("ALLOCATED"),
        Right("SIZE"),
        Left("USER"),
        Right("AGE"),
        Left("VERDICT"),
        Left("REASON"),
    ]);
    for (segment, judgement) in rows.iter().take(args.rows.max_rows()) {
        let entry = SegmentEntry::new(segment, judgement, analysis);
        let verdict = Cell::from(entry.verdict.as_str());
        table.push([
            entry.name.into(),
            Cell::optional(entry.mount),
            entry.kind.as_str().into(),
            entry.producer.into(),
            Cell::known(entry.allocated_bytes, text::bytes),
            Cell::known(entry.size_bytes, text::bytes),
            Cell::known(entry.user, |user| user.to_string()),
            Cell::known(entry.age_seconds.map(Duration::from_secs), text::duration),
            if entry.verdict == Verdict::Orphan { verdict.styled(WARNING) } else { verdict },
            entry.reason.into(),
        ]);
    }
    let mut out = output::styled_stdout();
    match (rows.len() as u64, analysis.snapshot.inventory.segments.len() as u64) {
        (0, 0) => writeln!(out, "No segments.")?,
        (0, all) => writeln!(out, "No segment matches ({} in total).", text::number(all))?,
        (count, _) => {
            table.write_truncated(&mut out, rows.len(), "--all")?;
            let bytes = rows.iter().map(|(segment, _)| segment.known_bytes()).sum();
            writeln!(out, "{}, {} allocated.", text::counted(count, "segment"), text::bytes(bytes))?;
        }
    }
    output::write_lines(&mut out, args.filter.hints(&analysis.snapshot))?;
    blind_spots::write(&mut out, &analysis.snapshot)?;
    out.flush()
}
