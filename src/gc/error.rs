use std::io;
use std::path::PathBuf;

use crate::model::Stage;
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
