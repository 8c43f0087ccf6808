//! Keeps the latest listing of each mount, and decides when to list the mount again.

use std::sync::Arc;
use std::time::Duration;

use super::listing::{self, ListingQuota};
use crate::model::{
    BlindSpot, BlindSpots, Device, HashMap, Inventory, Kind, Listing, Moment, Mount, Segment, Usage, WallTime,
};
use crate::probe::mounts::{BytesAndInodes, Mounts};
use crate::probe::pacing::{Demand, Pace, RESERVE_AGE, TARGET_HOLDERS_AGE};
use crate::probe::timeout_runner::TimeoutRunner;
use crate::probe::{Options, sys};

/// A write in place, or a rename in a subfolder, changes neither the totals nor the root. So a mount that seems
/// unchanged is still listed again, after this many times the listing's CPU time or after `RESERVE_AGE`.
const UNCHANGED_WAIT_PER_COST: u32 = 4000;
/// One mount may use at most this fraction of the budget, so that a flood in it delays no other mount.
const BUDGET_PER_MOUNT: f64 = 0.25;
/// A mount counts as quiet this long after its last listing. A change in a quiet mount is listed at once.
const QUIET_AFTER: Duration = Duration::from_secs(30);
/// A mount grows if its usage passes its peak by this fraction of its size. A DataLoader's usage rises and falls, so it
/// soon stops making new peaks.
const MIN_GROWTH_RATIO: f64 = 0.01;
/// Forget a peak after this long, so that it does not hide new growth beneath it.
const PEAK_KEPT_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct ListingCache {
    by_device: HashMap<Device, LastListing>,
    runner: TimeoutRunner<Device>,
}

struct LastListing {
    born: Option<WallTime>,
    /// The root's change time. It moves even if files are replaced one for one and the totals stay the same.
    changed: WallTime,
    /// `changed` differed from its value at the previous listing.
    had_changed: bool,
    totals: BytesAndInodes,
    /// The totals changed during or just before the listing, so equal totals may hide a change.
    busy: bool,
    /// The highest usage ratio of bytes or inodes at a recent listing, and the uptime of that listing.
    peak: (f64, Duration),
    /// The mount has files with a producer's name, and files that nobody holds. Their verdicts change with time.
    may_have_orphans: bool,
    listing: Arc<Listing>,
    blind_spots: BlindSpots,
}

/// The named files of some mounts.
#[derive(Default)]
pub struct Files {
    pub segments: Vec<Segment>,
    pub listings: HashMap<Device, Arc<Listing>>,
    /// The totals of the mounts that were listed in this round.
    pub totals: HashMap<Device, BytesAndInodes>,
    pub blind_spots: BlindSpots,
}

impl ListingCache {
    /// Adds to `demand` how soon the mounts must be listed again.
    pub fn add_demand(&self, mut demand: Demand, mounts: &Mounts, cpu_share: f64, now: Moment) -> Demand {
        for mount in mounts.iter() {
            let last = self.by_device.get(&mount.device);
            let (bytes, inodes) = last.map(|last| last.totals).unwrap_or_default();
            let is_filling = [(mount.bytes, bytes), (mount.inodes, inodes)].into_iter().any(|(now, listed)| {
                let listed = listed.map_or(0.0, Usage::ratio);
                now.is_some_and(|now| now.ratio() >= 0.5 && now.ratio() > listed + MIN_GROWTH_RATIO)
            });
            let ratio = usage_ratio((mount.bytes, mount.inodes));
            let is_routine = |last: &LastListing| {
                ratio <= last.peak.0 + MIN_GROWTH_RATIO && !(last.may_have_orphans && ratio >= 0.5)
            };
            demand.pace = demand.pace.max(match () {
                _ if is_filling => Pace::Filling,
                _ if last.is_some_and(is_routine) => Pace::Routine,
                _ => Pace::Changing,
            });
            let Some(last) = last else { continue };
            let is_due = now.uptime >= last.due_at(mount, cpu_share);
            let is_quiet = !last.had_changed || now.uptime >= last.listing.read_at + QUIET_AFTER;
            demand.skip_interval |= last.changed != mount.changed && is_quiet && is_due;
            demand.has_changes |= last.may_have_orphans || !last.seems_unchanged(mount);
            demand.has_stale_listing |= is_due && now.uptime >= last.listing.read_at + TARGET_HOLDERS_AGE;
        }
        demand
    }

