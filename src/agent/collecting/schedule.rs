//! Decides which mounts the collector scans, and keeps it within its share of the CPU budget.
//!
//! Mounts with a similar number of files form a size class, and are scanned together. The class then pauses in
//! proportion to the cost of that scan. A mount with very many files therefore does not delay the small mounts.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::verdicts::{Candidate, Reason};
use crate::analysis::{Analysis, policy};
use crate::config::Config;
use crate::model::{Device, HashMap, HashSet, Mount, WallTime};
use crate::probe::COLLECTOR_BUDGET_SHARE;

/// A mount under pressure is scanned this often, even if `gc.interval` is longer.
const INTERVAL_UNDER_PRESSURE: Duration = Duration::from_secs(5);
/// A pass with known work may overdraw the budget by this much CPU time, so that searching for work delays no removal.
const MAX_OVERDRAFT: Duration = Duration::from_millis(300);
/// A large leak must be removed at once. So each removal may use this much CPU time from a separate credit, which
/// causes no pause.
const CPU_PER_REMOVAL: Duration = Duration::from_micros(300);
/// The size of that credit. It is enough for the leftovers of a few jobs at their mapping limit.
const MAX_REMOVAL_CREDIT: Duration = Duration::from_secs(20);
/// The credit refills at this fraction of the CPU budget.
const CREDIT_REFILL_FRACTION: f64 = 0.1;

pub struct Schedule {
    last_scans: HashMap<Device, LastScan>,
    /// When the pause of each size class ends.
    paused_until: BTreeMap<u32, Duration>,
    removal_credit: Duration,
    credited_at: Duration,
}

struct LastScan {
    at: Duration,
    /// The mount's change time at that scan.
    changed: WallTime,
    /// The mount had files with a producer's name, or was not listed.
    has_objects: bool,
    /// When the first object that was too young becomes old enough.
    old_enough_at: Option<Duration>,
    /// The scan left candidates that it had no time to lease.
    is_unfinished: bool,
}

/// Mounts of one size class that are due.
pub struct Batch {
    class: u32,
    pub devices: Vec<Device>,
    /// Every one of these mounts is known to have work, so no routine scan is needed first.
    pub has_known_work: bool,
}

impl Schedule {
    pub fn new() -> Self {
        let (last_scans, paused_until, credited_at) = Default::default();
        Self { last_scans, paused_until, removal_credit: MAX_REMOVAL_CREDIT, credited_at }
    }

    /// The due mounts of the smallest size class, according to the agent's `latest` report.
    pub fn next(
        &mut self,
        latest: &Analysis,
        config: &Config,
        is_failing: bool,
        may_remove: impl Fn(&Candidate) -> bool,
    ) -> Option<Batch> {
        let (snapshot, inventory) = (&latest.snapshot, &latest.snapshot.inventory);
        let now = crate::probe::now().uptime;
        self.paused_until.retain(|_, until| now < *until);
        self.last_scans
            .retain(|&device, last_scan| snapshot.mount(device).is_some() || now < last_scan.at + config.gc.interval.0);
        let with_work = devices_with_work(latest, may_remove);
        let without_mount = with_work.iter().filter(|&&device| snapshot.mount(device).is_none());
        let mounts = snapshot.mounts.iter().filter(|mount| mount.is_meant_for_shm());

        let mut batches: BTreeMap<u32, Batch> = BTreeMap::new();
        for (device, mount) in
            mounts.map(|mount| (mount.device, Some(mount))).chain(without_mount.map(|&device| (device, None)))
        {
            let (last_scan, listing) = (self.last_scans.get(&device), inventory.listings.get(&device));
            let is_under_pressure =
                |mount| policy::pressure(mount, snapshot) >= latest.inventory.policy.lowest_pressure();
            let interval = match mount.is_some_and(is_under_pressure) && !is_failing {
                true => config.gc.interval.0.min(INTERVAL_UNDER_PRESSURE),
                false => config.gc.interval.0,
            };
            let is_unfinished = last_scan.is_some_and(|last_scan| last_scan.is_unfinished);
            // Each size class has 16 times the files of the one before.
            let class = mount.and_then(|mount| mount.inodes).map_or(0, |inodes| inodes.used.max(1).ilog2() / 4);
            if last_scan.is_some_and(|last_scan| now < last_scan.at + interval && !is_unfinished) {
                continue;
            }
            let listed_at = listing.map_or(inventory.listed.uptime, |listing| listing.read_at);
            let has_known_work = is_unfinished
                || last_scan.is_some_and(|last_scan| last_scan.old_enough_at.is_some_and(|at| now >= at))
                || (with_work.contains(&device) && last_scan.is_none_or(|last_scan| last_scan.at < listed_at));
            let is_listing_stale =
                now > listed_at + interval.max(config.scan.inventory_interval.0) + Duration::from_secs(1);
            let is_due = match self.paused_until.get(&class) {
                Some(&until) => has_known_work && until < now + pause_after(MAX_OVERDRAFT, config),
                None => {
                    has_known_work
                        || mount.is_some_and(|mount| may_have_unseen_work(mount, last_scan, is_listing_stale, latest))
                }
            };
            if is_due {
                let batch = batches.entry(class).or_insert(Batch { class, devices: Vec::new(), has_known_work });
                batch.devices.push(device);
                batch.has_known_work &= has_known_work;
            }
        }
        batches.into_values().next()
    }

