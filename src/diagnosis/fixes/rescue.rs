//! Offers `run --rescue` where it would work.

use super::FixContext;
use crate::diagnosis::{Fix, sizing};
use crate::model::{Cause, SharedUsage, Usage};
use crate::producers::torch_name::TorchName;

impl FixContext<'_> {
    pub(super) fn rescue_from_small_shm(&self) -> Option<Fix> {
        let here = if self.is_here { *self.evidence.usage() } else { SharedUsage::default() };
        let shm_bytes = self.shm_size().map(|limit| Usage { used: self.shm_bytes_of_others(), limit });
        let is_small =
            shm_bytes.is_none() || sizing::small_shm_free_bytes(&SharedUsage { shm_bytes, ..here }).is_some();
        // Only `run` knows which part of a full mount is not the job's.
        let has_room =
            self.evidence.job.is_none() || shm_bytes.is_none_or(|mount| mount.free() >= sizing::MIN_RESCUE_FREE_BYTES);
        let summary = "If you cannot change /dev/shm, keep PyTorch's tensors out of it; this needs no root";
        self.rescue(summary).filter(|_| is_small && has_room && self.tensors_did_not_fit())
    }

    pub(super) fn rescue_from_soft_limit(&self) -> Option<Fix> {
        let limits = self.evidence.fd_limit().zip(self.evidence.fd_hard_limit()).filter(|_| self.is_here);
        let can_rise = limits.is_none_or(|(soft, hard)| soft < hard.min(sizing::MAX_RESCUE_FDS));
        self.rescue("Or have shmwarden raise the limit for this job").filter(|_| can_rise)
    }

    fn rescue(&self, summary: &str) -> Option<Fix> {
        let is_in_use =
            self.evidence.settings.has_rescue_flag || self.evidence.rescued_bytes().is_some() || self.hinted("rescue");
        // `doctor` has no log and no command to repeat, and a hosted notebook's user does not start its process.
        let has_command = self.evidence.job.is_some() || self.log.is_some() && !self.hinted("notebook");
        let applies = has_command && self.is_pytorch() && !self.hinted("macos") && !is_in_use;
        applies.then(|| Fix::new("rescue", summary).shell("shmwarden run --rescue -- python train.py"))
    }

    /// A bus error does not say whose file did not fit, so any sign of another library's files counts against tensors.
    fn tensors_did_not_fit(&self) -> bool {
        let messages = || self.matches.iter().map(|found| found.message);
        if messages().any(|message| !["PyTorch", "Any program", "Python"].contains(&message.program.as_str())) {
            return false;
        }
        let files = self.evidence.files.present.iter().filter(|file| TorchName::parse(file.name.as_bytes()).is_none());
        let other_bytes = files.map(|file| file.size_bytes).fold(0, u64::saturating_add);
        let has_other_files = self.shm_size().is_some_and(|size| other_bytes > size / 2)
            || self.hinted("python_shm")
            || self.hinted("ray");
        let has_tensors = self.hinted("data_loader")
            || self.evidence.processes.tensor_counts().any(|tensors| tensors.all > 0)
            || messages().any(|message| message.program == "PyTorch");
        messages().any(|message| message.program == "PyTorch" && message.proves(Cause::ShmFull))
            || has_tensors && !has_other_files
    }
}
