//! The verdicts, and the reason for each as a code and as a sentence. `docs/safety.md` has a table of the codes.

use std::time::Duration;

use serde::Serialize;
use strum::{IntoStaticStr, VariantNames};

use super::Mismatch;
use super::jobs::Role;
use crate::analysis::policy::{Policy, RuleId};
use crate::model::{Pid, ProcessId, Segment, Snapshot};
use crate::producers::{Collected, Producer, TORCH_MANAGER};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, IntoStaticStr, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// A process holds it
    #[value(name = "in_use", alias = "in-use")]
    InUse,
    /// No process holds it, but it is too young, or its creator or a custodian still runs
    Waiting,
    /// Proved to be garbage
    Orphan,
    /// No rule collects it, or a rule protects it
    Unmanaged,
    /// The evidence is incomplete
    Unknown,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The outcome of test 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum KernelAnswer {
    Unheld,
    #[strum(serialize = "hidden_holder")]
    Held,
    /// The object was written, replaced or removed after it was listed.
    Changed,
    /// No process has the file open, but its content is not what the producer writes.
    ForeignContent,
    /// The content matches, but a person may have chosen the name, and the producer was not seen to hold the file.
    AmbiguousName,
    #[strum(serialize = "lease_denied")]
    Denied,
    /// Leases are switched off, or this kernel refuses all of them on tmpfs.
    LeasesUnusable,
    #[strum(serialize = "lease_failed")]
    Failed,
    #[strum(serialize = "lease_pending")]
    NotAsked,
}

/// Why a segment has its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Held,
    GroupInUse,
    GroupKept(Verdict),
    GroupUnlisted,
    NotCovered,
    ProducerMismatch(Mismatch),
    MountBehindSymlink,
    MountHasOtherPath,
    Protected(RuleId),
    MayBeProtected(RuleId),
    PartialView,
    HiddenProcesses,
    UnreadProcess(Pid),
    /// This process serves the mount to a virtual machine or a sandbox.
    SharedWithGuest(ProcessId),
    #[strum(serialize = "creator_alive")]
    Creator(ProcessId),
    /// `is_watched` is false if no agent runs. There is then less evidence to exclude a custodian.
    #[strum(serialize = "custodian_alive")]
    Custodian {
        process: ProcessId,
        role: Role,
        is_watched: bool,
    },
    #[strum(serialize = "too_young")]
    Young {
        min_age: Duration,
    },
    Kernel(KernelAnswer),
    Orphan(RuleId),
}