    /// Records what a scan of these mounts found. `found` is `None` before the scan, so that a failed scan counts too.
    pub fn record_scan(&mut self, devices: &[Device], found: Option<&Analysis>, is_unfinished: bool, began: Duration) {
        let mut old_enough_at: HashMap<Device, Duration> = HashMap::default();
        for (found, (segment, judgement)) in
            found.iter().flat_map(|found| std::iter::repeat(found).zip(found.segments()))
        {
            if let Reason::Young { min_age } = judgement.reason {
                let at = found.snapshot.time.uptime + min_age;
                old_enough_at
                    .entry(segment.id.device)
                    .and_modify(|earliest| *earliest = at.min(*earliest))
                    .or_insert(at);
            }
        }
        for &device in devices {
            let snapshot = found.map(|found| &found.snapshot);
            let changed =
                snapshot.and_then(|snapshot| snapshot.mount(device)).map(|mount| mount.changed).unwrap_or_default();
            let listing = snapshot.and_then(|snapshot| snapshot.inventory.listings.get(&device));
            let has_objects = listing.is_none_or(|listing| listing.producer_entries > 0);
            let earlier =
                self.last_scans.get(&device).and_then(|last_scan| last_scan.old_enough_at).filter(|&at| at > began);
            let old_enough_at = earlier.into_iter().chain(old_enough_at.get(&device).copied()).min();
            self.last_scans.insert(device, LastScan { at: began, changed, has_objects, old_enough_at, is_unfinished });
        }
    }

    /// Pauses the batch's size class. Returns the part of `cost` that the removal credit does not cover.
    pub fn charge(&mut self, batch: &Batch, cost: Duration, removed: u64, config: &Config, now: Duration) -> Duration {
        let cpu_share = config.scan.cpu_percent / 100.0;
        let earned = (now - std::mem::replace(&mut self.credited_at, now)).mul_f64(cpu_share * CREDIT_REFILL_FRACTION);
        let credit = (self.removal_credit + earned).min(MAX_REMOVAL_CREDIT);
        let on_credit = cost.min(CPU_PER_REMOVAL.mul_f64(removed as f64)).min(credit);
        self.removal_credit = credit - on_credit;
        let pause_starts = self.paused_until.remove(&batch.class).unwrap_or(now).max(now);
        let classes_sharing = self.paused_until.len() as u32 + 1;
        self.paused_until.insert(batch.class, pause_starts + pause_after((cost - on_credit) * classes_sharing, config));
        cost - on_credit
    }
}

fn pause_after(cost: Duration, config: &Config) -> Duration {
    cost.div_f64(config.scan.cpu_percent / 100.0 * COLLECTOR_BUDGET_SHARE)
}

/// The devices with orphans, or with a file that a killed collector renamed but did not remove.
pub fn devices_with_work(analysis: &Analysis, may_remove: impl Fn(&Candidate) -> bool) -> HashSet<Device> {
    let orphans = analysis.inventory.verdicts.orphans.iter().filter(|orphan| may_remove(orphan));
    let listings = analysis.snapshot.inventory.listings.iter();
    let set_aside = listings.filter(|(_, listing)| listing.has_set_aside);
    orphans.map(|orphan| orphan.object.id.device).chain(set_aside.map(|(&device, _)| device)).collect()
}

/// Whether the mount may have orphans that the inventory does not show. Its listing may be incomplete, or delayed by
/// the files of other mounts.
fn may_have_unseen_work(
    mount: &Mount,
    last_scan: Option<&LastScan>,
    is_listing_stale: bool,
    latest: &Analysis,
) -> bool {
    let inventory = &latest.snapshot.inventory;
    let listing = inventory.listings.get(&mount.device);
    let objects = listing.map_or(0, |listing| listing.producer_entries);
    // A separate scan is worthwhile only if this mount has a small part of the node's segments.
    let is_quicker_alone = objects * 4 < inventory.segments.len();
    let may_have_objects =
        last_scan.is_none_or(|last_scan| last_scan.has_objects || last_scan.changed != mount.changed);
    may_have_objects && (listing.is_some_and(|listing| !listing.complete) || (is_listing_stale && is_quicker_alone))
}
