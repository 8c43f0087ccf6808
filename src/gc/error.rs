//! The errors that end a collection pass.

use std::io;
use std::path::PathBuf;

use crate::model::GcStage;
use crate::probe::ProbeError;

#[derive(Debug, thiserror::Error)]
pub enum GcError {
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error("cannot write the audit log {}, so nothing more is removed: {source}", path.display())]
    Audit { path: PathBuf, source: io::Error },
}

impl GcError {
    pub fn stage(&self) -> GcStage {
        match self {
            Self::Probe(_) => GcStage::Scan,
            Self::Audit { .. } => GcStage::Audit,
        }
    }
}
