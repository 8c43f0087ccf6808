//! `shmwarden status`: one screen about the whole node.

mod overview;
mod screen;

use std::process::ExitCode;

use super::failure::Outcome;
use super::options::{JsonFlag, ScanFlags};
use super::output;
use crate::agent::client;
use overview::Overview;

/// Show mounts, nearest limits, largest workloads and garbage on one screen (the default)
///
/// This command scans the node itself. If an agent is running, it also shows the agent's forecasts and incidents.
#[derive(clap::Args)]
pub struct Args {
    /// Show every row of each table
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    scan: ScanFlags,
}

pub fn run(args: Args) -> Outcome {
    let analysis = args.scan.scan()?;
    let (limit_statuses, incidents) =
        (client::limit_statuses().unwrap_or_default(), client::incidents().unwrap_or_default());
    let overview = Overview::new(&analysis, client::agent_status(), &limit_statuses, incidents);
    if args.json.json {
        output::print_json(&overview)?;
    } else {
        screen::print(&overview, &analysis.snapshot, args.all)?;
    }
    Ok(ExitCode::SUCCESS)
}
