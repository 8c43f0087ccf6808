//! Joins the listed files and the processes' segments into an inventory.

use super::holders::Holders;
use super::{Round, quota};
use crate::model::{BlindSpot, Device, HashMap, Holder, Inventory, Kind, SegmentId, Snapshot};
use crate::probe::processes::ProcessTable;

/// Smaller changes in the node's shared memory are ignored: that total includes every unwatched tmpfs, such as /run.
const NODE_NOISE_BYTES: u64 = 1 << 20;

pub fn join(round: Round, cache: &mut Holders, processes: &ProcessTable, node: &Snapshot) -> Inventory {
    let Round { began, files, is_whole_node, options, reader, stuck_processes, .. } = round;
    let (mut segments, mut blind_spots) = (files.segments, files.blind_spots);
    let max_segments = segments.len() + quota::max_segments(options.max_files_per_user);
    let mut index: HashMap<SegmentId, u32> = segments.iter().zip(0..).map(|(segment, at)| (segment.id, at)).collect();
    let (mut holders, mut denied, mut holdings) = (Vec::new(), Vec::new(), Vec::new());
    let mut sized_at = began.uptime;
    for (&id, process) in &mut cache.by_process {
        let Some(tracked) = processes.get(id) else { continue };
        let Some(holder) = &process.holder else {
            denied.push(id);
            continue;
        };
        for id in process.segments.iter().filter(|id| reader.is_watched(id.device)) {
            if let Some(&at) = index.get(id) {
                holdings.push((at, holders.len() as u32));
            } else if !is_whole_node {
                // A round for the collector covers only the listed segments.
            } else if segments.len() >= max_segments {
                blind_spots.add(BlindSpot::UnlistedFiles, 1);
            } else if let Some(unnamed) = cache.unnamed.get(id) {
                holdings.push((segments.len() as u32, holders.len() as u32));
                index.insert(*id, segments.len() as u32);
                segments.push(unnamed.segment.clone());
                sized_at = sized_at.min(unnamed.sized_at.unwrap_or(sized_at));
            } else if process.over_quota == 0
                && files.listings.get(&id.device).is_none_or(|listing| listing.read_at > holder.read_at)
            {
                // The name was removed after the process was read. Read it again to see if it still holds the file.
                process.cpu = None;
            }
        }
        blind_spots.add(BlindSpot::UnlistedFiles, process.over_quota);
        holders.push(Holder { workload: tracked.process.workload.clone(), ..holder.clone() });
    }
    if is_whole_node {
        cache.unnamed.retain(|id, _| index.get(id).is_some_and(|&at| segments[at as usize].kind != Kind::Named));
    }
    holdings.sort_unstable();
    for same_segment in holdings.chunk_by(|a, b| a.0 == b.0) {
        segments[same_segment[0].0 as usize].holders = same_segment.iter().map(|&(_, holder)| holder).collect();
    }
    segments.shrink_to_fit();

    let unread = node.view.unread_processes.len() as u64;
    blind_spots.add(BlindSpot::DeniedProcesses, denied.len() as u64);
    blind_spots.add(BlindSpot::StuckProcesses, stuck_processes.saturating_sub(unread));
    blind_spots
        .add(BlindSpot::UnsizedSegments, segments.iter().filter(|segment| segment.facts.is_none()).count() as u64);
    let pending = processes.iter().filter(|tracked| !cache.by_process.contains_key(&tracked.process.id));
    let valid_at =
        holders.iter().map(|holder| holder.valid_at).chain(pending.map(|tracked| tracked.process.id.started()));
    Inventory {
        listed: began,
        holders_read_at: valid_at.fold(sized_at, Ord::min),
        connections: cache.connections(processes, node),
        segments,
        holders,
        denied,
        listings: files.listings,
        blind_spots,
    }
}

/// The bytes on each device that no segment accounts for.
#[derive(Default)]
pub struct UnexplainedBytes(HashMap<Device, u64>);

impl UnexplainedBytes {
    /// Returns the devices on which a segment's size may have changed. A short-lived process can fill a
    /// segment whose holders all sleep.
    pub fn update(&mut self, inventory: &Inventory, node: &Snapshot, internal: Option<Device>) -> Vec<Device> {
        let mut explained: HashMap<_, u64> =
            inventory.listings.iter().map(|(&device, listing)| (device, listing.unlisted_bytes)).collect();
        inventory
            .segments
            .iter()
            .for_each(|segment| *explained.entry(segment.id.device).or_default() += segment.known_bytes());
        let explained = |device| explained.get(&device).copied().unwrap_or(0);
        let used = node.mounts.iter().map(|mount| (mount.device, mount.bytes.map(|bytes| bytes.used)));
        let in_mounts = used.clone().map(|(device, used)| used.unwrap_or(explained(device))).sum();
        let outside_mounts = node.node.shared_bytes.map(|shared| shared.saturating_sub(in_mounts));
        // A mount without a limit has no total of its own, so only the node's total shows its growth.
        let (limited, unlimited): (Vec<_>, Vec<_>) = used.partition(|(_, used)| used.is_some());
        let used = limited.into_iter().chain(internal.map(|device| (device, outside_mounts)));
        let unexplained = used.filter_map(|(device, used)| Some((device, used?.abs_diff(explained(device)))));
        let earlier = std::mem::replace(&mut self.0, unexplained.collect());

        let mut changed = Vec::new();
        for (&device, &bytes) in self.0.iter().filter(|(_, bytes)| **bytes > 0) {
            let change = bytes.abs_diff(earlier.get(&device).copied().unwrap_or(0));
            if Some(device) != internal && change > 0 {
                changed.push(device);
            } else if change > NODE_NOISE_BYTES && earlier.contains_key(&device) {
                changed.extend(unlimited.iter().map(|&(device, _)| device).chain([device]));
            }
        }
        changed
    }
}
