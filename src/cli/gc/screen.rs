//! Prints a pass as a table and a summary.

use std::io::{self, Write};
use std::time::Duration;

use super::rows::{Row, is_outside_policy};
use crate::analysis::Amount;
use crate::analysis::verdicts::{KernelAnswer, Reason};
use crate::cli::output;
use crate::cli::table::{Cell, Column, Table};
use crate::gc::{AuditLog, Outcome, Pass};
use crate::text;

/// `log` is `None` for a dry run.
pub fn print(pass: &Pass, rows: &[Row], max_rows: usize, log: Option<&AuditLog>, notes: Vec<String>) -> io::Result<()> {
    use Column::{Left, Right};
    let mut table = Table::new([
        Left("OUTCOME"),
        Left("NAME"),
        Left("MOUNT"),
        Right("ALLOCATED"),
        Left("USER"),
        Right("AGE"),
        Left("REASON"),
    ]);
    for entry in rows.iter().take(max_rows).map(|row| row.entry(&pass.analysis)) {
        let segment = entry.segment;
        table.push([
            entry.outcome.replace('_', " ").into(),
            segment.name.into(),
            Cell::optional(segment.mount),
            Cell::known(segment.allocated_bytes, text::bytes),
            Cell::optional(segment.user),
            Cell::known(segment.age_seconds.map(Duration::from_secs), text::duration),
            segment.reason.trim_start_matches("kept: ").into(),
        ]);
    }
    let mut out = output::styled_stdout();
    if !rows.is_empty() {
        table.write_truncated(&mut out, rows.len(), "--all")?;
        writeln!(out)?;
    }
    output::write_lines(&mut out, summary(pass, rows, max_rows, log).into_iter().chain(notes))?;
    out.flush()
}

fn summary(pass: &Pass, rows: &[Row], max_rows: usize, log: Option<&AuditLog>) -> Vec<String> {
    let describe =
        |amount: Amount, noun| format!("{} ({})", text::counted(amount.count, noun), text::bytes(amount.bytes));
    let done = pass.total(if log.is_some() { &Outcome::Removed } else { &Outcome::WouldRemove });
    let mut lines = vec![match (done.count, log) {
        (0, Some(_)) => "Removed nothing.".into(),
        (0, None) => "Nothing to remove.".into(),
        (_, Some(log)) => format!("Removed {}. The record is in {}.", describe(done, "orphan"), log.path().display()),
        (_, None) => format!("Would remove {}. This was a dry run; add --apply to remove.", describe(done, "orphan")),
    }];
    let deferred = pass.total(&Outcome::Deferred);
    if deferred.count > 0 {
        lines.push(format!("Left {} for a later pass.", describe(deferred, "orphan")));
    }
    let mut kept = Amount::default();
    rows.iter().filter(|row| row.outcome.is_none()).for_each(|row| kept.add(row.segment.known_bytes()));
    // The total of a single row would only repeat the table.
    if kept.count > u64::from(rows.len() <= max_rows) {
        lines.push(format!("Kept {} with no visible holder, but not proved to be garbage.", describe(kept, "segment")));
    }
    let mut unmanaged = Amount::default();
    let outside_policy = pass.analysis.segments().filter(|(_, judgement)| is_outside_policy(judgement));
    outside_policy.for_each(|(segment, _)| unmanaged.add(segment.known_bytes()));
    if done.count == 0 && unmanaged.bytes > 0 {
        let unmanaged = describe(unmanaged, "segment");
        lines.push(format!("The policy does not cover {unmanaged}; `shmwarden ls --verdict unmanaged` says why."));
    }
    lines
}

/// Advice for each reason for which objects were kept.
pub fn advice(rows: &[Row]) -> Vec<String> {
    let for_reason = |row: &Row| match row.judgement.reason {
        Reason::PartialView => Some(
            "The view is partial: this is a container, and processes outside it may use the mount. Run this on the \
             host. If no other container uses the mount, you can add --assume-full-view instead.",
        ),
        Reason::HiddenProcesses => Some(
            "The view is partial: /proc is mounted with hidepid. Run this as root. If only your own processes use \
             your objects, you can add --assume-full-view instead.",
        ),
        Reason::Kernel(KernelAnswer::Denied) => Some("Only an object's owner or root can remove it."),
        Reason::Custodian { is_watched: false, .. } => Some(
            "A running torch_shm_manager, resource tracker or other custodian keeps every object that its job could \
             open, unless an agent saw that another job made the object. The objects become orphans after it exits.",
        ),
        Reason::Young { .. } => Some("To use another minimum age, add --min-age."),
        _ => None,
    };
    let advice: std::collections::BTreeSet<_> = rows.iter().filter_map(for_reason).collect();
    advice.into_iter().map(String::from).collect()
}
