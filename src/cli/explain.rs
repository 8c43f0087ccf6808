//! `shmwarden explain`: reads a log, gathers evidence from this machine, and prints the diagnosis.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use rustix::fs::FileType;

use super::failure::{Failure, Outcome};
use super::findings::{self, AllFlag, PlaceFlag};
use super::options::{JsonFlag, ScanFlags};
use super::{output, removals};
use crate::agent::client;
use crate::config::{Config, Glob};
use crate::diagnosis::{self, Evidence, FileEvidence, JobGrowth, JobLocation, Log, LogOrigin, UserSettings};
use crate::model::{Cause, FileLookup, WallTime};
use crate::probe::{self, host};
use crate::{incidents, paths};

const EXIT_NO_FINDING: u8 = 3;

/// Explain why a job failed, from its error or its whole log, and suggest fixes
///
/// Run this where the job ran. Each possible cause is checked against the machine, the processes
/// that still run, the agent's incidents and the audit log. The exit status is 3 if no cause is recognised.
#[derive(clap::Args)]
pub struct Args {
    /// The log, which may be gzipped, or the error itself in quotes [default: standard input]
    #[arg(value_name = "FILE|TEXT", value_hint = clap::ValueHint::FilePath)]
    log: Option<OsString>,
    /// Use only the text, for a log from another machine
    #[arg(long)]
    offline: bool,
    /// The workload that wrote the log, as `incidents` names it [default: where this command runs]
    #[arg(long, short, value_name = "NAME", conflicts_with = "offline")]
    workload: Option<Glob>,
    #[command(flatten)]
    all: AllFlag,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

pub fn run(args: Args) -> Outcome {
    let config = args.scan.config.load_or_default()?;
    let Input { log, origin, cut_short } = read(&args)?;
    let (evidence, unknown_workload) = gather_evidence(&log, origin, &args, &config)?;
    let mut diagnosis = diagnosis::diagnose(&log, &evidence);
    diagnosis.notes.extend(cut_short.into_iter().chain(unknown_workload));
    if diagnosis.findings.is_empty() {
        diagnosis.notes.push(match log.has_text {
            true => "shmwarden does not know the cause: this text has no known error about shared memory or a \
                     related limit. To measure the job as it fails: shmwarden run -- COMMAND"
                .into(),
            false => "The input is empty. If the input comes from a pipe, add 2>&1 to the job's command.".into(),
        });
    }
    if args.json.json {
        output::print_json(&diagnosis)?;
    } else {
        let mut out = output::styled_stdout();
        findings::write_diagnosis(&mut out, &diagnosis, args.all.layout(&io::stdout()))?;
        out.flush()?;
    }
    Ok(if diagnosis.findings.is_empty() { EXIT_NO_FINDING.into() } else { ExitCode::SUCCESS })
}

/// Also returns a note if `--workload` matches nothing.
fn gather_evidence(
    log: &Log,
    origin: LogOrigin,
    args: &Args,
    config: &Config,
) -> Result<(Evidence, Option<String>), Failure> {
    let settings = UserSettings::new(args.place.place(), config);
    if args.offline || log.matches.is_empty() {
        return Ok((Evidence { settings, ..Evidence::default() }, None));
    }
    let (host, FileLookup { present, absent }) = (host::read(), host::look_up_files(log.names()));
    // If /proc cannot be read, the other evidence is still useful.
    let snapshot = args.scan.monitor_with(config)?.scanner.scan().unwrap_or_default();
    let too_new = diagnosis::too_new_files(&present, log, origin.last_written, host.shm_device, &snapshot);
    let location = JobLocation {
        named: args.workload.as_ref(),
        snapshot: &snapshot,
        own: snapshot.process_with_pid(std::process::id()),
        shm: host.shm_device.and_then(|device| snapshot.mount(device)),
    };
    let stored = || incidents::load(&paths::state_folder(), incidents::MAX_KEPT_INCIDENTS).incidents.into();
    let (names, mut removals) = (log.names(), Vec::new());
    if log.points_to(Cause::RemovedExternally) && !names.is_empty() {
        removals = removals::load(|removal| names.iter().any(|name| removal.covers(name))).removals;
    }
    let incidents = client::incidents().unwrap_or_else(stored);
    let is_known = |name: &Glob| {
        let of_incidents = incidents.iter().filter_map(|incident| incident.resource_user.workload.as_ref());
        snapshot.workloads.iter().map(|workload| &workload.id).chain(of_incidents).any(|id| name.matches_workload(id))
            || removals.iter().filter_map(|removal| removal.workload.as_ref()).any(|workload| name.matches(workload))
    };
    let unknown_workload = args.workload.as_ref().filter(|name| !is_known(name)).map(|name| {
        format!(
            "No running workload and no incident matches --workload \"{name}\". `shmwarden status` and \
             `shmwarden incidents` show the names."
        )
    });
    let files = snapshot.inventory.segments.iter().filter(|file| Some(file.id.device) == host.shm_device);
    let is_running = |pid| snapshot.processes.iter().any(|process| process.own_pid == pid);
    let leftovers = diagnosis::leftovers(files, &settings, snapshot.time.wall, is_running);
    let evidence = Evidence {
        settings,
        host,
        removals: diagnosis::match_removals(removals, origin, location),
        job: None,
        growth: JobGrowth::default(),
        processes: diagnosis::worst_processes(log, &snapshot),
        files: FileEvidence { present, absent, vanished: Vec::new(), too_new, leftovers },
        incidents: diagnosis::match_incidents(&incidents, log, origin, location),
    };
    Ok((evidence, unknown_workload))
}

struct Input {
    log: Log,
    origin: LogOrigin,
    /// A note if only part of the log could be read, as with a truncated gzip file.
    cut_short: Option<String>,
}

fn read(args: &Args) -> Result<Input, Failure> {
    let path = args.log.as_deref().filter(|path| *path != "-").map(Path::new);
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let ((log, outcome), origin) = match path {
        Some(path) => match File::open(path) {
            Ok(file) => (diagnosis::read_log(&file), origin_of(file.as_fd())),
            Err(error) => {
                let (log, outcome) = diagnosis::read_log(path.as_os_str().as_bytes());
                if !is_text(path, &log) {
                    return Err(Failure::failed(format!("cannot open {name}: {error}")));
                }
                ((log, outcome), pasted_now())
            }
        },
        None => {
            if io::stdin().is_terminal() {
                let _ = writeln!(io::stderr(), "Paste the error, then press Enter and Ctrl-D.");
            }
            (diagnosis::read_log(io::stdin().lock()), origin_of(io::stdin().as_fd()))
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
        // Add a second, since some file systems round the modification time down.
        Some(file) => LogOrigin { owner: file.st_uid, last_written: WallTime::new(file.st_mtime.saturating_add(1), 0) },
        None => pasted_now(),
    }
}

fn pasted_now() -> LogOrigin {
    LogOrigin { owner: rustix::process::geteuid().as_raw(), last_written: probe::now().wall }
}

/// Whether an argument that cannot be opened is an error's text, and not a mistyped path. `log` is what it has as text.
fn is_text(argument: &Path, log: &Log) -> bool {
    let has_space = argument.as_os_str().as_bytes().iter().any(u8::is_ascii_whitespace);
    let has_extension =
        argument.extension().is_some_and(|end| (1..=5).contains(&end.len()) && !end.as_bytes().contains(&b' '));
    let is_known = !log.matches.is_empty();
    argument.symlink_metadata().is_err() && (is_known && has_space || (is_known || has_space) && !has_extension)
}
