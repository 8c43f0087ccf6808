//! How much shared memory a DataLoader needs.

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Besides the prefetched batches, the loop holds one and is being handed the next.
const BATCHES_IN_HAND: u64 = 2;

/// DataLoaders that share one /dev/shm.
#[derive(Clone, Copy, Debug)]
pub struct Loaders {
    pub batch_bytes: u64,
    /// `prefetch_factor`.
    pub prefetch: u64,
    /// How many run at once.
    pub count: u64,
}

impl Loaders {
    pub fn one(batch_bytes: u64) -> Self {
        Self { batch_bytes, prefetch: 2, count: 1 }
    }

    /// The most batches alive at once. Without workers, batches never leave the process.
    pub fn batches(self, workers: u64) -> Option<u64> {
        match workers {
            0 => Some(0),
            _ => workers.checked_mul(self.prefetch)?.checked_add(BATCHES_IN_HAND)?.checked_mul(self.count),
        }
    }

    pub fn peak_bytes(self, workers: u64) -> Option<u64> {
        self.batches(workers)?.checked_mul(self.batch_bytes)
    }

    /// The most workers that each loader can have within `bytes`.
    pub fn workers_within(self, bytes: u64) -> u64 {
        (bytes / self.count / self.batch_bytes.max(1)).saturating_sub(BATCHES_IN_HAND) / self.prefetch
    }
}

/// A round size for a /dev/shm that holds `peak` with a quarter to spare, for the libraries that
/// use it too.
pub fn shm_size_for_peak(peak: u64) -> u64 {
    let needed = peak.saturating_add(peak / 4).max(1);
    let step = if needed > GIB { GIB } else { 64 * MIB };
    needed.div_ceil(step).saturating_mul(step)
}

/// As Docker and `mount` take it, rounded up: `512m`, `8g`.
pub fn flag_size(bytes: u64) -> String {
    if bytes.is_multiple_of(GIB) { format!("{}g", bytes / GIB) } else { format!("{}m", bytes.div_ceil(MIB)) }
}

/// As Kubernetes takes it: `512Mi`, `8Gi`.
pub fn quantity(bytes: u64) -> String {
    flag_size(bytes).to_uppercase() + "i"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workers_that_fit_do_and_one_more_does_not() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let loaders =
                Loaders { batch_bytes: random.u64(1..500), prefetch: random.u64(1..5), count: random.u64(1..9) };
            let room = random.u64(..100_000);
            let workers = loaders.workers_within(room);
            assert!(loaders.peak_bytes(workers).unwrap() <= room);
            assert!(loaders.peak_bytes(workers + 1).unwrap() > room);
        }
    }

    #[test]
    fn sizes_are_round_and_never_too_small() {
        let sizes = [0, 100 * MIB, 2646 * MIB].map(shm_size_for_peak);
        assert_eq!(sizes.map(flag_size), ["64m", "128m", "4g"]);
        assert_eq!(sizes.map(quantity), ["64Mi", "128Mi", "4Gi"]);
    }
}
