//! `shmwarden check-config`: validates the config and prints it with the defaults filled in.

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::json;

use super::failure::{Failure, Outcome};
use super::options::JsonFlag;
use super::output;
use super::serve::ServeFlags;
use crate::export::web_config;
use crate::text;

/// Validate the config and print the settings in effect
///
/// This takes the flags of `serve`. It also validates the web config, and the certificates and keys that it names.
/// The output is a valid config file. Warnings go to standard error, and do not change the exit status.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    serve: ServeFlags,
}

pub fn run(args: Args) -> Outcome {
    let options = args.serve.into_options();
    let source = &options.config;
    let content = source.read().map_err(Failure::usage)?;
    let mut config = source.parse(content.as_deref().unwrap_or_default()).map_err(Failure::usage)?;
    config.web = options.web_in_effect(&config.web);
    let (path, mut warnings) = (source.path.to_string_lossy(), config.warnings());
    let mut web = None;
    if let Some(file) = config.web.config_file() {
        let summary = web_config::check(file).map_err(Failure::usage)?;
        warnings.extend(summary.warnings);
        web = summary.protections.map(|protections| (file.display().to_string(), protections));
        // The flag may be relative, but the key may not.
        config.web.config_file = std::path::absolute(file).map_err(Failure::failed)?;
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
