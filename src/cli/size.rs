//! `shmwarden size`: computes the /dev/shm that DataLoaders need, or the workers that fit.

mod shape;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::value_parser;
use serde::Serialize;
use shape::{ElementType, Shape};

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::{ConfigFlag, JsonFlag};
use super::output::{self, HEADING};
use crate::diagnosis::sizing::{self, Bound, FreeResources, Loaders};
use crate::diagnosis::{Evidence, Fix, FixContext};
use crate::model::{HostFacts, Usage};
use crate::probe::host;
use crate::text;

/// Far above any real count, and low enough that the product of two counts cannot overflow.
const MAX_COUNT: u64 = 1_000_000;

/// Calculate how large a /dev/shm a DataLoader needs, or how many workers fit
///
/// The peak is ranks x loaders x (workers x prefetch + 2) x batch bytes. With neither --workers nor
/// --shm-size, the result is the number of workers that suits this machine's limits and CPUs.
#[derive(clap::Args)]
pub struct Args {
    /// The shape of one batch, such as 32x3x224x224. Join the shapes of several tensors with +
    #[arg(value_parser = Shape::parse, required_unless_present = "batch_bytes", conflicts_with = "batch_bytes")]
    shape: Option<Shape>,
    /// The type of the shape's elements
    #[arg(long, value_enum, default_value = "float32")]
    dtype: ElementType,
    /// In place of a shape: the size of all tensors in one batch, such as 147MiB
    #[arg(long, value_name = "SIZE", value_parser = batch)]
    batch_bytes: Option<Batch>,
    /// Each loader's num_workers
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=MAX_COUNT))]
    workers: Option<u64>,
    /// The /dev/shm to fit into [default: what is free in this machine's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    shm_size: Option<Size>,
    /// Each loader's prefetch_factor
    #[arg(long, value_name = "N", default_value_t = sizing::DEFAULT_PREFETCH, value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
    prefetch: u64,
    /// Training processes that share the /dev/shm, usually the GPUs of one node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
    ranks: u64,
    /// Loaders that each rank has active at once, such as training and validation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
    loaders: u64,
    /// Separate tensors in one batch, each of which needs a file descriptor
    #[arg(long, value_name = "N", default_value_t = sizing::DEFAULT_PREFETCH, value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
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

    fn batch_size(&self) -> Size {
        let of_shape = |shape: Shape| Size { bytes: shape.bytes(self.dtype), has_unit: true };
        match self.batch_bytes.or(self.shape.map(Batch::Shape)).expect("clap requires one of the two") {
            Batch::Size(size) => size,
            Batch::Shape(shape) => of_shape(shape),
        }
    }

    fn warn_of_missing_units(&self) {
        for (flag, size, plausible, unit) in
            [("--batch-bytes", Some(self.batch_size()), 4096, "MiB"), ("--shm-size", self.shm_size, 1 << 20, "GiB")]
        {
            if let Some(Size { bytes, .. }) = size.filter(|size| !size.has_unit && (1..plausible).contains(&size.bytes))
            {
                let _ = writeln!(
                    io::stderr(),
                    "shmwarden: {flag} {bytes} is in bytes. For a larger size, add a unit, such as {bytes}{unit}."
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

#[derive(Clone, Copy)]
enum Batch {
    Size(Size),
    Shape(Shape),
}

fn batch(text: &str) -> Result<Batch, String> {
    if text.contains(['x', 'X', '×', '*']) {
        return Shape::parse(text).map(Batch::Shape);
    }
    Some(size(text)?).filter(|size| size.bytes > 0).map(Batch::Size).ok_or("a batch cannot be empty".into())
}

#[derive(Serialize)]
struct Answer {
    /// The peak with `workers`.
    shm_bytes: u64,
    workers: u64,
    /// `shm_bytes` plus a quarter, rounded up.
    recommended_shm_bytes: u64,
    available_shm_bytes: Option<u64>,
    /// Whether the workers fit within the limits. False if not even one worker fits.
    fits: Option<bool>,
    /// The limit that is too low.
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
    args.config.load_or_default()?;
    args.warn_of_missing_units();
    let evidence = Evidence { settings: args.place.settings(), host: host::read(), ..Evidence::default() };
    let HostFacts { usage, limits, shm_is_missing, .. } = evidence.host;
    let free = FreeResources {
        shm_bytes: args.shm_bytes().or(usage.shm_bytes.map(Usage::free)).or(shm_is_missing.then_some(0)),
        memory_bytes: [usage.cgroup_memory, usage.node_memory].into_iter().flatten().map(Usage::free).min(),
        fds: limits.fds,
        cpus: std::thread::available_parallelism().ok().map(|cpus| cpus.get() as u64),
    };
    let loaders =
        Loaders { batch_bytes: args.batch_size().bytes, prefetch: args.prefetch, count: args.ranks * args.loaders };
    let answer = answer(&args, loaders, free, &evidence)?;
    if args.json.json {
        output::print_json(&answer)?;
    } else {
        let mut out = output::styled_stdout();
        write(&mut out, &args, loaders, free, &answer)?;
        out.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}

fn answer(args: &Args, loaders: Loaders, free: FreeResources, evidence: &Evidence) -> Result<Answer, Failure> {
    let bounds = free.workers(loaders, args.ranks, args.tensors);
    let workers = match (args.workers, args.shm_bytes()) {
        (Some(workers), _) => workers,
        // The size may be for another machine, so this machine's other limits are shown but not applied.
        (None, Some(bytes)) => loaders.workers_within(bytes),
        (None, None) => bounds.iter().map(|&(_, workers)| workers).min().unwrap_or(0),
    };
    let peak = |workers| loaders.peak_bytes(workers).filter(|&bytes| bytes < 1 << 62);
    let too_large = || Failure::usage("that is more than 4 EiB; check --batch-bytes and its unit");
    let shm_bytes = peak(workers).ok_or_else(too_large)?;
    // If no worker fits, advise the size for one worker.
    let wanted = peak(args.workers.unwrap_or(workers.max(1))).ok_or_else(too_large)?;
    let recommended_shm_bytes = sizing::shm_size_for_peak(wanted);
    let is_here = args.shm_size.is_none();
    // /dev/shm is stored in memory, so a larger mount does not help if the peak exceeds the memory limit.
    let memory = evidence.usage().memory_ceiling().filter(|&memory| is_here && wanted > memory);
    let allows_none = bounds.iter().find(|&&(_, allowed)| allowed == 0 && workers == 0 && args.workers.is_none());
    let short_of = match free.shm_bytes {
        _ if memory.is_some() => Some(Bound::Memory),
        Some(bytes) if wanted > bytes => Some(Bound::Shm),
        _ => allows_none.map(|&(bound, _)| bound),
    };
    let context = FixContext::new(evidence);
    let mut fixes = match short_of {
        Some(Bound::Shm) => {
            let others = evidence.usage().shm_bytes.filter(|_| is_here).map_or(0, |mount| mount.used);
            context.larger_shm(sizing::shm_size_for_peak(wanted.saturating_add(others)))
        }
        Some(Bound::Memory) => {
            let (wanted, size) = (text::bytes(wanted), sizing::flag_size(recommended_shm_bytes));
            vec![Fix::new(
                "more_memory",
                format!("Run the job where {wanted} of memory is free, with a /dev/shm of {size}"),
            )]
        }
        Some(Bound::OpenFds) => context.more_descriptors(),
        Some(Bound::Cpus) | None => Vec::new(),
    };
    if let Some(bound) = short_of {
        let bytes = [free.shm_bytes, free.memory_bytes.filter(|_| is_here)].into_iter().flatten().min();
        let fitting = Loaders { prefetch: 1, ..loaders }.workers_within(bytes.unwrap_or(0)).min(workers.max(1));
        fixes.push(unprivileged_fix(bound, fitting, fixes.is_empty()));
    }
    Ok(Answer {
        shm_bytes,
        workers,
        recommended_shm_bytes,
        available_shm_bytes: free.shm_bytes,
        fits: short_of.map(|_| false).or(free.shm_bytes.map(|_| true)),
        short_of,
        bounds: bounds.into_iter().map(|(limit, workers)| BoundEntry { limit, workers }).collect(),
        fixes,
    })
}

/// A fix for users who cannot change any limit. `workers` is how many fit with a prefetch of 1.
fn unprivileged_fix(short_of: Bound, workers: u64, is_first: bool) -> Fix {
    let lead = if is_first { "The limit cannot be raised where the job runs, so" } else { "Or" };
    match (short_of, workers) {
        (Bound::OpenFds, _) => {
            Fix::new("fewer_tensors", format!("{lead} stack each batch into fewer tensors, or use num_workers=0"))
        }
        (_, 0) => Fix::new(
            "smaller_batches",
            format!("{lead} make batches smaller, return NumPy arrays from collate_fn, or use num_workers=0"),
        ),
        _ => Fix::new("fewer_workers", format!("{lead} use num_workers={workers}, prefetch_factor=1")),
    }
}

fn write(out: &mut impl Write, args: &Args, loaders: Loaders, free: FreeResources, answer: &Answer) -> io::Result<()> {
    let width = findings::width_of(&io::stdout());
    let workers = text::counted(answer.workers, "worker");
    let each = if loaders.count > 1 { " for each loader" } else { "" };
    let peak = text::bytes(answer.shm_bytes);
    let headline = match (args.workers, answer.workers) {
        (Some(0), _) => "Without workers, a DataLoader uses no shared memory.".into(),
        (Some(_), _) => format!("With {workers}{each}, the peak in /dev/shm is {peak}."),
        (None, 0) if answer.short_of == Some(Bound::OpenFds) => {
            let tensors = Loaders { batch_bytes: args.tensors, count: args.loaders, ..loaders }.peak_bytes(1);
            format!("No worker fits: one worker keeps {} files open.", text::number(tensors.unwrap_or(u64::MAX)))
        }
        (None, 0) => {
            format!("No worker fits: one worker needs {}.", text::bytes(loaders.peak_bytes(1).unwrap_or(u64::MAX)))
        }
        (None, _) => format!("Use at most {workers}{each}. The peak in /dev/shm is then {peak}."),
    };
    writeln!(out, "{HEADING}{headline}{HEADING:#}")?;
    if answer.workers > 0 {
        let times =
            if loaders.count > 1 { format!("{} x ", text::counted(loaders.count, "loader")) } else { String::new() };
        let batch = text::bytes(loaders.batch_bytes);
        writeln!(out, "  {times}({workers} x {} prefetched + 2 in the loop) x {batch}", loaders.prefetch)?;
        let size = sizing::flag_size(answer.recommended_shm_bytes);
        let advice = match args.shm_bytes() {
            Some(given) if (answer.shm_bytes..answer.recommended_shm_bytes).contains(&given) => {
                format!("That leaves no room to spare. For a margin, use a /dev/shm of {size}.")
            }
            _ => format!("With room to spare, that is a /dev/shm of {size}."),
        };
        findings::write_prose(out, "  ", &format!("{advice} Batches that the loop keeps are extra."), width)?;
    }
    let column = answer.bounds.iter().map(|bound| text::number(bound.workers).len()).fold(7, usize::max);
    writeln!(out, "\n{HEADING}The most workers{each}{HEADING:#}")?;
    for BoundEntry { limit, workers } in &answer.bounds {
        let bytes = |bytes: Option<u64>| text::bytes(bytes.unwrap_or(0));
        let why = match limit {
            Bound::Shm if args.shm_bytes().is_some() => format!("in a /dev/shm of {}", bytes(free.shm_bytes)),
            Bound::Shm => format!("in the {} free in /dev/shm here", bytes(free.shm_bytes)),
            Bound::Memory => format!("in the {} of memory free here, counting only batches", bytes(free.memory_bytes)),
            Bound::OpenFds => format!("within the limit of {} open files here", text::number(free.fds.unwrap_or(0))),
            Bound::Cpus => {
                format!("on the {} here, keeping one for each rank", text::counted(free.cpus.unwrap_or(0), "CPU"))
            }
        };
        writeln!(out, "  {:>column$}  {why}", text::number(*workers))?;
    }
    let problem = match answer.short_of {
        Some(Bound::Shm) => "/dev/shm is too small for that",
        Some(Bound::Memory) => "There is too little memory here for that, even with a larger /dev/shm",
        Some(Bound::OpenFds) => "The limit on open files is too low for that",
        Some(Bound::Cpus) | None => return Ok(()),
    };
    writeln!(out, "\n{HEADING}{problem}{HEADING:#}")?;
    findings::write_fixes(out, &answer.fixes, width)
}
