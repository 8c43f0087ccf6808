//! Sums the shared memory of each process, workload and mount. A segment with many holders counts once in a sum.

use std::sync::Arc;

use crate::model::{Device, HashMap, Inventory, Kind, WorkloadId};

/// The shared memory that a process or a workload holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub segments: u64,
    pub bytes: u64,
    /// The bytes that no other process, or no other workload, holds.
    pub exclusive_bytes: u64,
    /// Segments of unknown size, which `bytes` does not include.
    pub unsized_segments: u64,
}

#[derive(Default)]
pub struct Totals {
    /// In the order of the inventory's holders.
    pub by_holder: Vec<Share>,
    pub by_workload: HashMap<Arc<WorkloadId>, Share>,
    /// Named and unlinked bytes.
    pub by_mount: HashMap<Device, (u64, u64)>,
}

impl Totals {
    pub fn of(inventory: &Inventory) -> Self {
        let mut workload_indexes: HashMap<&Arc<WorkloadId>, usize> = HashMap::default();
        let index_of = |workload| {
            let next = workload_indexes.len();
            *workload_indexes.entry(workload).or_insert(next)
        };
        let workload_of_holder: Vec<usize> =
            inventory.holders.iter().map(|holder| &holder.workload).map(index_of).collect();

        let mut by_holder = vec![Share::default(); inventory.holders.len()];
        let mut by_workload = vec![Share::default(); workload_indexes.len()];
        let mut by_mount: HashMap<_, _> =
            inventory.listings.iter().map(|(&device, listing)| (device, (listing.unlisted_bytes, 0))).collect();
        let mut workloads = Vec::new();
        for segment in &inventory.segments {
            let bytes = segment.known_bytes();
            match segment.kind {
                Kind::Named => by_mount.entry(segment.id.device).or_default().0 += bytes,
                Kind::Unlinked => by_mount.entry(segment.id.device).or_default().1 += bytes,
                _ => {}
            }
            let add = |share: &mut Share, is_exclusive: bool| {
                share.segments += 1;
                share.bytes += bytes;
                share.exclusive_bytes += if is_exclusive { bytes } else { 0 };
                share.unsized_segments += u64::from(segment.facts.is_none());
            };
            workloads.clear();
            for &holder in segment.holders.iter() {
                add(&mut by_holder[holder as usize], segment.holders.len() == 1);
                if !workloads.contains(&workload_of_holder[holder as usize]) {
                    workloads.push(workload_of_holder[holder as usize]);
                }
            }
            workloads.iter().for_each(|&workload| add(&mut by_workload[workload], workloads.len() == 1));
        }
        let by_workload = workload_indexes.into_iter().map(|(id, index)| (id.clone(), by_workload[index])).collect();
        Self { by_holder, by_workload, by_mount }
    }
}
