//! `shmwarden serve`: the agent's flags and exit status.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::failure::Outcome;
use super::options::ScanFlags;
use crate::agent::{self, AgentError, LogFormat, LogLevel};
use crate::config::ListenAddress;
use crate::export::http::TelemetryPath;

/// Run the agent: export metrics, forecast limits, record incidents and collect orphans
///
/// The agent serves /metrics, /-/healthy and /-/ready. It reloads the config when the file changes and on SIGHUP,
/// and stops on SIGTERM. It removes nothing unless gc.mode is "enforce".
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: ServeFlags,
}

// The `web.` and `log.` flags are spelt as in Prometheus's exporters.
#[derive(clap::Args)]
pub struct ServeFlags {
    /// Address to listen on; ":10746" means every address. Repeat it for several [default: web.listen_address, or
    /// 127.0.0.1:10746]
    #[arg(long = "web.listen-address", value_name = "ADDRESS")]
    listen_addresses: Vec<ListenAddress>,
    /// Serve on the sockets that systemd passes, and ignore the listen addresses
    #[arg(long = "web.systemd-socket", overrides_with = "no_systemd_socket")]
    systemd_socket: bool,
    #[arg(long = "no-web.systemd-socket", hide = true)]
    no_systemd_socket: bool,
    /// Path at which the metrics are served
    #[arg(long = "web.telemetry-path", value_name = "PATH", default_value_t)]
    telemetry_path: TelemetryPath,
    /// File with TLS settings and passwords, in the format of Prometheus's exporter toolkit [default: web.config_file]
    #[arg(long = "web.config.file", value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    web_config: Option<PathBuf>,
    /// Log only messages of this level or above [default: $SHMWARDEN_LOG, or info]
    #[arg(long = "log.level", value_name = "LEVEL", value_enum, ignore_case = true)]
    log_level: Option<LogLevel>,
    /// Format of the log
    #[arg(long = "log.format", value_name = "FORMAT", value_enum, default_value_t, ignore_case = true)]
    log_format: LogFormat,
    #[command(flatten)]
    scan: ScanFlags,
}

impl ServeFlags {
    pub fn into_options(self) -> agent::Options {
        agent::Options {
            config: self.scan.config.source(),
            probe: self.scan.probe,
            listen_addresses: self.listen_addresses,
            systemd_socket: self.systemd_socket,
            telemetry_path: self.telemetry_path,
            // An empty flag is what a template leaves of an unset variable. It must not turn off `web.config_file`.
            web_config: self.web_config.filter(|path| !path.as_os_str().is_empty()),
            log_level: self.log_level,
            log_format: self.log_format,
        }
    }
}

pub fn run(args: Args) -> Outcome {
    // The agent logs its own error, in the log's format.
    Ok(match agent::serve(args.flags.into_options()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(AgentError::Failed(_)) => ExitCode::FAILURE,
        Err(AgentError::Config(_)) => ExitCode::from(2),
    })
}
