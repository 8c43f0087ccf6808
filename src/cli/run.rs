//! `shmwarden run`: starts the job and its watcher, and prints and stores their reports.

mod command;
mod report_file;
mod summary;
mod termination_log;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use report_file::ReportFile;

use super::failure::{Failure, Outcome};
use super::findings::{self, AllFlag, PlaceFlag};
use super::options::ConfigFlag;
use crate::diagnosis::{JobStatus, UserSettings};
use crate::run::holders::HolderSearch;
use crate::run::launch::{self, Plan};
use crate::run::observe::{self, Client, WatchEvent, WatchOptions};
use crate::run::rescue::Rescue;
use crate::run::{JobState, RunReport};
use crate::text;

/// Run a job, warn as it nears a limit, and explain its failure
///
/// The job keeps its input, output, terminal and signals, and shmwarden exits with the job's status or signal.
/// shmwarden's own messages go to standard error.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shmwarden run -- python train.py --epochs 10")]
pub struct Args {
    /// Also write the findings, peak usage and what the job left behind to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the JSON report on standard output, as one line after the job's output
    #[arg(long)]
    json: bool,
    /// Print no summary for a job that ends without a finding
    #[arg(long, short)]
    quiet: bool,
    /// Do not read the job's output; diagnose only from measurements and the exit status
    #[arg(long)]
    direct_output: bool,
    /// Name the Python variables and source lines that keep shared tensors; this adds a module to the job's PYTHONPATH
    #[arg(long)]
    find_holders: bool,
    /// Keep PyTorch's tensors out of a small /dev/shm, and raise the soft limit on open files; this adds a library to the job's LD_PRELOAD
    #[arg(long)]
    rescue: bool,
    #[command(flatten)]
    all: AllFlag,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    config: ConfigFlag,
    /// The job and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let config = args.config.load_or_default()?;
    let mut files = Vec::new();
    if let Some(path) = &args.report {
        let to_failure = |error| Failure::usage(format!("cannot write the report to {}: {error}", path.display()));
        files.push(ReportFile::create(path).map_err(to_failure)?);
    }
    if args.json {
        files.push(ReportFile::on_stdout()?);
    }
    let command_line = Vec::from_iter(args.command.iter().map(|word| word.to_string_lossy())).join(" ");
    let client = Client::find(&command_line);
    if let Some(client) = client.as_ref().filter(|_| !args.quiet) {
        print_notice(&client.notice());
    }
    let holder_search = args.find_holders.then(start_holder_search).transpose()?;
    let rescue = args.rescue.then(|| Rescue::start(&args.command[0], client.map(|client| client.name)));
    let changes = rescue.as_ref().map(|rescue| rescue.changes.clone());
    changes.iter().filter(|_| !args.quiet).for_each(|changes| print_notice(&changes.message));
    let settings = UserSettings { has_rescue_flag: args.rescue, ..UserSettings::new(args.place.place(), &config) };
    let reporter = Reporter { args: &args, files };
    let plan = Plan {
        read_output: !args.direct_output && !command::is_interactive_shell(&args.command),
        watch: &|context| {
            let options = WatchOptions {
                settings: settings.clone(),
                command_line: &command_line,
                holder_search: holder_search.as_ref(),
                rescue: changes.as_ref(),
                on_event: &|event| reporter.handle(event),
            };
            observe::watch(context, options);
            // The watcher outlives a supervisor that was killed.
            holder_search.iter().for_each(HolderSearch::remove);
        },
        watcher_fds: reporter.files.iter().map(AsRawFd::as_raw_fd).collect(),
        unwatched: &|reason| {
            holder_search.iter().for_each(HolderSearch::remove);
            let mut report = RunReport::from_status(JobStatus::Running);
            report.rescue.clone_from(&changes);
            let errors = reporter.write_each(|file| file.write_before_exec(&report));
            format!("{errors}shmwarden: the job runs unwatched: {reason}.\n")
        },
    };
    let finished = launch::run(&args.command, &plan);
    // The job's signal may end this process before the function returns.
    drop(holder_search);
    rescue.into_iter().for_each(Rescue::finish);
    let finished = match finished {
        Ok(finished) => finished,
        Err(error) => return Ok(reporter.cannot_start(&error)),
    };
    if !finished.reported {
        let mut report = observe::report_without_watcher(finished.exit.into(), finished.memory, settings.clone());
        report.rescue = changes;
        let message = reporter.handle(WatchEvent::Ended { report: &report, just_printed: false, mid_line: [true; 2] });
        let _ = launch::print(io::stderr(), &message);
    }
    Ok(finished.exit.imitate())
}

fn start_holder_search() -> Result<HolderSearch, Failure> {
    let to_failure =
        |error| Failure::failed(format!("--find-holders cannot use the temporary folder (TMPDIR): {error}"));
    let search = HolderSearch::create().map_err(to_failure)?;
    let python_path = search.python_path().map_err(to_failure)?;
    // SAFETY: `run` has no other thread.
    unsafe { std::env::set_var("PYTHONPATH", python_path) };
    Ok(search)
}

fn print_notice(message: &str) {
    let _ = findings::write_prose(&mut io::stderr(), "shmwarden: ", message, findings::width_of(&io::stderr()));
}

/// Writes reports to the files and formats the messages that the flags ask for.
struct Reporter<'a> {
    args: &'a Args,
    files: Vec<ReportFile>,
}

impl Reporter<'_> {
    /// Returns the exit status that a shell would give.
    fn cannot_start(&self, error: &io::Error) -> ExitCode {
        let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
        let errors = self.store(&RunReport::from_status(JobStatus::Exited(status.into())), [false; 2]);
        let program = text::from_bytes(self.args.command[0].as_bytes());
        let _ = writeln!(io::stderr(), "{errors}shmwarden: cannot run {}: {error}", text::printable(&program));
        status.into()
    }

    fn store(&self, report: &RunReport, mid_line: [bool; 2]) -> String {
        self.write_each(|file| file.write(report, mid_line))
    }

    /// Returns a line for each file that could not be written.
    fn write_each(&self, write: impl Fn(&ReportFile) -> io::Result<()>) -> String {
        let errors = self.files.iter().filter_map(|file| write(file).err());
        errors.map(|error| format!("shmwarden: cannot write the report: {error}\n")).collect()
    }

    /// Stores the event's report, if it has one. Returns the message for standard error.
    fn handle(&self, event: WatchEvent) -> Vec<u8> {
        let mut out = anstream::AutoStream::new(Vec::new(), anstream::AutoStream::choice(&io::stderr()));
        let mut is_wanted = !(self.args.quiet && matches!(event, WatchEvent::StderrClosed));
        if let WatchEvent::Error(report) | WatchEvent::Ended { report, .. } = event {
            let mid_line = if let WatchEvent::Ended { mid_line, .. } = event { mid_line } else { [true; 2] };
            let _ = write!(out, "{}", self.store(report, mid_line));
            let is_routine = report.state != JobState::Running
                && report.diagnosis.findings.is_empty()
                && report.warnings.growth.is_empty()
                && !self.args.find_holders;
            termination_log::write(report);
            is_wanted = !(self.args.quiet && is_routine && report.watched_throughout);
        }
        if is_wanted {
            let _ = summary::write(&mut out, event, self.args.find_holders, self.args.all.layout(&io::stderr()));
        }
        out.into_inner()
    }
}
