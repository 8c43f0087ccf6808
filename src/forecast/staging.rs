//! Finds out whether growth is a leak. By a mount's total, a data set that is being copied looks the same.

use std::collections::VecDeque;

use super::trend::Growth;
use crate::model::{Contents, ContentsByOwner, Device, HashMap, Limit, Resource, Scope, Snapshot, Uid};

/// Growth is put down to a kind of file that explains this much of it. Not all of it, since the files are listed at
/// other times than the totals are read.
const MIN_FRACTION: f64 = 0.6;
/// At least five minutes of listings.
const MAX_CHANGES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrowthKind {
    Leak,
    Data,
    /// Files whose sizes were set first are being filled, and they fit.
    Bounded,
}

/// What changed between two listings. Times are seconds of uptime.
struct Change {
    from: f64,
    to: f64,
    data_bytes: f64,
    data_files: f64,
    /// The bytes that were written into holes.
    filled_bytes: f64,
}

/// One user's files in one mount.
#[derive(Default)]
struct Owner {
    latest: Contents,
    listed_at: f64,
    changes: VecDeque<Change>,
}

impl Owner {
    fn add(&mut self, at: f64, contents: Contents) {
        let (before, from) =
            (std::mem::replace(&mut self.latest, contents), std::mem::replace(&mut self.listed_at, at));
        let gained = contents.allocated_bytes.saturating_sub(before.allocated_bytes);
        let filled = match before.hole_bytes.checked_sub(contents.hole_bytes) {
            Some(closed) => closed.min(gained),
            // A file was created, and is still mostly empty.
            None if contents.hole_bytes - before.hole_bytes > 2 * gained => gained,
            None => 0,
        };
        let data_bytes = contents.data_bytes as f64 - before.data_bytes as f64;
        let data_files = contents.data_files as f64 - before.data_files as f64;
        if [data_bytes, data_files, filled as f64] != [0.0; 3] {
            if self.changes.len() == MAX_CHANGES {
                self.changes.pop_front();
            }
            self.changes.push_back(Change { from, to: at, data_bytes, data_files, filled_bytes: filled as f64 });
        }
    }

    /// The gain per second between two times, as far as the listings cover them.
    fn rate(&self, gain: fn(&Change) -> f64, (start, end): (f64, f64)) -> f64 {
        let known_from = if self.changes.len() == MAX_CHANGES { self.changes[0].from } else { 0.0 };
        // Growth that has lasted longer than the changes that are kept is judged by the latest changes.
        let (start, end) = if known_from > start { (known_from, self.listed_at) } else { (start, end) };
        let changes = self.changes.iter().filter(|change| change.to > start && change.from < end);
        // The first change counts whole, since the growth may have begun within it.
        let up_to_end =
            |change: &Change| (change.to.min(end) - change.from.max(start)) / (change.to - change.from.max(start));
        changes.map(|change| gain(change) * up_to_end(change)).sum::<f64>() / (end.min(self.listed_at) - start).max(1.0)
    }
}

#[derive(Default)]
pub struct Staging {
    /// The uptime of each mount's latest listing, in seconds.
    listed_at: HashMap<Device, f64>,
    owners: HashMap<(Device, Uid), Owner>,
}

impl Staging {
    /// `contents` must come from the snapshot's inventory.
    pub fn observe(&mut self, snapshot: &Snapshot, contents: &ContentsByOwner) {
        let inventory = &snapshot.inventory;
        let time_of =
            |device| inventory.listings.get(&device).map_or(inventory.listed.uptime, |listing| listing.read_at);
        let mounts = snapshot.mounts.iter().map(|mount| (mount.device, time_of(mount.device).as_secs_f64()));
        let before = std::mem::replace(&mut self.listed_at, mounts.collect());
        self.owners.retain(|key, _| contents.contains_key(key) && self.listed_at.contains_key(&key.0));
        for (&(device, uid), &contents) in contents {
            let Some(&at) = self.listed_at.get(&device) else { continue };
            // What a mount holds at its first listing is not growth.
            let (first_at, first) =
                before.get(&device).map_or((at, contents), |&earlier| (earlier, Contents::default()));
            let owner = self.owners.entry((device, uid)).or_insert_with(|| Owner {
                latest: first,
                listed_at: first_at,
                ..Owner::default()
            });
            if owner.listed_at < at {
                owner.add(at, contents);
            }
        }
    }

    pub fn kind_of(&self, growth: Growth, limit: &Limit, snapshot: &Snapshot) -> GrowthKind {
        let is_charged = |&(device, uid): &(Device, Uid)| {
            let Some(mount) = snapshot.mount(device) else { return false };
            match (&limit.scope, &mount.workload) {
                (Scope::Node, _) => true,
                (Scope::Mount(id), _) => mount.id == *id,
                (Scope::Workload(workload), Some(owner)) => owner.same_job(workload),
                (Scope::Workload(workload), None) => snapshot.workload(workload).is_some_and(|known| known.uid == uid),
            }
        };
        let owners = Vec::from_iter(self.owners.iter().filter(|(key, _)| is_charged(key)).map(|(_, owner)| owner));
        let explains = |gain: fn(&Change) -> f64| {
            let rates = owners.iter().map(|owner| owner.rate(gain, growth.measured));
            rates.sum::<f64>() >= MIN_FRACTION * growth.per_second
        };
        let holes = owners.iter().map(|owner| owner.latest.hole_bytes).fold(0, u64::saturating_add);
        let filled_since_listing = growth.per_second * snapshot.time.since(snapshot.inventory.listed).as_secs_f64();
        let holes_fit = holes as f64 - filled_since_listing < limit.usage.free() as f64;
        match limit.resource {
            Resource::ShmInodes if explains(|change| change.data_files) => GrowthKind::Data,
            resource if !resource.is_bytes() => GrowthKind::Leak,
            _ if explains(|change| change.filled_bytes) && holes_fit => GrowthKind::Bounded,
            _ if explains(|change| change.data_bytes) => GrowthKind::Data,
            _ => GrowthKind::Leak,
        }
    }
}
