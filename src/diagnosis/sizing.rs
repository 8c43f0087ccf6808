//! How much shared memory a DataLoader needs.

use serde::Serialize;

use crate::model::{SharedUsage, Usage};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// PyTorch's default `prefetch_factor`.
pub const DEFAULT_PREFETCH: u64 = 2;
/// Besides the prefetched batches, the training loop holds one batch while it receives the next.
const BATCHES_IN_LOOP: u64 = 2;

/// For each worker, the rank keeps the pipes of a queue and of a process open.
const FDS_PER_WORKER: u64 = 4;
/// An allowance for the rank's own files, sockets and devices.
const RESERVED_FDS: u64 = 128;

/// The highest soft limit that `run --rescue` sets. Some programs close every possible descriptor before `exec`, which
/// takes minutes under a limit of 2^30. Each tensor also needs a mapping, and few systems allow more mappings than this.
pub const MAX_RESCUE_FDS: u64 = 1 << 20;

/// DataLoaders that share one /dev/shm.
#[derive(Clone, Copy, Debug)]
pub struct Loaders {
    pub batch_bytes: u64,
    /// `prefetch_factor`.
    pub prefetch: u64,
    /// How many loaders run at once.
    pub count: u64,
}

impl Loaders {
    pub fn one(batch_bytes: u64) -> Self {
        Self { batch_bytes, prefetch: DEFAULT_PREFETCH, count: 1 }
    }

    /// The most batches alive at once. Without workers, batches never leave the process.
    pub fn batches(self, workers: u64) -> Option<u64> {
        match workers {
            0 => Some(0),
            _ => workers.checked_mul(self.prefetch)?.checked_add(BATCHES_IN_LOOP)?.checked_mul(self.count),
        }
    }

    pub fn peak_bytes(self, workers: u64) -> Option<u64> {
        self.batches(workers)?.checked_mul(self.batch_bytes)
    }

    /// The most workers that each loader can have within `bytes`.
    pub fn workers_within(self, bytes: u64) -> u64 {
        (bytes / self.count / self.batch_bytes.max(1)).saturating_sub(BATCHES_IN_LOOP) / self.prefetch
    }
}

/// Under `--rescue`, Python's locks and OpenMP still need a few pages of /dev/shm.
pub const MIN_RESCUE_FREE_BYTES: u64 = 1 << 20;

/// The free space in /dev/shm, if a job would use it up long before its memory. A host's usual /dev/shm has half of the
/// memory, and is not small.
pub fn small_shm_free_bytes(usage: &SharedUsage) -> Option<u64> {
    const ASSUMED_NODE_BYTES: u64 = 64 * GIB;
    let free = [usage.shm_bytes, usage.shm_quota].into_iter().flatten().map(Usage::free).min()?;
    let of_node = usage.node_memory.map_or(ASSUMED_NODE_BYTES, |memory| memory.limit) / 5 * 2;
    let of_cgroup = usage.cgroup_memory.map_or(u64::MAX, |memory| memory.limit / 10 * 9);
    (free < of_node.min(of_cgroup)).then_some(free)
}

/// What caps the number of workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Shm,
    Memory,
    OpenFds,
    Cpus,
}

/// What a machine has free for loaders. `None` is unknown or unlimited.
#[derive(Clone, Copy, Debug, Default)]
pub struct FreeResources {
    pub shm_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub fds: Option<u64>,
    pub cpus: Option<u64>,
}

impl FreeResources {
    /// The most workers per loader that each bound allows. A batch has `tensors` tensors, each with a descriptor.
    pub fn workers(self, loaders: Loaders, ranks: u64, tensors: u64) -> Vec<(Bound, u64)> {
        let by_fds = |fds: u64| {
            let per_loader = fds.saturating_sub(RESERVED_FDS) / (loaders.count / ranks);
            per_loader.saturating_sub(BATCHES_IN_LOOP * tensors) / (loaders.prefetch * tensors + FDS_PER_WORKER)
        };
        // Each rank needs a CPU of its own, but one worker still hides the wait for the disk.
        let by_cpus = |cpus: u64| (cpus.saturating_sub(ranks) / loaders.count).max(1);
        let bounds = [
            (Bound::Shm, self.shm_bytes.map(|bytes| loaders.workers_within(bytes))),
            (Bound::Memory, self.memory_bytes.map(|bytes| loaders.workers_within(bytes))),
            (Bound::OpenFds, self.fds.map(by_fds)),
            (Bound::Cpus, self.cpus.map(by_cpus)),
        ];
        bounds.into_iter().filter_map(|(bound, workers)| Some((bound, workers?))).collect()
    }
}

/// A round size for /dev/shm: `peak` plus a quarter, for the other libraries that use the mount.
pub fn shm_size_for_peak(peak: u64) -> u64 {
    let needed = peak.saturating_add(peak / 4).max(1);
    let step = if needed > GIB { GIB } else { 64 * MIB };
    needed.div_ceil(step).saturating_mul(step)
}

/// A size in the format of Docker and `mount`, rounded up: `512m`, `8g`.
pub fn flag_size(bytes: u64) -> String {
    if bytes.is_multiple_of(GIB) { format!("{}g", bytes / GIB) } else { format!("{}m", bytes.div_ceil(MIB)) }
}

/// A size in the format of Kubernetes: `512Mi`, `8Gi`.
pub fn quantity(bytes: u64) -> String {
    flag_size(bytes).to_uppercase() + "i"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_within_is_the_largest_count_that_fits() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let loaders =
                Loaders { batch_bytes: random.u64(1..500), prefetch: random.u64(1..5), count: random.u64(1..9) };
            let bytes = random.u64(..100_000);
            let workers = loaders.workers_within(bytes);
            assert!(loaders.peak_bytes(workers).unwrap() <= bytes);
            assert!(loaders.peak_bytes(workers + 1).unwrap() > bytes);
        }
    }

    #[test]
    fn each_limit_of_the_machine_bounds_the_workers() {
        let free =
            FreeResources { shm_bytes: Some(64 * GIB), memory_bytes: Some(16 * GIB), fds: Some(1024), cpus: Some(64) };
        let loaders = Loaders { batch_bytes: 128 * MIB, prefetch: 2, count: 8 };
        let expected = [(Bound::Shm, 31), (Bound::Memory, 7), (Bound::OpenFds, 3), (Bound::Cpus, 7)];
        assert_eq!(free.workers(loaders, 8, 100), expected);
    }

    #[test]
    fn sizes_are_round_and_never_too_small() {
        let sizes = [0, 100 * MIB, 2646 * MIB].map(shm_size_for_peak);
        assert_eq!(sizes.map(flag_size), ["64m", "128m", "4g"]);
        assert_eq!(sizes.map(quantity), ["64Mi", "128Mi", "4Gi"]);
    }
}
