//! The sizes, counts and versions that a log states.

use std::collections::BTreeMap;

use strum::IntoEnumIterator;

/// In a pattern, `{shm_size}` captures [`Figure::ShmSize`], and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Figure {
    /// All that the program wants in /dev/shm, not one allocation of many.
    Needed,
    ShmFree,
    ShmSize,
    ShmUsed,
    MemoryLimit,
    MemoryPerCpu,
    /// The shared and the private memory in the kernel's report of an OOM kill.
    SharedMemory,
    PrivateMemory,
    Cpus,
    Workers,
    Prefetch,
    Ranks,
    /// A rank's number on its node, from 0.
    LocalRank,
    /// The limit on processes and threads.
    Tasks,
    /// The 12 of Python 3.12.
    PythonMinor,
}

impl Figure {
    pub fn all() -> impl Iterator<Item = (Self, &'static str)> {
        Self::iter().map(|figure| (figure, figure.into()))
    }

    pub fn is_size(self) -> bool {
        self <= Self::PrivateMemory
    }
}

/// The largest value that the log gives for each figure.
#[derive(Clone, Debug, Default)]
pub struct Figures(BTreeMap<Figure, u64>);

impl Figures {
    pub fn get(&self, figure: Figure) -> Option<u64> {
        self.0.get(&figure).copied()
    }

    pub fn memory_limit(&self) -> Option<u64> {
        let by_cpus =
            self.get(Figure::MemoryPerCpu).map(|each| each.saturating_mul(self.get(Figure::Cpus).unwrap_or(1)));
        self.get(Figure::MemoryLimit).max(by_cpus)
    }

    pub fn ranks(&self) -> Option<u64> {
        self.get(Figure::Ranks).max(self.get(Figure::LocalRank).map(|rank| rank.saturating_add(1)))
    }

    pub(super) fn add(&mut self, figure: Figure, value: u64) {
        let known = self.0.entry(figure).or_default();
        *known = value.max(*known);
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(figure, value)| self.add(figure, value));
    }
}
