mod command;
mod report_file;
mod summary;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use report_file::ReportFile;

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::ConfigFlag;
use crate::diagnosis::{JobStatus, Measured, Place};
use crate::run::launch::{self, Plan};
use crate::run::observe::{self, Client, WatchEvent};
use crate::run::{Report, State};
use crate::text;

/// Run a job, warn as it nears a limit, and explain its failure
///
/// The job keeps its input, output, terminal and signals, and shmwarden ends as the job did. All
/// that shmwarden says goes to standard error.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shmwarden run -- python train.py --epochs 10")]
pub struct Args {
    /// Also write the findings, peaks and leftovers to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print that report on standard output, as a last line after the job's own
    #[arg(long)]
    json: bool,
    /// Print no summary for a job that ends without a finding
    #[arg(long, short)]
    quiet: bool,
    /// Leave the job's output unread, and judge by measurements and the exit status alone
    #[arg(long)]
    direct_output: bool,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    config: ConfigFlag,
    /// The job and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let config = args.config.load_if_given()?;
    let mut files = Vec::new();
    if let Some(path) = &args.report {
        let cannot = |error| Failure::usage(format!("cannot write the report to {}: {error}", path.display()));
        files.push(ReportFile::create(path).map_err(cannot)?);
    }
    if args.json {
        files.push(ReportFile::on_stdout()?);
    }
    let (client, elsewhere) = command::client_in(&args.command).unzip();
    if let Some(client) = client.filter(|_| !args.quiet) {
        notify(&format!(
            "{client} runs the job elsewhere, so only its output is read. For measurements, have {client} start `shmwarden run`."
        ));
    }
    let user = User { args: &args, files, elsewhere, gc_min_age: config.gc.min_age.0 };
    let plan = Plan {
        read_output: !args.direct_output && !command::is_interactive_shell(&args.command),
        watch: &|context| observe::watch(context, config.catalogue(), &user),
        watchers_files: user.files.iter().map(AsRawFd::as_raw_fd).collect(),
        unwatched: &|reason| {
            let trouble = user.store(&Report::bare(JobStatus::Running), [false; 2]);
            format!("{trouble}shmwarden: the job runs unwatched: {reason}.\n")
        },
    };
    let finished = match launch::run(&args.command, &plan) {
        Ok(finished) => finished,
        Err(error) => return Ok(user.cannot_start(&error)),
    };
    if !finished.reported {
        let report = Report::bare(finished.exit.into());
        let words = user.tell(WatchEvent::Ended { report: &report, just_told: false, mid_line: [true; 2] });
        let _ = launch::print(io::stderr(), &words);
    }
    Ok(finished.exit.imitate())
}

fn notify(words: &str) {
    let _ = findings::write_prose(&mut io::stderr(), "shmwarden: ", words, findings::width_of(&io::stderr()));
}

struct User<'a> {
    args: &'a Args,
    files: Vec<ReportFile>,
    /// Where the job really runs, if not here.
    elsewhere: Option<Place>,
    gc_min_age: Duration,
}

impl User<'_> {
    /// With the statuses that a shell gives.
    fn cannot_start(&self, error: &io::Error) -> ExitCode {
        let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
        let trouble = self.store(&Report::bare(JobStatus::Exited(status.into())), [false; 2]);
        let program = text::from_bytes(self.args.command[0].as_bytes());
        let _ = writeln!(io::stderr(), "{trouble}shmwarden: cannot run {}: {error}", text::printable(&program));
        status.into()
    }

    /// Returns a line for each file that could not be written.
    fn store(&self, report: &Report, mid_line: [bool; 2]) -> String {
        let errors = self.files.iter().filter_map(|file| file.write(report, mid_line).err());
        errors.map(|error| format!("shmwarden: cannot write the report: {error}\n")).collect()
    }
}

impl Client for User<'_> {
    fn adjust(&self, measured: &mut Measured) {
        if let Some(place) = self.elsewhere.clone() {
            *measured = Measured { place_is_given: place != Place::Unknown, place, ..Measured::default() };
        }
        measured.gc_min_age = Some(self.gc_min_age);
        self.args.place.apply(measured);
    }

    fn job_is_here(&self) -> bool {
        self.elsewhere.is_none()
    }

    fn tell(&self, news: WatchEvent) -> Vec<u8> {
        let mut out = anstream::AutoStream::new(Vec::new(), anstream::AutoStream::choice(&io::stderr()));
        let mut is_wanted = !(self.args.quiet && matches!(news, WatchEvent::StderrClosed));
        if let WatchEvent::Error(report) | WatchEvent::Ended { report, .. } = news {
            let mid_line = if let WatchEvent::Ended { mid_line, .. } = news { mid_line } else { [true; 2] };
            let _ = write!(out, "{}", self.store(report, mid_line));
            let is_routine = report.state != State::Running && report.diagnosis.findings.is_empty();
            is_wanted = !(self.args.quiet && is_routine && report.watched_throughout);
        }
        if is_wanted {
            let _ = summary::write(&mut out, news, findings::width_of(&io::stderr()));
        }
        out.into_inner()
    }
}
