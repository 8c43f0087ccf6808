//! The command line. Each command has a file, which parses, calls the other modules and prints.

mod doctor;
mod explain;
mod failure;
mod findings;
mod incidents;
mod manual;
mod options;
mod output;
mod run;
mod size;
mod table;
mod top;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Who holds this node's shared memory, which limit comes next, and what may safely go
#[derive(Parser)]
#[command(name = "shmwarden", version, args_conflicts_with_subcommands = true, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Top(top::Args),
    Doctor(doctor::Args),
    Explain(explain::Args),
    Run(run::Args),
    Size(size::Args),
    Incidents(incidents::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command.unwrap() {
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Run(args) => run::run(args),
        Command::Size(args) => size::run(args),
        Command::Incidents(args) => incidents::run(args),
        Command::Manual(args) => manual::run(args),
    };
    outcome.unwrap_or_else(failure::Failure::report)
}
