use std::io;
use std::path::PathBuf;

use crate::probe::ProbeError;

#[derive(Debug, thiserror::Error)]
pub enum GcError {
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error("cannot write the audit log {}, so nothing more is removed: {source}", path.display())]
    Audit { path: PathBuf, source: io::Error },
}

impl GcError {
    pub fn stage(&self) -> Stage {
        match self {
            Self::Probe(_) => Stage::Scan,
            Self::Audit { .. } => Stage::Audit,
        }
    }
}

/// Where a pass can fail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Scan,
    Audit,
    Permission,
    Remove,
}

impl Stage {
    pub const ALL: [Self; 4] = [Self::Scan, Self::Audit, Self::Permission, Self::Remove];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Scan => "scan",
            Self::Audit => "audit",
            Self::Permission => "permission",
            Self::Remove => "remove",
        }
    }
}
