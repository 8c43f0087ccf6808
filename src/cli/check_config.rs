//! `shmwarden check-config`: validates the config and prints it with the defaults filled in.

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::json;

use super::failure::{Failure, Outcome};
use super::options::{ConfigFlag, JsonFlag};
use super::output;
use crate::text;

/// Validate the config and print the settings in effect
///
/// The output is a valid config file. Warnings go to standard error, and do not change the exit status.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    config: ConfigFlag,
}

pub fn run(args: Args) -> Outcome {
    let source = args.config.source();
    let content = source.read().map_err(Failure::usage)?;
    let config = source.parse(content.as_deref().unwrap_or_default()).map_err(Failure::usage)?;
    let (path, warnings) = (source.path.to_string_lossy(), config.warnings());
    if args.json.json {
        output::print_json(&json!({ "file": content.map(|_| &path), "settings": config, "warnings": warnings }))?;
        return Ok(ExitCode::SUCCESS);
    }
    let heading = if content.is_some() { "is valid. The settings in effect:" } else { "does not exist. The defaults:" };
    let settings = toml::to_string(&config).map_err(Failure::failed)?;
    write!(io::stdout(), "# {} {heading}\n\n{settings}", text::printable(&path))?;
    for warning in warnings {
        let _ = writeln!(io::stderr(), "warning: {}", text::printable(&warning));
    }
    Ok(ExitCode::SUCCESS)
}
