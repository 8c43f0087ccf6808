//! The command line. Each command has a file that parses its arguments, calls the other modules and prints.

mod blind_spots;
mod check_config;
mod config_flag;
mod doctor;
mod explain;
mod failure;
mod filters;
mod findings;
mod gc;
mod grow;
mod in_effect;
mod incidents;
mod ls;
mod manual;
mod options;
mod output;
mod ps;
mod removals;
mod run;
mod segment_entry;
mod serve;
mod size;
mod status;
mod table;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::agent::client;

/// Show who holds this node's shared memory, warn before jobs hit limits, and safely remove leaks
#[derive(Parser)]
#[command(name = "shmwarden", version, args_conflicts_with_subcommands = true, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten, next_help_heading = "Options for the default command, status")]
    status: status::Args,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Args),
    Status(status::Args),
    Ls(ls::Args),
    Ps(ps::Args),
    Top(top::Args),
    Gc(gc::Args),
    Grow(grow::Args),
    Doctor(doctor::Args),
    Explain(explain::Args),
    Run(run::Args),
    Size(size::Args),
    Incidents(incidents::Args),
    CheckConfig(check_config::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command.unwrap_or(Command::Status(cli.status)) {
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Ls(args) => ls::run(args),
        Command::Ps(args) => ps::run(args),
        Command::Gc(args) => gc::run(args),
        Command::Grow(args) => grow::run(args),
        Command::CheckConfig(args) => check_config::run(args),
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Run(args) => run::run(args),
        Command::Size(args) => size::run(args),
        Command::Incidents(args) => incidents::run(args),
        Command::Manual(args) => manual::run(args),
    };
    let status = outcome.unwrap_or_else(failure::Failure::report);
    if client::found_other_version() {
        let _ = writeln!(
            io::stderr(),
            "shmwarden: the running agent is of another version than this command. Restart the agent."
        );
    }
    status
}
