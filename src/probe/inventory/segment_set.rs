//! The ids of the segments that one process holds, in about a byte each.
//!
//! Each forked worker holds all of its parent's segments, so a node has many more holdings than segments. tmpfs numbers
//! its inodes in order, so the set stores only the step from each inode to the next.

use crate::model::{Device, SegmentId};

/// In place of a step: a whole id follows.
const NEW_DEVICE: u64 = 0;

#[derive(Default)]
pub struct SegmentSet {
    /// Numbers of seven bits for each byte, lowest first. The top bit is set in all but a number's last byte.
    bytes: Box<[u8]>,
    len: usize,
}

impl SegmentSet {
    /// `ids` must be sorted and have no duplicates.
    pub fn new(ids: &[SegmentId]) -> Self {
        let (mut bytes, mut previous) = (Vec::with_capacity(ids.len()), None);
        let mut push = |mut number: u64| {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        };
        for &id in ids {
            match previous.replace(id).filter(|&previous| SegmentId { inode: id.inode, ..previous } == id) {
                Some(previous) => push(id.inode - previous.inode),
                None => {
                    [NEW_DEVICE, id.device.0.into(), id.ipc_namespace.into(), id.inode].into_iter().for_each(&mut push)
                }
            }
        }
        Self { bytes: bytes.as_slice().into(), len: ids.len() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// In order of id.
    pub fn iter(&self) -> impl Iterator<Item = SegmentId> {
        let (mut bytes, mut id) = (self.bytes.iter(), SegmentId::default());
        let mut number = move || {
            let mut number = 0;
            for (position, byte) in bytes.by_ref().enumerate() {
                number |= u64::from(byte & 0x7f) << (7 * position);
                if byte & 0x80 == 0 {
                    return Some(number);
                }
            }
            None
        };
        std::iter::from_fn(move || {
            match number()? {
                NEW_DEVICE => {
                    id = SegmentId {
                        device: Device(number()? as u32),
                        ipc_namespace: number()? as u32,
                        inode: number()?,
                    }
                }
                step => id.inode += step,
            }
            Some(id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_gives_back_its_ids() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ids: Vec<_> = (0..seed)
                .map(|_| SegmentId {
                    device: Device(random.choice([0, 26, u32::MAX]).unwrap()),
                    ipc_namespace: random.choice([0, u32::MAX]).unwrap(),
                    inode: random.u64(..).checked_shr(random.u32(..=64)).unwrap_or(0),
                })
                .collect();
            ids.sort();
            ids.dedup();
            assert_eq!(Vec::from_iter(SegmentSet::new(&ids).iter()), ids, "seed {seed}");
        }
    }

    #[test]
    fn nearby_inodes_take_a_byte_each() {
        let ids: Vec<_> = (0..1000).map(|step| SegmentId::file(Device(26), 5_000_000 + step * 8)).collect();
        assert!(SegmentSet::new(&ids).bytes.len() < 1010);
    }
}
