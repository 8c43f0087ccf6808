//! `shmwarden check-config`: validates the config and prints it with the defaults filled in.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;

use super::failure::{Failure, Outcome};
use super::options::{ConfigFlag, JsonFlag};
use super::output;
use crate::export::web_config;
use crate::text;

/// Validate the config and print the settings in effect
///
/// The output is a valid config file. Warnings go to standard error, and do not change the exit status.
#[derive(clap::Args)]
pub struct Args {
    /// Also validate this web config, and the certificates and keys that it names, as `serve` would
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    config: ConfigFlag,
}

pub fn run(args: Args) -> Outcome {
    let source = args.config.source();
    let content = source.read().map_err(Failure::usage)?;
    let config = source.parse(content.as_deref().unwrap_or_default()).map_err(Failure::usage)?;
    let (path, mut warnings) = (source.path.to_string_lossy(), config.warnings());
    let check_web =
        |path: &PathBuf| web_config::check(path).map(|protections| (path.display().to_string(), protections));
    let web = args.web_config.as_ref().map(check_web).transpose().map_err(Failure::usage)?;
    if web.as_ref().is_some_and(|(_, protections)| protections.is_empty()) {
        warnings.push(web_config::UNPROTECTED.into());
    }
    if args.json.json {
        let web = web.map(|(file, protections)| json!({ "file": file, "protections": protections }));
        let file = content.map(|_| &path);
        output::print_json(&json!({ "file": file, "settings": config, "web_config": web, "warnings": warnings }))?;
        return Ok(ExitCode::SUCCESS);
    }
    let heading = if content.is_some() { "is valid. The settings in effect:" } else { "does not exist. The defaults:" };
    let settings = toml::to_string(&config).map_err(Failure::failed)?;
    if let Some((file, protections)) = web {
        let turns_on =
            if protections.is_empty() { String::new() } else { format!(" It turns on {}.", protections.join(", ")) };
        writeln!(io::stdout(), "# {} is a valid web config.{turns_on}", text::printable(&file))?;
    }
    write!(io::stdout(), "# {} {heading}\n\n{settings}", text::printable(&path))?;
    for warning in warnings {
        let _ = writeln!(io::stderr(), "warning: {}", text::printable(&warning));
    }
    Ok(ExitCode::SUCCESS)
}
