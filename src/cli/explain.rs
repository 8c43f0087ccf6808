use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::ExitCode;

use rustix::fs::FileType;

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::{JsonFlag, ScanFlags};
use super::output;
use crate::agent::client;
use crate::config::{Config, Glob};
use crate::diagnosis::{self, JobLocation, Log, LogOrigin, Measured, machine};
use crate::model::WallTime;
use crate::{incidents, paths, probe};

const RECOGNISED_NOTHING: u8 = 3;

/// Say why a job failed, from its error or its whole log, and what fixes it
///
/// Run it where the job ran, and it checks each possible cause against the machine, the
/// processes that still run and the agent's incidents. It ends with status 3 when it recognises no cause.
#[derive(clap::Args)]
pub struct Args {
    /// The log, which may be gzipped [default: standard input]
    file: Option<PathBuf>,
    /// Use the text alone, as for a log from another machine
    #[arg(long)]
    offline: bool,
    /// The workload that wrote the log, as `incidents` names it [default: where this command runs]
    #[arg(long, short, value_name = "NAME", conflicts_with = "offline")]
    workload: Option<Glob>,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

pub fn run(args: Args) -> Outcome {
    let config = args.scan.config.load_if_given()?;
    let Input { log, origin, cut_short } = read(&args)?;
    let mut measured = if args.offline { Measured::default() } else { measure(&log, origin, &args, &config)? };
    args.place.apply(&mut measured);
    let mut diagnosis = diagnosis::diagnose(&log, &measured);
    diagnosis.notes.extend(cut_short);
    if diagnosis.findings.is_empty() {
        diagnosis.notes.push(match log.has_text {
            true => "shmwarden does not know the cause: nothing in this text is an error of shared memory, or of a \
                     limit near it, that it recognises. To have the job measured as it fails: shmwarden run -- COMMAND"
                .into(),
            false => "The input is empty. If it comes from a pipe, add 2>&1 to the job's command.".into(),
        });
    }
    if args.json.json {
        output::print_json(&diagnosis)?;
    } else {
        let mut out = output::styled_stdout();
        findings::write_diagnosis(&mut out, &diagnosis, findings::width_of(&io::stdout()))?;
        out.flush()?;
    }
    Ok(if diagnosis.findings.is_empty() { RECOGNISED_NOTHING.into() } else { ExitCode::SUCCESS })
}

fn measure(log: &Log, origin: LogOrigin, args: &Args, config: &Config) -> Result<Measured, Failure> {
    let mut measured = Measured { gc_min_age: Some(config.gc.min_age.0), ..machine::measure(log) };
    if log.sightings.is_empty() {
        return Ok(measured);
    }
    measured.files.iter_mut().for_each(|file| file.too_young = file.born > origin.last_written);
    // Without /proc, the text and the rest of the machine still say much.
    let snapshot = args.scan.monitor_with(config)?.scanner.scan().unwrap_or_default();
    measured.add_live_processes(log, &snapshot);
    let location = JobLocation {
        named: args.workload.as_ref(),
        snapshot: &snapshot,
        own: snapshot.process_with_pid(std::process::id()),
        shm: measured.shm_device.and_then(|device| snapshot.mount(device)),
    };
    let left_on_disk = || incidents::load(&paths::state_folder(), incidents::KEEP).incidents.into();
    measured.add_incidents(&client::incidents().unwrap_or_else(left_on_disk), log, origin, location);
    Ok(measured)
}

struct Input {
    log: Log,
    origin: LogOrigin,
    /// A note if only part could be read, as with a gzip file that a kill cut short.
    cut_short: Option<String>,
}

fn read(args: &Args) -> Result<Input, Failure> {
    let path = args.file.as_ref().filter(|path| path.as_os_str() != "-");
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let ((log, outcome), origin) = match path {
        Some(path) => {
            let file = File::open(path).map_err(|error| {
                let is_pasted = name.contains(' ') && !path.exists();
                let hint = if is_pasted { "\nTo explain a text, paste it into: shmwarden explain" } else { "" };
                Failure::failed(format!("cannot open {name}: {error}{hint}"))
            })?;
            (diagnosis::read(&file), origin_of(file.as_fd()))
        }
        None => {
            if io::stdin().is_terminal() {
                let _ = writeln!(io::stderr(), "Paste the error, then press Enter and Ctrl-D.");
            }
            (diagnosis::read(io::stdin().lock()), origin_of(io::stdin().as_fd()))
        }
    };
    let cut_short = match outcome {
        Ok(()) => None,
        Err(error) if log.has_text => Some(format!("Only part of {name} could be read: {error}.")),
        Err(error) => return Err(Failure::failed(format!("cannot read {name}: {error}"))),
    };
    Ok(Input { log, origin, cut_short })
}

fn origin_of(input: BorrowedFd) -> LogOrigin {
    match rustix::fs::fstat(input).ok().filter(|status| FileType::from_raw_mode(status.st_mode).is_file()) {
        // A second later, since some file systems round down.
        Some(file) => LogOrigin { owner: file.st_uid, last_written: WallTime::new(file.st_mtime.saturating_add(1), 0) },
        None => LogOrigin { owner: rustix::process::geteuid().as_raw(), last_written: probe::now().wall },
    }
}
