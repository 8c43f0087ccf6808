//! A pass, for people.

use std::io::{self, Write};
use std::time::Duration;

use super::rows::Row;
use crate::analysis::Amount;
use crate::analysis::verdicts::{KernelAnswer, Reason, Verdict};
use crate::cli::output;
use crate::cli::table::{Cell, Column, Table};
use crate::gc::{AuditLog, Outcome, Pass};
use crate::text;

/// `log` is that of a pass that was applied.
pub fn print(pass: &Pass, rows: &[Row], most: usize, log: Option<&AuditLog>, notes: Vec<String>) -> io::Result<()> {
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
    for entry in rows.iter().take(most).map(|row| row.entry(&pass.analysis)) {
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
        table.write_top(&mut out, rows.len(), "--all")?;
        writeln!(out)?;
    }
    output::write_lines(&mut out, summary(pass, rows, log).into_iter().chain(notes))?;
    out.flush()
}

fn summary(pass: &Pass, rows: &[Row], log: Option<&AuditLog>) -> Vec<String> {
    let some = |amount: Amount, noun| format!("{} ({})", text::counted(amount.count, noun), text::bytes(amount.bytes));
    let done = pass.total(if log.is_some() { &Outcome::Removed } else { &Outcome::WouldRemove });
    let mut lines = vec![match (done.count, log) {
        (0, Some(_)) => "Removed nothing.".into(),
        (0, None) => "Nothing to remove.".into(),
        (_, Some(log)) => format!("Removed {}. The record is in {}.", some(done, "orphan"), log.path().display()),
        (_, None) => format!("Would remove {}. This was a dry run; --apply does it.", some(done, "orphan")),
    }];
    let deferred = pass.total(&Outcome::Deferred);
    if deferred.count > 0 {
        lines.push(format!("Left {} for a later pass.", some(deferred, "orphan")));
    }
    let mut kept = Amount::default();
    rows.iter().filter(|row| row.outcome.is_none()).for_each(|row| kept.add(row.segment.known_bytes()));
    if kept.count > 0 {
        lines.push(format!("Kept {} with no holder in sight, but not proved to be garbage.", some(kept, "segment")));
    }
    let unmanaged = pass.analysis.inventory.breakdown.with_verdict(Verdict::Unmanaged);
    if done.count == 0 && unmanaged.bytes > 0 {
        let unmanaged = some(unmanaged, "segment");
        lines.push(format!("The policy does not cover {unmanaged}; `shmwarden ls --verdict unmanaged` says why."));
    }
    lines
}

/// What to do about the reasons for which objects were kept.
pub fn advice(rows: &[Row]) -> Vec<String> {
    let for_reason = |row: &Row| match row.judgement.reason {
        Reason::PartialView => Some(
            "The view is partial: this is a container, and processes outside it may use the mount. Run this on the \
             host. Or, if nothing else has the mount, as in a pod's only container, add --assume-full-view.",
        ),
        Reason::HiddenProcesses => Some(
            "The view is partial: /proc is mounted with hidepid. Run this as root. Or, if only your own processes use \
             your objects, add --assume-full-view.",
        ),
        Reason::Kernel(KernelAnswer::Denied) => Some("Other users' objects can be collected only by them, or by root."),
        Reason::Custodian { is_watched: false, .. } => Some(
            "A custodian keeps every object that its job could open, unless a running agent saw that the object \
             belongs to another job. They become orphans when it ends.",
        ),
        Reason::Young { .. } => Some("Young objects become orphans with time; --min-age sets how much."),
        _ => None,
    };
    let advice: std::collections::BTreeSet<_> = rows.iter().filter_map(for_reason).collect();
    advice.into_iter().map(String::from).collect()
}
