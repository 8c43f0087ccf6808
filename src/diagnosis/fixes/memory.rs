//! Chooses the fixes for a lack of memory. They depend on whether shared or private memory used it up.

use super::{FixContext, MIB, code, find_segments, programs};
use crate::diagnosis::{Fix, log_facts, sizing};

impl FixContext<'_> {
    pub(super) fn for_memory(&self, higher_limit: Vec<Fix>) -> Vec<Fix> {
        let usage = self.evidence.usage();
        let measured = usage.cgroup_shared_bytes.zip(usage.cgroup_memory).filter(|_| self.is_here);
        let is_mostly_shared = measured.is_some_and(|(shared, memory)| shared > memory.limit / 2)
            || self.log.and_then(log_facts::mostly_shared_memory).is_some();
        let mut first = Vec::new();
        if let Some(memory) = self.evidence.growth.worker_memory {
            first.push(if memory.is_copy_of_parent { code::numpy_index() } else { code::no_worker_cache() });
        } else if self.keeps_tensors() {
            first.extend(self.release_kept_tensors());
        } else if is_mostly_shared && self.hinted("vllm") {
            first.push(programs::smaller_offload(self.memory_limit().map(|limit| limit / 2)));
        } else if is_mostly_shared {
            first.extend(self.gc());
            first.extend(self.hinted("data_loader").then(|| self.use_less_shm(None).remove(0)));
            first.push(find_segments());
        } else if self.hinted("data_loader") {
            first.extend([code::numpy_index(), self.fewer_workers_for_memory()]);
        }
        let mut later = Vec::from_iter(first.is_empty().then(code::less_memory));
        later.extend(self.gc().filter(|_| first.iter().all(|fix| fix.id != "gc")));
        [first, higher_limit, later].concat()
    }

    fn fewer_workers_for_memory(&self) -> Fix {
        let (batch, workers) = self.setting_names();
        Fix::new(
            "less_memory",
            format!("Lower {workers} or {batch}: each worker has its own copy of the dataset and its own batches"),
        )
    }

    /// For a /dev/shm that can hold more than the `memory` bytes that the job may use.
    pub fn fit_shm_to_memory(&self, memory: u64) -> Vec<Fix> {
        let half = sizing::flag_size((memory / 2 / MIB).max(1) * MIB);
        let summary = "Keep the loaders well under the limit; for your batch's shape, this prints how many workers fit";
        let command = format!("shmwarden size 32x3x224x224 --shm-size {half}");
        let more = self.evidence.usage().cgroup_memory.map(|_| self.more_memory()).unwrap_or_default();
        let shrink = format!("Or give /dev/shm a size of {half}, so that a job gets an error instead of being killed");
        let fixes = [Fix::new("size", summary).shell(command)].into_iter().chain(more);
        fixes.chain([Fix::new("smaller_shm", shrink).by_admin()]).collect()
    }
}
