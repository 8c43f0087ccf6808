//! `shmwarden serve`: the agent's flags and exit status.

use std::path::PathBuf;
use std::process::ExitCode;

use super::failure::{Failure, Outcome};
use super::options::ScanFlags;
use crate::agent::{self, AgentError};
use crate::config::ListenAddress;

/// Run the agent: export metrics, forecast limits, record incidents and collect orphans
///
/// The agent serves /metrics, /-/healthy and /-/ready. It reloads the config when the file changes and on SIGHUP,
/// and stops on SIGTERM. It removes nothing unless gc.mode is "enforce".
#[derive(clap::Args)]
pub struct Args {
    /// Address to listen on; ":10746" means every address [default: web.listen_address, or 127.0.0.1:10746]
    #[arg(long = "web.listen-address", value_name = "ADDRESS")]
    listen_address: Option<ListenAddress>,
    /// File with TLS settings and passwords, in the format of Prometheus's exporter toolkit
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
    #[command(flatten)]
    scan: ScanFlags,
}

pub fn run(args: Args) -> Outcome {
    let Args { listen_address, web_config, scan } = args;
    match agent::serve(agent::Options { config: scan.config.source(), probe: scan.probe, listen_address, web_config }) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(AgentError::Config(message)) => Err(Failure::Usage(message)),
        Err(AgentError::Failed(message)) => Err(Failure::Failed(message)),
    }
}
