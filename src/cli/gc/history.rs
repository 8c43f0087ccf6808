//! `shmwarden gc --history`: lists the removals in the audit log.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::cli::failure::{Failure, Outcome};
use crate::cli::filters::SegmentFilter;
use crate::cli::output;
use crate::cli::removals::{self, Removals};
use crate::cli::table::Column::{Left, Right};
use crate::cli::table::{Cell, Table};
use crate::model::Removal;
use crate::text;

#[derive(Serialize)]
struct History<'a> {
    /// Newest first.
    removals: Vec<Removal>,
    notes: &'a [&'a str],
}

pub fn run(filter: &SegmentFilter, max_rows: usize, json: bool) -> Outcome {
    let Removals { mut removals, errors, lacks_system_log } = removals::load(|removal| filter.allows_removal(removal));
    if removals.is_empty() && !errors.is_empty() {
        return Err(Failure::Failed(errors.join("; ")));
    }
    removals.reverse();
    let note = if lacks_system_log {
        Some("No agent is running, so only your own audit log was read. Reading the system's log needs root.")
    } else {
        (!rustix::process::geteuid().is_root()).then_some("Only root sees the removals of other users' objects.")
    };
    let history = History { removals, notes: note.as_slice() };
    if json {
        output::print_json(&history)?;
    } else {
        print(&history, max_rows)?;
    }
    match errors.is_empty() {
        true => Ok(ExitCode::SUCCESS),
        false => Err(Failure::Failed(format!("the list may be incomplete: {}", errors.join("; ")))),
    }
}

fn print(History { removals, notes }: &History, max_rows: usize) -> io::Result<()> {
    let mut table = Table::new([
        Left("TIME (UTC)"),
        Left("NAME"),
        Left("MOUNT"),
        Right("ALLOCATED"),
        Left("USER"),
        Left("BY"),
        Left("RULE"),
    ]);
    for removal in removals.iter().take(max_rows) {
        table.push([
            removal.time.rfc3339()[..19].replace('T', " ").into(),
            (&removal.name).into(),
            Cell::optional(removal.mount.as_ref()),
            text::bytes(removal.allocated_bytes).into(),
            (&removal.user).into(),
            (&removal.by).into(),
            (&removal.rule).into(),
        ]);
    }
    let mut out = output::styled_stdout();
    let summary = if removals.is_empty() {
        "No removals are recorded.".into()
    } else {
        table.write_truncated(&mut out, removals.len(), "--all")?;
        writeln!(out)?;
        let bytes = removals.iter().map(|removal| removal.allocated_bytes).fold(0, u64::saturating_add);
        let count = text::counted(removals.len() as u64, "removal");
        format!("{count} freed {}. A removal is final: no copy is kept.", text::bytes(bytes))
    };
    output::write_lines(&mut out, [summary].into_iter().chain(notes.iter().map(|&note| note.into())))?;
    out.flush()
}
