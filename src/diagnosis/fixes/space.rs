//! Chooses the fixes for a /dev/shm that is too small.

use super::{FixContext, GIB, MIB, code, find_segments, programs};
use crate::diagnosis::Fix;
use crate::diagnosis::log::Figure;
use crate::diagnosis::sizing::{self, DEFAULT_PREFETCH, Loaders};
use crate::text;

/// Used to estimate the size of /dev/shm if the job's workers are not known.
const ASSUMED_WORKERS: u64 = 4;

impl FixContext<'_> {
    pub(super) fn for_full_shm(&self) -> Vec<Fix> {
        let others = self.shm_bytes_of_others();
        let others_use_much = self.shm_size().is_some_and(|size| others > size / 4);
        let is_leak = self.keeps_tensors();
        let mut fixes = Vec::from_iter(is_leak.then(|| self.release_kept_tensors()).into_iter().flatten());
        if others_use_much || self.hinted("listed_leftovers") {
            fixes.extend(self.gc());
        }
        // If the user chose the store's size and /dev/shm is not tiny, the store is what to change.
        let store = programs::fit_ray_store(self.shm_size()).filter(|_| self.hinted("ray"));
        let is_store_too_large = self.hinted("ray_store_size") && self.shm_size() >= Some(2 * GIB);
        fixes.extend(store.clone().filter(|_| is_store_too_large));
        fixes.extend(self.larger_shm(self.advised_shm_size(others)));
        fixes.extend(store.filter(|_| !is_store_too_large));
        fixes.extend(self.rescue_from_small_shm());
        fixes.extend(others_use_much.then(find_segments));
        if !is_leak {
            fixes.extend(self.use_less_shm(self.shm_size().map(|size| size.saturating_sub(others))));
        }
        if !self.is_pytorch() && !others_use_much {
            fixes.extend(self.gc().filter(|_| !self.hinted("listed_leftovers")).into_iter().chain([find_segments()]));
        }
        fixes
    }

    pub(super) fn for_quota(&self) -> Vec<Fix> {
        let own_files = Fix::new(
            "find_segments",
            "Free your own files in /dev/shm; this lists them, also those that ls cannot show",
        )
        .shell("shmwarden ls --user \"$(id -u)\"");
        let quota = self.evidence.usage().shm_quota.filter(|_| self.is_here).map(|quota| quota.limit);
        let less = if self.keeps_tensors() { self.release_kept_tensors() } else { self.use_less_shm(quota) };
        // `run` knows whether the job filled the quota by itself.
        let is_alone = self.evidence.job.is_some() && quota.is_some_and(|quota| self.shm_bytes_of_others() < quota / 4);
        let cleanup = Vec::from_iter(self.gc().into_iter().chain([own_files]));
        match is_alone {
            true => [less, vec![self.larger_quota()], cleanup].concat(),
            false => [cleanup, vec![self.larger_quota()], less].concat(),
        }
    }

    /// The ways for the job itself to fit into `free` bytes.
    pub(super) fn use_less_shm(&self, free: Option<u64>) -> Vec<Fix> {
        if self.hinted("vllm_offload") {
            vec![programs::smaller_offload(free)]
        } else if self.has_loader() {
            let collate = self.framework().is_none().then(code::numpy_collate);
            let fixes = self.fewer_workers(free).into_iter().chain(collate);
            fixes.chain([self.no_workers(), self.smaller_batches()]).collect()
        } else {
            Vec::from_iter(self.is_pytorch().then(code::return_numpy))
        }
    }

    fn loaders(&self, batch_bytes: u64) -> Loaders {
        let prefetch = self.figure(Figure::Prefetch).unwrap_or(DEFAULT_PREFETCH).max(1);
        Loaders { batch_bytes, prefetch, count: self.ranks() }
    }

    /// `None` if no number of workers is known to fit.
    fn fewer_workers(&self, free: Option<u64>) -> Option<Fix> {
        let Some((batch_bytes, free)) = self.batch_bytes().zip(free) else { return Some(self.calculate_workers()) };
        let now = self.loaders(batch_bytes);
        // If the setting that failed seems to fit, the batches are larger than they seem.
        if self.workers().is_some_and(|workers| now.peak_bytes(workers).is_some_and(|peak| peak <= free)) {
            return None;
        }
        let (workers, prefetch) = (1..=DEFAULT_PREFETCH)
            .rev()
            .map(|prefetch| (Loaders { prefetch, ..now }.workers_within(free), prefetch))
            .map(|(fitting, prefetch)| (fitting.min(self.workers().unwrap_or(u64::MAX)), prefetch))
            .find(|&(workers, _)| workers > 0)?;
        let ranks = if now.count > 1 { format!(" for each of {} ranks", now.count) } else { String::new() };
        let (free, batch) = (text::bytes(free), text::bytes(batch_bytes));
        let summary =
            format!("If you cannot change /dev/shm, use the workers that fit in {free}, at {batch} a batch{ranks}");
        Some(Fix::new("fewer_workers", summary).python(self.workers_setting(workers, prefetch)?))
    }

    fn calculate_workers(&self) -> Fix {
        let (batch, workers) = self.setting_names();
        let ranks = Some(self.ranks()).filter(|&ranks| ranks > 1).map(|ranks| format!(" --ranks {ranks}"));
        let summary = format!(
            "Make batches smaller ({batch}), or lower {workers}. For your batch's shape, this prints how many workers fit"
        );
        Fix::new("size", summary).shell(format!("shmwarden size 32x3x224x224{}", ranks.unwrap_or_default()))
    }

    /// The size is generous: a failed job shows only that it needs more than it had, and unused space in
    /// a tmpfs costs nothing. `others` is the space that other jobs use.
    fn advised_shm_size(&self, others: u64) -> u64 {
        let (current, stated) = (self.shm_size(), self.figure(Figure::Needed));
        let workers = self.workers().unwrap_or(ASSUMED_WORKERS).max(1);
        let estimated = self.batch_bytes().map(|bytes| match self.is_pytorch() {
            true => self.loaders(bytes).peak_bytes(workers).unwrap_or(bytes),
            false => bytes,
        });
        let needed = stated.max(estimated).unwrap_or(0).saturating_add(others);
        let minimum = sizing::shm_size_for_peak(needed.max(current.unwrap_or(0)));
        let usual = if estimated.is_some() && current.is_some() { 2 * GIB } else { 8 * GIB };
        let doubled = current.filter(|_| stated.is_none()).map_or(0, |current| current.saturating_mul(2));
        let memory = self.evidence.usage().memory_ceiling().filter(|_| self.is_here).or(self.memory_limit());
        let half_of_memory = memory.map_or(u64::MAX, |memory| {
            let step = if memory >= 2 * GIB { GIB } else { 64 * MIB };
            memory / 2 / step * step
        });
        minimum.max(usual.max(doubled).min(half_of_memory))
    }
}
