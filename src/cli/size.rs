use std::io::{self, Write};
use std::process::ExitCode;

use clap::value_parser;
use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::{ConfigFlag, JsonFlag};
use super::output::{self, HEADING};
use crate::diagnosis::sizing::{self, Bound, FreeResources, Loaders};
use crate::diagnosis::{Case, Fix, Log, Measured, machine};
use crate::model::Usage;
use crate::text;

const MOST: u64 = 1_000_000;

/// Work out how large a /dev/shm a DataLoader needs, or how many workers fit
///
/// The peak is ranks x loaders x (workers x prefetch + 2) x batch bytes. With neither --workers nor
/// --shm-size, it gives the workers that suit this machine's limits and CPUs.
#[derive(clap::Args)]
pub struct Args {
    /// The size of all tensors in one batch: 256 x 3 x 224 x 224 in float32 is 147MiB
    #[arg(long, value_name = "SIZE", value_parser = batch_bytes)]
    batch_bytes: Size,
    /// Each loader's num_workers
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=MOST))]
    workers: Option<u64>,
    /// The /dev/shm to fit into [default: what is free in this machine's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    shm_size: Option<Size>,
    /// Each loader's prefetch_factor
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(1..=MOST))]
    prefetch: u64,
    /// Training processes that share the /dev/shm, usually the GPUs of one node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MOST))]
    ranks: u64,
    /// Loaders that each rank has active at once, such as training and validation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MOST))]
    loaders: u64,
    /// Separate tensors in one batch, each of which takes a file descriptor
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(1..=MOST))]
    tensors: u64,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    config: ConfigFlag,
}

impl Args {
    fn shm_bytes(&self) -> Option<u64> {
        self.shm_size.map(|size| size.bytes)
    }