impl Reason {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::Held | Self::Kernel(KernelAnswer::Held) => Verdict::InUse,
            Self::GroupInUse | Self::Creator(_) | Self::Custodian { .. } | Self::Young { .. } => Verdict::Waiting,
            Self::Kernel(KernelAnswer::Changed) => Verdict::Waiting,
            Self::NotCovered | Self::ProducerMismatch(_) | Self::Protected(_) => Verdict::Unmanaged,
            Self::MountBehindSymlink | Self::MountHasOtherPath => Verdict::Unmanaged,
            Self::Kernel(KernelAnswer::ForeignContent | KernelAnswer::AmbiguousName) => Verdict::Unmanaged,
            Self::MayBeProtected(_) | Self::PartialView | Self::HiddenProcesses | Self::UnreadProcess(_) => {
                Verdict::Unknown
            }
            Self::GroupUnlisted | Self::SharedWithGuest(_) | Self::Kernel(_) => Verdict::Unknown,
            Self::GroupKept(verdict) => verdict,
            Self::Orphan(_) => Verdict::Orphan,
        }
    }

    /// A stable code such as `creator_alive`, for the `reason` label of metrics.
    pub fn code(self) -> &'static str {
        match self {
            Self::Kernel(answer) => answer.into(),
            reason => reason.into(),
        }
    }

    pub(super) fn for_rest_of_group(self) -> Self {
        match (self, self.verdict()) {
            (Self::GroupInUse, _) | (_, Verdict::InUse) => Self::GroupInUse,
            (_, verdict) => Self::GroupKept(verdict),
        }
    }

    pub fn describe(
        self,
        segment: Option<&Segment>,
        producer: &Producer,
        snapshot: &Snapshot,
        policy: &Policy,
    ) -> String {
        let process_name = |id: ProcessId| {
            format!("{} {}", snapshot.process(id).map_or("process", |process| &process.command), id.pid)
        };
        let name = &producer.name;
        let why = match self {
            Self::Held => {
                let mut holders = segment.into_iter().flat_map(|segment| snapshot.inventory.holders_of(segment));
                let first = holders.next().map_or("a process".into(), |holder| process_name(holder.id));
                return match holders.count() as u64 {
                    0 => format!("held by {first}"),
                    more => format!("held by {first} and {}", text::counted(more, "other")),
                };
            }
            Self::Orphan(rule) => {
                return format!("no process holds it or still needs it, and {} collects it", policy.rule_name(rule));
            }
            Self::GroupInUse => "another file of its group is in use".into(),
            Self::GroupKept(_) => "another file of its group is kept".into(),
            Self::GroupUnlisted => "its mount has too many files to list, so its group may have other files".into(),
            Self::NotCovered if producer.collected == Collected::OnRequest => {
                format!("{name} is collected only if a rule names it, because {}", producer.caution)
            }
            Self::NotCovered => producer.caution.into(),
            Self::ProducerMismatch(mismatch) => {
                let difference = match mismatch {
                    Mismatch::Place => "its location or file type is wrong".into(),
                    Mismatch::Name => "the name is too long or has an impossible pid".into(),
                    Mismatch::Type => format!("it is not a {}", if producer.folder { "folder" } else { "file" }),
                    Mismatch::Links => "it has a second hard link".into(),
                    Mismatch::Mode(mode) => format!("its mode is {mode:04o}, not {:04o}", producer.mode),
                    Mismatch::Contents => {
                        "a file in it is another user's, write-protected, hard-linked or has an unexpected name".into()
                    }
                };
                format!("it has a {name} name, but {difference}")
            }
            Self::MountBehindSymlink => "its mount is reached through a symbolic link".into(),
            Self::MountHasOtherPath => {
                "the host uses its mount under another path; add that path to scan.extra_mounts to collect there".into()
            }
            Self::Protected(rule) => format!("{} protects it", policy.rule_name(rule)),
            Self::MayBeProtected(rule) => {
                format!("{} may protect it, since its workload or user is unknown", policy.rule_name(rule))
            }
            Self::PartialView => "the view is partial: processes outside this container may use the mount".into(),
            Self::HiddenProcesses => "the view is partial: /proc hides other users' processes".into(),
            Self::UnreadProcess(pid) => format!("process {pid} could not be read, and may need it"),
            Self::SharedWithGuest(id) => {
                format!(
                    "the view is partial: {} may share the mount with a virtual machine or a sandbox",
                    process_name(id)
                )
            }
            Self::Creator(id) => format!("{}, which may have made it, still runs", process_name(id)),
            Self::Custodian { process, role, is_watched } => {
                let custodian = match role {
                    Role::Manager => format!("{TORCH_MANAGER} {}", process.pid),
                    Role::Tracker => format!("Python's resource_tracker {}", process.pid),
                    Role::Untracked | Role::Program => process_name(process),
                };
                let note = if is_watched { "" } else { " (no agent saw which job made it)" };
                format!("{custodian} still runs and may pass it to another process{note}")
            }
            Self::Young { min_age } => {
                format!("it is too young; it must be unneeded and untouched for {}", text::duration(min_age))
            }
            Self::Kernel(answer) => answer.describe().into(),
        };
        format!("kept: {why}")
    }
}

impl KernelAnswer {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Unheld => "the kernel confirms that no process has it open",
            Self::Held => "the kernel reports that a process has it open",
            Self::Changed => "it has changed since it was listed",
            Self::ForeignContent => "it has a producer's name, but not the content that the producer writes",
            Self::AmbiguousName => "a person may have chosen its name, and its producer was not seen to hold it",
            Self::Denied => "only its owner or root can check whether a process has it open",
            Self::LeasesUnusable => "file leases do not work here (they need Linux 5.3 and fs.leases-enable=1)",
            Self::Failed => "the check whether a process has it open failed",
            Self::NotAsked => "the check whether a process has it open has not run yet",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_list_every_reason_code_and_no_other() {
        let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/safety.md")).unwrap();
        let section = docs.split("\n## ").find(|section| section.starts_with("Why was this segment kept?")).unwrap();
        let mut documented: Vec<_> =
            section.lines().filter_map(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0)).collect();
        // Two variants are never a code: `Kernel` uses its answer's code, and the answer `Unheld` becomes `Orphan`.
        let mut codes = [Reason::VARIANTS, KernelAnswer::VARIANTS].concat();
        codes.retain(|code| !["kernel", "unheld"].contains(code));
        documented.sort_unstable();
        codes.sort_unstable();
        assert_eq!(documented, codes);
    }
}
