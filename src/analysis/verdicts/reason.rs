//! Verdicts, and the reasons for them in plain words.

use std::time::Duration;

use serde::Serialize;

use super::Mismatch;
use super::jobs::Role;
use crate::analysis::policy::{Policy, RuleId};
use crate::model::{Pid, ProcessId, Segment, Snapshot};
use crate::producers::{Collected, Producer, TORCH_MANAGER};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// A process holds it
    #[value(name = "in_use", alias = "in-use")]
    InUse,
    /// Nobody holds it, but it is young, or its creator or a custodian lives
    Waiting,
    /// Proved to be garbage
    Orphan,
    /// No policy covers it, or one protects it
    Unmanaged,
    /// The evidence is incomplete
    Unknown,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InUse => "in_use",
            Self::Waiting => "waiting",
            Self::Orphan => "orphan",
            Self::Unmanaged => "unmanaged",
            Self::Unknown => "unknown",
        }
    }
}

/// The outcome of test 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelAnswer {
    Unheld,
    Held,
    /// It was written, replaced or removed since it was listed.
    Changed,
    /// Nobody has it open, but its content is not what its producer writes.
    ForeignContent,
    /// Its content fits, but its name may be a word, and its producer was not seen to hold it.
    AmbiguousName,
    Denied,
    /// Leases are switched off, or this kernel refuses all of them on tmpfs.
    LeasesUnusable,
    Failed,
    NotAsked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Held,
    GroupInUse,
    GroupKept(Verdict),
    GroupUnlisted,
    NotCovered,
    UnlikeItsProducers(Mismatch),
    BehindLink,
    Borrowed,
    Protected(RuleId),
    MayBeProtected(RuleId),
    PartialView,
    HiddenProcesses,
    UnreadProcess(Pid),
    /// This process serves the mount to a virtual machine or a sandbox.
    PassedOn(ProcessId),
    Creator(ProcessId),
    /// Without an agent that `is_watched`, there is less evidence against a custodian.
    Custodian {
        process: ProcessId,
        role: Role,
        is_watched: bool,
    },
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
            Self::NotCovered | Self::UnlikeItsProducers(_) | Self::Protected(_) => Verdict::Unmanaged,
            Self::BehindLink | Self::Borrowed => Verdict::Unmanaged,
            Self::Kernel(KernelAnswer::ForeignContent | KernelAnswer::AmbiguousName) => Verdict::Unmanaged,
            Self::MayBeProtected(_) | Self::PartialView | Self::HiddenProcesses | Self::UnreadProcess(_) => {
                Verdict::Unknown
            }
            Self::GroupUnlisted | Self::PassedOn(_) | Self::Kernel(_) => Verdict::Unknown,
            Self::GroupKept(verdict) => verdict,
            Self::Orphan(_) => Verdict::Orphan,
        }
    }

    /// In few words that name nobody, so that it can be a label.
    pub fn summary(self) -> &'static str {
        match self {
            Self::Held => "a process holds it",
            Self::GroupInUse | Self::GroupKept(_) | Self::GroupUnlisted => "it stays with its group",
            Self::NotCovered => "no policy covers it",
            Self::UnlikeItsProducers(_) => "it is unlike what its producer makes",
            Self::BehindLink | Self::Borrowed => "its mount has other uses",
            Self::Protected(_) => "a rule protects it",
            Self::MayBeProtected(_) => "a rule may protect it",
            Self::PartialView | Self::HiddenProcesses | Self::PassedOn(_) => "the view is partial",
            Self::UnreadProcess(_) => "a process could not be read",
            Self::Creator(_) => "its creator may still run",
            Self::Custodian { .. } => "a custodian may still deliver it",
            Self::Young { .. } => "it is young",
            Self::Kernel(answer) => answer.in_words(),
            Self::Orphan(_) => "nobody can still come for it",
        }
    }

    pub(super) fn for_rest_of_group(self) -> Self {
        match (self, self.verdict()) {
            (Self::GroupInUse, _) | (_, Verdict::InUse) => Self::GroupInUse,
            (_, verdict) => Self::GroupKept(verdict),
        }
    }

    pub fn in_words(
        self,
        segment: Option<&Segment>,
        producer: &Producer,
        snapshot: &Snapshot,
        policy: &Policy,
    ) -> String {
        let who = |id: ProcessId| {
            format!("{} {}", snapshot.process(id).map_or("process", |process| &process.command), id.pid)
        };
        let name = &producer.name;
        let why = match self {
            Self::Held => {
                let mut holders = segment.into_iter().flat_map(|segment| snapshot.inventory.holders_of(segment));
                let first = holders.next().map_or("a process".into(), |holder| who(holder.id));
                return match holders.count() as u64 {
                    0 => format!("held by {first}"),
                    more => format!("held by {first} and {}", text::counted(more, "other")),
                };
            }
            Self::Orphan(rule) => {
                return format!(
                    "no process holds it or can still come for it, and {} collects it",
                    policy.rule_name(rule)
                );
            }
            Self::GroupInUse => "another file of its group is in use".into(),
            Self::GroupKept(_) => "another file of its group is kept".into(),
            Self::GroupUnlisted => "its mount has too many files to be sure of the rest of its group".into(),
            Self::NotCovered if producer.collected == Collected::OnRequest => {
                format!("{name} is collected only under a rule that names it, since {}", producer.caution)
            }
            Self::NotCovered => producer.caution.into(),
            Self::UnlikeItsProducers(mismatch) => {
                let but = match mismatch {
                    Mismatch::Place => "not the place or the type of one".into(),
                    Mismatch::Name => "not one that can have been made".into(),
                    Mismatch::Type => format!("is not a {}", if producer.folder { "folder" } else { "file" }),
                    Mismatch::Links => "also a second link".into(),
                    Mismatch::Mode(mode) => format!("the mode {mode:04o} in place of {:04o}", producer.mode),
                    Mismatch::Contents => {
                        "holds a file that is another user's, write-protected, linked twice or not the producer's"
                            .into()
                    }
                };
                format!("it has a {name} name, but {but}")
            }
            Self::BehindLink => "its mount is reached through a symbolic link".into(),
            Self::Borrowed => "the host uses its mount under another path; scan.extra_mounts can name that".into(),
            Self::Protected(rule) => format!("{} protects it", policy.rule_name(rule)),
            Self::MayBeProtected(rule) => {
                format!("{} may protect it: its workload or user is not known", policy.rule_name(rule))
            }
            Self::PartialView => "the view is partial: processes outside this container may use the mount".into(),
            Self::HiddenProcesses => "the view is partial: /proc hides other users' processes".into(),
            Self::UnreadProcess(pid) => format!("process {pid} could not be read, and may need it"),
            Self::PassedOn(id) => {
                format!("the view is partial: {} may share the mount with a virtual machine or a sandbox", who(id))
            }
            Self::Creator(id) => format!("{}, which may have made it, still runs", who(id)),
            Self::Custodian { process, role, is_watched } => {
                let custodian = match role {
                    Role::Manager => format!("{TORCH_MANAGER} {}", process.pid),
                    Role::Tracker => format!("Python's resource_tracker {}", process.pid),
                    Role::Untracked | Role::Program => who(process),
                };
                let doubt = if is_watched { "" } else { " (no agent saw who made it)" };
                format!("{custodian} may still deliver it{doubt}")
            }
            Self::Young { min_age } => {
                format!("it has not yet been seen unneeded and untouched for {}", text::duration(min_age))
            }
            Self::Kernel(answer) => answer.in_words().into(),
        };
        format!("kept: {why}")
    }
}

impl KernelAnswer {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Unheld => "the kernel confirms that nobody has it open",
            Self::Held => "the kernel says that somebody has it open",
            Self::Changed => "it has changed since it was listed",
            Self::ForeignContent => "it has a producer's name, but not the content that the producer writes",
            Self::AmbiguousName => "a person may have chosen its name, and its producer was not seen to hold it",
            Self::Denied => "only its owner or root can prove that nobody has it open",
            Self::LeasesUnusable => "file leases do not work here (they need Linux 5.3 and fs.leases-enable=1)",
            Self::Failed => "the kernel could not be asked whether somebody has it open",
            Self::NotAsked => "the kernel has not been asked yet whether somebody has it open",
        }
    }
}
