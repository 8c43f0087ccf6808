//! The parts of a node that shmwarden could not read.

use std::collections::BTreeMap;

use strum::VariantArray;

/// A reason why part of the node is not visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum BlindSpot {
    PidNamespace,
    HiddenProcesses,
    DeniedProcesses,
    StuckProcesses,
    PendingProcesses,
    UnreadableMounts,
    UnreadableFolders,
    UnlistedFiles,
    UnsizedSegments,
    IpcNamespaces,
    Cgroups,
    DroppedHits,
}

/// How many things each blind spot hides. A count of zero is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlindSpots(BTreeMap<BlindSpot, u64>);

impl BlindSpots {
    pub fn add(&mut self, spot: BlindSpot, count: u64) {
        if count > 0 {
            *self.0.entry(spot).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(spot, count)| self.add(spot, count));
    }

    pub fn count(&self, spot: BlindSpot) -> u64 {
        self.0.get(&spot).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (BlindSpot, u64)> + '_ {
        self.0.iter().map(|(&spot, &count)| (spot, count))
    }
}

impl BlindSpot {
    pub const ALL: [Self; BlindSpot::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// A noun phrase that says what is not visible and why, with the fix if there is one.
    pub fn describe(self, count: u64) -> String {
        let (noun, rest) = match self {
            Self::PidNamespace => return "processes outside this container (PID namespace)".into(),
            Self::HiddenProcesses => {
                return "other users' processes (/proc has hidepid); run as root to see them".into();
            }
            Self::DeniedProcesses => ("process", "that could not be read (permission denied); run as root to see all"),
            Self::StuckProcesses => ("process", "that could not be read (timed out, perhaps on a hung file system)"),
            Self::PendingProcesses => ("new process", "whose segments have not been read yet"),
            Self::UnreadableMounts => ("mount", "that could not be opened"),
            Self::UnreadableFolders => ("folder", "that could not be listed (permission denied, or nested too deep)"),
            Self::UnlistedFiles => ("file", "beyond scan.max_files_per_user (counted in the bytes, but not listed)"),
            Self::UnsizedSegments => ("mapped segment", "of unknown size (needs CAP_CHECKPOINT_RESTORE on the host)"),
            Self::IpcNamespaces => {
                ("other IPC namespace", "whose unattached System V segments could not be listed (needs CAP_SYS_ADMIN)")
            }
            Self::Cgroups => ("workload", "whose memory cgroup could not be read"),
            Self::DroppedHits => ("limit hit", "that came too fast to be recorded"),
        };
        format!("{} {rest}", crate::text::counted(count, noun))
    }
}
