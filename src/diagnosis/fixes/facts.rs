//! What the log and the measurements together say about the job. Measurements count only if they are of its host.

use super::FixContext;
use crate::diagnosis::evidence::JobStatus;
use crate::diagnosis::log::Figure;
use crate::model::{ShmFile, Usage};

impl FixContext<'_> {
    pub(super) fn hinted(&self, hint: &str) -> bool {
        self.log.is_some_and(|log| log.hints.contains(hint))
    }

    pub(super) fn figure(&self, figure: Figure) -> Option<u64> {
        self.log?.figures.get(figure)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.matches.iter().flat_map(|found| &found.names)
    }

    /// The existing files that the errors name.
    pub(super) fn named_files(&self) -> impl Iterator<Item = &ShmFile> {
        self.names().filter_map(|name| self.evidence.file(name))
    }

    /// Without an error text, PyTorch is the best guess unless the process was seen to hold no tensors.
    pub(super) fn is_pytorch(&self) -> bool {
        let tensor_counts = || self.evidence.processes.tensor_counts();
        match self.matches.first() {
            _ if !self.may_be_pytorch => false,
            Some(first) if first.message.program == "PyTorch" => true,
            _ if tensor_counts().any(|tensors| tensors.all > 0) || self.hinted("data_loader") => true,
            // A server's user has no loop and no DataLoader.
            _ if self.hinted("vllm") => false,
            Some(first) => {
                self.hinted("pytorch") && ["Any program", "Python"].contains(&first.message.program.as_str())
            }
            None => self.hinted("pytorch") || tensor_counts().next().is_none(),
        }
    }

    /// Whether the tensors come from a pool of processes.
    pub(super) fn has_pool(&self) -> bool {
        self.hinted("pool") && !self.hinted("data_loader")
    }

    /// A DataLoader is the best guess for PyTorch, since a worker's traceback often does not show it.
    pub(super) fn has_loader(&self) -> bool {
        self.is_pytorch() && !self.has_pool()
    }

    /// Whether `shmwarden ps` can still show a process of the job.
    pub(super) fn still_runs(&self) -> bool {
        let processes = &self.evidence.processes;
        match self.evidence.job {
            Some(job) => job.status == JobStatus::Running,
            None => self.log.is_none() || processes.fds.is_some() || processes.mappings.is_some(),
        }
    }

    pub(super) fn mount(&self) -> Option<Usage> {
        self.evidence.usage().shm_bytes.filter(|_| self.is_here)
    }

    /// The largest size of /dev/shm that is known to be too small.
    pub(super) fn shm_size(&self) -> Option<u64> {
        self.mount().map(|mount| mount.limit).max(self.figure(Figure::ShmSize)).max(self.figure(Figure::ShmFree))
    }

    /// The space in /dev/shm that the job does not hold.
    pub(super) fn shm_bytes_of_others(&self) -> u64 {
        let measured = self.evidence.job.map_or(self.mount().map(|mount| mount.used), |job| job.shm_bytes_of_others);
        measured.or(self.figure(Figure::ShmUsed)).unwrap_or(0)
    }

    pub(super) fn memory_limit(&self) -> Option<u64> {
        let measured = self.evidence.usage().cgroup_memory.filter(|_| self.is_here).map(|memory| memory.limit);
        measured.max(self.log.and_then(|log| log.figures.memory_limit()))
    }

    /// The workers of each rank.
    pub(super) fn workers(&self) -> Option<u64> {
        self.evidence.job.and_then(|job| job.workers).or(self.figure(Figure::Workers))
    }

    /// The training processes that share this /dev/shm.
    pub(super) fn ranks(&self) -> u64 {
        let stated = self.log.and_then(|log| log.figures.ranks());
        self.evidence.job.map(|job| job.ranks).max(stated).unwrap_or(1).max(1)
    }

    /// A lower bound: the largest single allocation that is known, or the smallest batch that was seen.
    pub(super) fn batch_bytes(&self) -> Option<u64> {
        let files = self.named_files().map(|file| file.size_bytes);
        let requests = self.matches.iter().filter_map(|found| found.bytes);
        let measured = self.evidence.job.and_then(|job| job.largest_segment_bytes.max(job.batch_bytes));
        files.chain(requests).chain(measured).max().filter(|&bytes| bytes > 0)
    }
}
