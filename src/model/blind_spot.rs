use std::collections::BTreeMap;

/// A way in which part of the node can be out of sight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

/// How many things are out of sight in each way. Ways with none are left out.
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
    pub const ALL: [Self; 12] = [
        Self::PidNamespace,
        Self::HiddenProcesses,
        Self::DeniedProcesses,
        Self::StuckProcesses,
        Self::PendingProcesses,
        Self::UnreadableMounts,
        Self::UnreadableFolders,
        Self::UnlistedFiles,
        Self::UnsizedSegments,
        Self::IpcNamespaces,
        Self::Cgroups,
        Self::DroppedHits,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::PidNamespace => "pid_namespace",
            Self::HiddenProcesses => "hidden_processes",
            Self::DeniedProcesses => "denied_processes",
            Self::StuckProcesses => "stuck_processes",
            Self::PendingProcesses => "pending_processes",
            Self::UnreadableMounts => "unreadable_mounts",
            Self::UnreadableFolders => "unreadable_folders",
            Self::UnlistedFiles => "unlisted_files",
            Self::UnsizedSegments => "unsized_segments",
            Self::IpcNamespaces => "ipc_namespaces",
            Self::Cgroups => "cgroups",
            Self::DroppedHits => "dropped_hits",
        }
    }

    /// What is out of sight and, where something helps, what.
    pub fn describe(self, count: u64) -> String {
        let some = |noun| crate::text::counted(count, noun);
        match self {
            Self::PidNamespace => "processes outside this container (PID namespace)".into(),
            Self::HiddenProcesses => {
                "other users' processes, which /proc hides (hidepid); run as root to see them".into()
            }
            Self::DeniedProcesses => {
                format!("what is held by {}: permission denied; run as root to see all", some("process"))
            }
            Self::StuckProcesses => format!("{} that did not answer, perhaps on a hung file system", some("process")),
            Self::PendingProcesses => format!("what is held by {} not read yet", some("new process")),
            Self::UnreadableMounts => format!("the files of {} that could not be opened", some("mount")),
            Self::UnreadableFolders => {
                format!("the files of {}, closed to this user or nested too deep", some("folder"))
            }
            Self::UnlistedFiles => {
                format!("{} past scan.max_files_per_user, counted in the bytes but not listed", some("file"))
            }
            Self::UnsizedSegments => {
                format!(
                    "the size of {} held only by mapping, which takes CAP_CHECKPOINT_RESTORE on the host",
                    some("segment")
                )
            }
            Self::IpcNamespaces => {
                format!("unattached System V segments in {}, which takes CAP_SYS_ADMIN", some("other IPC namespace"))
            }
            Self::Cgroups => format!("the memory of {} without a readable memory cgroup", some("workload")),
            Self::DroppedHits => format!("{} that came too fast to be recorded", some("limit hit")),
        }
    }
}
