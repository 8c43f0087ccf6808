//! Sums in which a segment counts once, however many hold it.

use std::sync::Arc;

use crate::model::{Device, HashMap, Inventory, Kind, WorkloadId};

/// What a process or a workload holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub segments: u64,
    pub bytes: u64,
    /// The bytes that nobody else holds.
    pub exclusive_bytes: u64,
    /// Segments whose size is unknown, and so is missing from the bytes.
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
        let mut numbers: HashMap<&Arc<WorkloadId>, usize> = HashMap::default();
        let number_of = |workload| {
            let next = numbers.len();
            *numbers.entry(workload).or_insert(next)
        };
        let workload_of_holder: Vec<usize> =
            inventory.holders.iter().map(|holder| &holder.workload).map(number_of).collect();

        let mut by_holder = vec![Share::default(); inventory.holders.len()];
        let mut by_workload = vec![Share::default(); numbers.len()];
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
            let add = |share: &mut Share, alone: bool| {
                share.segments += 1;
                share.bytes += bytes;
                share.exclusive_bytes += if alone { bytes } else { 0 };
                share.unsized_segments += u64::from(segment.facts.is_none());
            };
            workloads.clear();
            for &holder in &segment.holders {
                add(&mut by_holder[holder as usize], segment.holders.len() == 1);
                if !workloads.contains(&workload_of_holder[holder as usize]) {
                    workloads.push(workload_of_holder[holder as usize]);
                }
            }
            workloads.iter().for_each(|&workload| add(&mut by_workload[workload], workloads.len() == 1));
        }
        let by_workload = numbers.into_iter().map(|(id, number)| (id.clone(), by_workload[number])).collect();
        Self { by_holder, by_workload, by_mount }
    }
}
