use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::failure::{Failure, Outcome};
use super::findings::{self, PlaceFlag};
use super::options::{ConfigFlag, JsonFlag};
use super::output;
use crate::diagnosis::{self, Log, Measured, machine};

const RECOGNISED_NOTHING: u8 = 3;

/// Say why a job failed, from its error or its whole log, and what fixes it
///
/// Run it where the job ran, and it checks each possible cause against the machine. It ends with
/// status 3 when it recognises no cause.
#[derive(clap::Args)]
pub struct Args {
    /// The log, which may be gzipped [default: standard input]
    file: Option<PathBuf>,
    /// Use the text alone, as for a log from another machine
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    place: PlaceFlag,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    config: ConfigFlag,
}

pub fn run(args: Args) -> Outcome {
    let (log, cut_short) = read(&args)?;
    let mut measured = if args.offline { Measured::default() } else { machine::measure(&log) };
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

/// The log, and a note if only part of it could be read, as with a gzip file that a kill cut short.
fn read(args: &Args) -> Result<(Log, Option<String>), Failure> {
    let file = args.file.as_ref().filter(|path| path.as_os_str() != "-");
    let name = file.map_or("standard input".into(), |path| path.display().to_string());
    let (log, outcome) = match file {
        Some(path) => diagnosis::read(File::open(path).map_err(|error| {
            let is_pasted = name.contains(' ') && !path.exists();
            let hint = if is_pasted { "\nTo explain a text, paste it into: shmwarden explain" } else { "" };
            Failure::failed(format!("cannot open {name}: {error}{hint}"))
        })?),
        None => {
            if io::stdin().is_terminal() {
                let _ = writeln!(io::stderr(), "Paste the error, then press Enter and Ctrl-D.");
            }
            diagnosis::read(io::stdin().lock())
        }
    };
    match outcome {
        Ok(()) => Ok((log, None)),
        Err(error) if log.has_text => Ok((log, Some(format!("Only part of {name} could be read: {error}.")))),
        Err(error) => Err(Failure::failed(format!("cannot read {name}: {error}"))),
    }
}