    pub fn note_unheld_files(&mut self, inventory: &Inventory) {
        self.by_device.values_mut().for_each(|last| last.may_have_orphans = false);
        for on_device in inventory.segments.chunk_by(|a, b| a.id.device == b.id.device) {
            if let Some(last) = self.by_device.get_mut(&on_device[0].id.device) {
                last.may_have_orphans =
                    last.listing.producer_entries > 0 && on_device.iter().any(|file| file.holders.is_empty());
            }
        }
    }

    /// Lists the mounts that are due, and copies the other mounts' files from `earlier`.
    pub fn refresh(&mut self, mounts: &[Mount], earlier: Arc<Inventory>, options: &Options) -> Files {
        let now = sys::now().uptime;
        self.by_device
            .retain(|device, last| mounts.iter().any(|mount| (mount.device, mount.born) == (*device, last.born)));
        let is_due = |mount: &&Mount| {
            self.by_device.get(&mount.device).is_none_or(|last| now >= last.due_at(mount, options.cpu_share))
        };
        let due: Vec<_> = mounts.iter().filter(is_due).cloned().collect();
        let mut files = Files::default();
        for (&device, last) in self.by_device.iter().filter(|(device, _)| due.iter().all(|due| due.device != **device))
        {
            files.listings.insert(device, last.listing.clone());
            files.blind_spots.merge(&last.blind_spots);
        }
        let kept = earlier
            .segments
            .iter()
            .filter(|file| file.kind == Kind::Named && files.listings.contains_key(&file.id.device));
        files.segments =
            kept.map(|file| Segment { name: file.name.clone(), holders: Default::default(), ..*file }).collect();
        self.list(due, false, earlier, options, files)
    }

    /// Lists these mounts, and adds their files to `files`.
    pub fn list(
        &mut self,
        mounts: Vec<Mount>,
        only_producers: bool,
        earlier: Arc<Inventory>,
        options: &Options,
        mut files: Files,
    ) -> Files {
        let quota = ListingQuota::new(options, only_producers, &files.segments);
        let reads = mounts.into_iter().map(|mount| (mount.device, mount));
        for (device, result) in
            self.runner.run(reads, move |mount| (listing::list_within(&mount, &quota, &earlier), mount))
        {
            let before = self.by_device.remove(&device);
            match result {
                Some((Ok(mut listed), Mount { born, changed, .. })) => {
                    if files.segments.len() < listed.files.len() {
                        std::mem::swap(&mut files.segments, &mut listed.files);
                    }
                    files.segments.append(&mut listed.files);
                    let (totals, listing, blind_spots) = (listed.totals, Arc::new(listed.listing), listed.blind_spots);
                    files.listings.insert(device, listing.clone());
                    files.totals.insert(device, totals);
                    files.blind_spots.merge(&blind_spots);
                    let had_changed = before.as_ref().is_some_and(|before| before.changed != changed);
                    let busy = before.as_ref().is_none_or(|before| before.totals != totals);
                    let (ratio, now) = (usage_ratio(totals), listing.read_at);
                    let peak = before.map(|before| before.peak);
                    let peak =
                        peak.filter(|&(peak, at)| peak > ratio && now < at + PEAK_KEPT_FOR).unwrap_or((ratio, now));
                    if !only_producers {
                        self.by_device.insert(
                            device,
                            LastListing {
                                born,
                                changed,
                                had_changed,
                                totals,
                                busy,
                                peak,
                                may_have_orphans: false,
                                listing,
                                blind_spots,
                            },
                        );
                    }
                }
                Some((Err(error), _)) if sys::is_gone(&error) => {}
                _ => files.blind_spots.add(BlindSpot::UnreadableMounts, 1),
            }
        }
        files
    }
}

impl LastListing {
    fn seems_unchanged(&self, mount: &Mount) -> bool {
        // A mount without limits has no totals to compare.
        let same_totals = mount.bytes.is_some() && mount.inodes.is_some() && self.totals == (mount.bytes, mount.inodes);
        same_totals && self.changed == mount.changed && !self.busy
    }

    fn due_at(&self, mount: &Mount, cpu_share: f64) -> Duration {
        let (at, cost) = (self.listing.read_at, self.listing.cost);
        let min_wait = cost.div_f64(cpu_share * BUDGET_PER_MOUNT);
        let if_unchanged = (cost * UNCHANGED_WAIT_PER_COST).min(RESERVE_AGE);
        at + if self.seems_unchanged(mount) { if_unchanged.max(min_wait) } else { min_wait }
    }
}

fn usage_ratio((bytes, inodes): BytesAndInodes) -> f64 {
    [bytes, inodes].into_iter().flatten().map(Usage::ratio).fold(0.0, f64::max)
}
