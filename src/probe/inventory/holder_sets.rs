//! Finds each segment's holders. Segments with the same holders, as those of forked workers, share one list.

use crate::model::{HashMap, HolderSet, Segment, SegmentId};

/// The index of the set without holders.
const EMPTY: u32 = 0;

/// A smaller set, plus one holder.
#[derive(Clone, Copy, Default)]
struct Set {
    smaller: u32,
    holder: u32,
    /// The set that was last made from this one.
    larger: u32,
}

pub struct HolderSets {
    /// Sorted.
    ids: Vec<SegmentId>,
    /// An index into `sets` for each id.
    set_of: Vec<u32>,
    sets: Vec<Set>,
}

impl HolderSets {
    /// `segments` must be sorted by id.
    pub fn new(segments: &[Segment]) -> Self {
        let ids = segments.iter().map(|segment| segment.id).collect();
        Self { ids, set_of: vec![EMPTY; segments.len()], sets: vec![Set::default()] }
    }

    /// Adds a holder to the segments `held`, which must be sorted. Holders must be added in order.
    pub fn add(&mut self, holder: u32, held: impl Iterator<Item = SegmentId>, mut not_found: impl FnMut(SegmentId)) {
        let mut at = 0;
        for id in held {
            at += first_not_below(&self.ids[at..], id);
            if self.ids.get(at) != Some(&id) {
                not_found(id);
                continue;
            }
            let smaller = self.set_of[at];
            let mut larger = self.sets[smaller as usize].larger;
            if larger == EMPTY || self.sets[larger as usize].holder != holder {
                larger = self.sets.len() as u32;
                self.sets[smaller as usize].larger = larger;
                self.sets.push(Set { smaller, holder, larger: EMPTY });
            }
            self.set_of[at] = larger;
        }
    }

    /// Sets the holders of the segments that `new` was given.
    pub fn assign(self, segments: &mut [Segment]) {
        let list = |mut set| {
            let mut holders = Vec::new();
            while set != EMPTY {
                holders.push(self.sets[set as usize].holder);
                set = self.sets[set as usize].smaller;
            }
            holders.into_iter().rev().collect()
        };
        let mut lists: HashMap<u32, HolderSet> = HashMap::default();
        for (segment, &set) in segments.iter_mut().zip(&self.set_of) {
            segment.holders = lists.entry(set).or_insert_with(|| list(set)).clone();
        }
    }
}

/// A binary search that is faster the nearer the result is to the start.
fn first_not_below(ids: &[SegmentId], id: SegmentId) -> usize {
    let mut end = 1;
    while end < ids.len() && ids[end] < id {
        end *= 2;
    }
    end / 2 + ids[end / 2..end.min(ids.len())].partition_point(|other| *other < id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Device;

    #[test]
    fn each_segment_gets_exactly_its_holders() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut some_ids = |one_in| {
                Vec::from_iter(
                    (0..60).filter(|_| random.u8(..one_in) == 0).map(|inode| SegmentId::file(Device(1), inode)),
                )
            };
            let (listed, held) = (some_ids(1 + seed as u8 % 3), [1, 2, 2, 9, 30].map(&mut some_ids));
            let mut segments = Vec::from_iter(listed.iter().map(|&id| Segment { id, ..Segment::default() }));
            let mut sets = HolderSets::new(&segments);
            for (ids, holder) in held.iter().zip(0..) {
                let mut missing = Vec::new();
                sets.add(holder, ids.iter().copied(), |id| missing.push(id));
                assert_eq!(missing, Vec::from_iter(ids.iter().copied().filter(|id| !listed.contains(id))));
            }
            sets.assign(&mut segments);
            for segment in segments {
                let holders = (0..5).filter(|&holder| held[holder as usize].contains(&segment.id));
                assert_eq!(*segment.holders, Vec::from_iter(holders), "seed {seed}");
            }
        }
    }
}