    fn hint_at_units(&self) {
        for (flag, size, least, unit) in
            [("--batch-bytes", Some(self.batch_bytes), 4096, "MiB"), ("--shm-size", self.shm_size, 1 << 20, "GiB")]
        {
            if let Some(Size { bytes, .. }) = size.filter(|size| !size.has_unit && (1..least).contains(&size.bytes)) {
                let _ = writeln!(
                    io::stderr(),
                    "shmwarden: {flag} {bytes} is in bytes. For more, add a unit, such as {bytes}{unit}."
                );
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Size {
    bytes: u64,
    has_unit: bool,
}

fn size(text: &str) -> Result<Size, String> {
    Ok(Size { bytes: text::parse_bytes(text)?, has_unit: text.trim().ends_with(char::is_alphabetic) })
}

fn batch_bytes(text: &str) -> Result<Size, String> {
    Some(size(text)?).filter(|size| size.bytes > 0).ok_or("a batch cannot be empty".into())
}

#[derive(Serialize)]
struct Answer {
    /// The peak with `workers`.
    shm_bytes: u64,
    workers: u64,
    /// `shm_bytes` with room to spare.
    recommended_shm_bytes: u64,
    available_shm_bytes: Option<u64>,
    /// False also where not even one worker fits.
    fits: Option<bool>,
    /// The limit that is in the way.
    short_of: Option<Bound>,
    /// The most workers that each limit allows.
    bounds: Vec<BoundEntry>,
    fixes: Vec<Fix>,
}

#[derive(Serialize)]
struct BoundEntry {
    limit: Bound,
    workers: u64,
}

pub fn run(args: Args) -> Outcome {
    args.config.load_if_given()?;
    args.hint_at_units();
    let mut measured = machine::measure(&Log::default());
    args.place.apply(&mut measured);
    let room = FreeResources {
        shm_bytes: args.shm_bytes().or(measured.shm_bytes.map(Usage::free)).or(measured.shm_is_missing.then_some(0)),
        memory_bytes: [measured.memory, measured.node_memory].into_iter().flatten().map(Usage::free).min(),
        fds: measured.limits.fds,
        cpus: std::thread::available_parallelism().ok().map(|cpus| cpus.get() as u64),
    };
    let loaders =
        Loaders { batch_bytes: args.batch_bytes.bytes, prefetch: args.prefetch, count: args.ranks * args.loaders };
    let answer = answer(&args, loaders, room, &measured)?;
    if args.json.json {
        output::print_json(&answer)?;
    } else {
        let mut out = output::styled_stdout();
        write(&mut out, &args, loaders, room, &answer)?;
        out.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}

fn answer(args: &Args, loaders: Loaders, room: FreeResources, measured: &Measured) -> Result<Answer, Failure> {
    let bounds = room.workers(loaders, args.ranks, args.tensors);
    let workers = match (args.workers, args.shm_bytes()) {
        (Some(workers), _) => workers,
        // The size may be another machine's, so this one's other limits only advise.
        (None, Some(bytes)) => loaders.workers_within(bytes),
        (None, None) => bounds.iter().map(|&(_, workers)| workers).min().unwrap_or(0),
    };
    let peak = |workers| loaders.peak_bytes(workers).filter(|&bytes| bytes < 1 << 62);
    let too_large = || Failure::usage("that is more than 4 EiB; check --batch-bytes and its unit");
    let shm_bytes = peak(workers).ok_or_else(too_large)?;
    // Where nothing fits, say what the least would take.
    let wanted = peak(args.workers.unwrap_or(workers.max(1))).ok_or_else(too_large)?;
    let recommended_shm_bytes = sizing::shm_size_for_peak(wanted);
    let is_here = args.shm_size.is_none();
    // /dev/shm is memory, so no size of it holds more than there is.
    let memory = measured.memory_ceiling().filter(|&memory| is_here && wanted > memory);
    let allows_none = bounds.iter().find(|&&(_, most)| most == 0 && workers == 0 && args.workers.is_none());
    let short_of = match room.shm_bytes {
        _ if memory.is_some() => Some(Bound::Memory),
        Some(free) if wanted > free => Some(Bound::Shm),
        _ => allows_none.map(|&(bound, _)| bound),
    };
    let case = Case::new(measured);
    let mut fixes = match short_of {
        Some(Bound::Shm) => {
            let others = measured.shm_bytes.filter(|_| is_here).map_or(0, |mount| mount.used);
            case.larger_shm(sizing::shm_size_for_peak(wanted.saturating_add(others)))
        }
        Some(Bound::Memory) => {
            let (wanted, size) = (text::bytes(wanted), sizing::flag_size(recommended_shm_bytes));
            vec![Fix::advice(
                "more_memory",
                format!("Run it where {wanted} of memory is to spare, with a /dev/shm of {size}"),
            )]
        }
        Some(Bound::OpenFds) => case.more_descriptors(),
        Some(Bound::Cpus) | None => Vec::new(),
    };
    if let Some(bound) = short_of {
        let bytes = [room.shm_bytes, room.memory_bytes.filter(|_| is_here)].into_iter().flatten().min();
        let fitting = Loaders { prefetch: 1, ..loaders }.workers_within(bytes.unwrap_or(0)).min(workers.max(1));
        fixes.push(way_out(bound, fitting, fixes.is_empty()));
    }
    Ok(Answer {
        shm_bytes,
        workers,
        recommended_shm_bytes,
        available_shm_bytes: room.shm_bytes,
        fits: short_of.map(|_| false).or(room.shm_bytes.map(|_| true)),
        short_of,
        bounds: bounds.into_iter().map(|(limit, workers)| BoundEntry { limit, workers }).collect(),
        fixes,
    })
}

/// For those who can change no limit. `workers` is how many fit with the least prefetch.
fn way_out(short_of: Bound, workers: u64, is_first: bool) -> Fix {
    let lead = if is_first { "No limit can be raised there, so" } else { "Or" };
    match (short_of, workers) {
        (Bound::OpenFds, _) => {
            Fix::advice("fewer_tensors", format!("{lead} stack each batch into fewer tensors, or use num_workers=0"))
        }
        (_, 0) => Fix::advice(
            "smaller_batches",
            format!("{lead} make batches smaller, return NumPy arrays from collate_fn, or use num_workers=0"),
        ),
        _ => Fix::advice("fewer_workers", format!("{lead} use num_workers={workers}, prefetch_factor=1")),
    }
}

fn write(out: &mut impl Write, args: &Args, loaders: Loaders, room: FreeResources, answer: &Answer) -> io::Result<()> {
    let width = findings::width_of(&io::stdout());
    let workers = text::counted(answer.workers, "worker");
    let each = if loaders.count > 1 { " for each loader" } else { "" };
    let peak = text::bytes(answer.shm_bytes);
    let headline = match (args.workers, answer.workers) {
        (Some(0), _) => "Without workers, a DataLoader uses no shared memory.".into(),
        (Some(_), _) => format!("With {workers}{each}, the peak in /dev/shm is {peak}."),
        (None, 0) if answer.short_of == Some(Bound::OpenFds) => {
            let tensors = Loaders { batch_bytes: args.tensors, count: args.loaders, ..loaders }.peak_bytes(1);
            format!("No worker fits: one keeps {} files open.", text::number(tensors.unwrap_or(u64::MAX)))
        }
        (None, 0) => format!("No worker fits: one takes {}.", text::bytes(loaders.peak_bytes(1).unwrap_or(u64::MAX))),
        (None, _) => format!("Use at most {workers}{each}. The peak in /dev/shm is then {peak}."),
    };
    writeln!(out, "{HEADING}{headline}{HEADING:#}")?;
    if answer.workers > 0 {
        let times =
            if loaders.count > 1 { format!("{} x ", text::counted(loaders.count, "loader")) } else { String::new() };
        let batch = text::bytes(loaders.batch_bytes);
        writeln!(out, "  {times}({workers} x {} prefetched + 2 in the loop) x {batch}", loaders.prefetch)?;
    }
    if answer.workers > 0 {
        let size = sizing::flag_size(answer.recommended_shm_bytes);
        let room = match args.shm_bytes() {
            Some(given) if (answer.shm_bytes..answer.recommended_shm_bytes).contains(&given) => {
                format!("That leaves no room to spare, which takes a /dev/shm of {size}.")
            }
            _ => format!("With room to spare, that is a /dev/shm of {size}."),
        };
        findings::write_prose(out, "  ", &format!("{room} Batches that the loop keeps are extra."), width)?;
    }
    let column = answer.bounds.iter().map(|bound| text::number(bound.workers).len()).fold(7, usize::max);
    writeln!(out, "\n{HEADING}The most workers{each}{HEADING:#}")?;
    for BoundEntry { limit, workers } in &answer.bounds {
        let bytes = |bytes: Option<u64>| text::bytes(bytes.unwrap_or(0));
        let why = match limit {
            Bound::Shm if args.shm_bytes().is_some() => format!("in a /dev/shm of {}", bytes(room.shm_bytes)),
            Bound::Shm => format!("in the {} free in /dev/shm here", bytes(room.shm_bytes)),
            Bound::Memory => format!("in the {} of memory free here, counting only batches", bytes(room.memory_bytes)),
            Bound::OpenFds => format!("within the limit of {} open files here", text::number(room.fds.unwrap_or(0))),
            Bound::Cpus => {
                format!("on the {} here, keeping one for each rank", text::counted(room.cpus.unwrap_or(0), "CPU"))
            }
        };
        writeln!(out, "  {:>column$}  {why}", text::number(*workers))?;
    }
    let verdict = match answer.short_of {
        Some(Bound::Shm) => "/dev/shm is too small for that",
        Some(Bound::Memory) => "There is too little memory here for that, whatever the size of /dev/shm",
        Some(Bound::OpenFds) => "The limit on open files is too low for that",
        Some(Bound::Cpus) | None => return Ok(()),
    };
    writeln!(out, "\n{HEADING}{verdict}{HEADING:#}")?;
    findings::write_fixes(out, &answer.fixes, width)
}
