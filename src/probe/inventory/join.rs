//! Joins the listed files and the processes' segments into an inventory.

use super::holder_sets::HolderSets;
use super::holders::{Holders, sizes_read_at};
use super::{Round, bounds};
use crate::model::{BlindSpot, Device, HashMap, Holder, Inventory, SegmentId, Snapshot};
use crate::probe::processes::ProcessTable;

/// Smaller changes in the node's shared memory are ignored: that total includes every unwatched tmpfs, such as /run.
const NODE_NOISE_BYTES: u64 = 1 << 20;

/// A segment without a name comes from `earlier`, unless one of its holders has been read since.
pub fn join(
    round: Round,
    earlier: &Inventory,
    cache: &mut Holders,
    processes: &ProcessTable,
    node: &Snapshot,
) -> Inventory {
    let Round { began, files, is_whole_node, options, reader, stuck_processes, .. } = round;
    let (mut segments, mut blind_spots) = (files.segments, files.blind_spots);
    // A round for the collector covers only the listed segments.
    if is_whole_node {
        let described = std::mem::take(&mut cache.described);
        let kept =
            earlier.segments.iter().filter(|segment| !segment.is_listed() && !described.contains_key(&segment.id));
        segments.extend(kept.cloned());
        segments.extend(described.into_values());
    }
    // The listing decides which named segments exist.
    segments.sort_unstable_by_key(|segment| (segment.id, !segment.is_listed()));
    segments.dedup_by_key(|segment| segment.id);

    let (mut holders, mut denied, mut holder_sets) = (Vec::new(), Vec::new(), HolderSets::new(&segments));
    for (&id, process) in &mut cache.by_process {
        let Some(tracked) = processes.get(id) else { continue };
        let Some(holder) = &process.holder else {
            denied.push(id);
            continue;
        };
        let was_listed_since =
            |id: SegmentId| files.listings.get(&id.device).is_none_or(|listing| listing.read_at > holder.read_at);
        let mut has_lost_name = false;
        let held = process.segments.iter().filter(|id| reader.is_watched(id.device));
        holder_sets.add(holders.len() as u32, held, |id| has_lost_name = has_lost_name || was_listed_since(id));
        if has_lost_name && is_whole_node && process.over_quota == 0 {
            // The name was removed after the process was read. Read it again to see if it still holds the file.
            process.cpu = None;
        }
        blind_spots.add(BlindSpot::UnlistedFiles, process.over_quota);
        holders.push(Holder { workload: tracked.process.workload.clone(), ..holder.clone() });
    }
    holder_sets.assign(&mut segments);
    let (mut unnamed, max_unnamed) = (0, bounds::max_segments(options.max_files_per_user));
    segments.retain(|segment| {
        unnamed += usize::from(!segment.is_listed() && !segment.holders.is_empty());
        segment.is_listed() || (!segment.holders.is_empty() && unnamed <= max_unnamed)
    });
    segments.shrink_to_fit();
    blind_spots.add(BlindSpot::UnlistedFiles, unnamed.saturating_sub(max_unnamed) as u64);
    let sized_at = sizes_read_at(&segments, &holders).map(|(_, at)| at).fold(began.uptime, Ord::min);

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
