//! Decides which mounts the collector looks at, and keeps it within its part of the CPU budget.
//!
//! Mounts of about the same number of files are looked at together, and then rest in proportion to
//! what that cost. So a mount with a flood in it delays only itself.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::verdicts::{Candidate, Reason};
use crate::analysis::{Analysis, policy};
use crate::config::Config;
use crate::model::{Device, HashMap, HashSet, Mount, WallTime};
use crate::probe::COLLECTORS_PART;

/// Under pressure a pass does not wait for the interval.
const INTERVAL_UNDER_PRESSURE: Duration = Duration::from_secs(5);
/// A pass that is known to have work may be this far ahead of the budget, so that looking for work delays no removal.
const MAX_ADVANCE: Duration = Duration::from_millis(300);
/// A large leak has to go at once, so this much CPU time for each removal needs no rest...
const CPU_PER_REMOVAL: Duration = Duration::from_micros(300);
/// ...until this much is spent, which is enough for the leftovers of a few jobs at their limit of mappings.
const MAX_REMOVAL_CREDIT: Duration = Duration::from_secs(20);
/// The credit comes back at this part of the budget.
const REMOVAL_CREDIT_PART: f64 = 0.1;

pub struct Schedule {
    looks: HashMap<Device, LastLook>,
    /// By size class.
    rest_until: BTreeMap<u32, Duration>,
    removal_credit: Duration,
    credited_at: Duration,
}

struct LastLook {
    at: Duration,
    changed: WallTime,
    has_objects: bool,
    /// By then some object that it found too young is old enough.
    old_enough_at: Option<Duration>,
    /// It left orphans that it had no time to put to the kernel.
    is_unfinished: bool,
}

/// Mounts of one size class that are due.
pub struct Batch {
    class: u32,
    pub devices: Vec<Device>,
    /// The inventory shows work in every one of them, so there is no need to look for any first.
    pub has_known_work: bool,
}

impl Schedule {
    pub fn new() -> Self {
        let (looks, rest_until, credited_at) = Default::default();
        Self { looks, rest_until, removal_credit: MAX_REMOVAL_CREDIT, credited_at }
    }

    /// The smallest mounts that are due, going by the agent's `latest` report.
    pub fn next(
        &mut self,
        latest: &Analysis,
        config: &Config,
        is_failing: bool,
        may_remove: impl Fn(&Candidate) -> bool,
    ) -> Option<Batch> {
        let (snapshot, inventory) = (&latest.snapshot, &latest.snapshot.inventory);
        let now = crate::probe::now().uptime;
        self.rest_until.retain(|_, until| now < *until);
        self.looks.retain(|&device, look| snapshot.mount(device).is_some() || now < look.at + config.gc.interval.0);
        let with_work = devices_with_work(latest, may_remove);
        let without_mount = with_work.iter().filter(|&&device| snapshot.mount(device).is_none());
        let mounts = snapshot.mounts.iter().filter(|mount| mount.is_scratch_space());

        let mut batches: BTreeMap<u32, Batch> = BTreeMap::new();
        for (device, mount) in mounts.map(|one| (one.device, Some(one))).chain(without_mount.map(|&one| (one, None))) {
            let (look, listing) = (self.looks.get(&device), inventory.listings.get(&device));
            let is_pressed = |mount| policy::pressure(mount, snapshot) >= latest.inventory.policy.lowest_pressure();
            let interval = match mount.is_some_and(is_pressed) && !is_failing {
                true => config.gc.interval.0.min(INTERVAL_UNDER_PRESSURE),
                false => config.gc.interval.0,
            };
            let is_unfinished = look.is_some_and(|look| look.is_unfinished);
            let class = mount.and_then(|mount| mount.inodes).map_or(0, |inodes| inodes.used.max(1).ilog2() / 4);
            if look.is_some_and(|look| now < look.at + interval && !is_unfinished) {
                continue;
            }
            let listed_at = listing.map_or(inventory.listed.uptime, |listing| listing.read_at);
            let has_known_work = is_unfinished
                || look.is_some_and(|look| look.old_enough_at.is_some_and(|at| now >= at))
                || (with_work.contains(&device) && look.is_none_or(|look| look.at < listed_at));
            let is_behind = now > listed_at + interval.max(config.scan.inventory_interval.0) + Duration::from_secs(1);
            let is_due = match self.rest_until.get(&class) {
                Some(&until) => has_known_work && until < now + rest_after(MAX_ADVANCE, config),
                None => {
                    has_known_work || mount.is_some_and(|mount| may_have_unseen_work(mount, look, is_behind, latest))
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

    /// Notes what a look at the batch's mounts found.
    pub fn note(&mut self, devices: &[Device], found: Option<&Analysis>, is_unfinished: bool, began: Duration) {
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
            let earlier = self.looks.get(&device).and_then(|look| look.old_enough_at).filter(|&at| at > began);
            let old_enough_at = earlier.into_iter().chain(old_enough_at.get(&device).copied()).min();
            self.looks.insert(device, LastLook { at: began, changed, has_objects, old_enough_at, is_unfinished });
        }
    }

    /// Makes the batch rest, and returns the part of `cost` that comes out of the budget.
    pub fn charge(&mut self, batch: &Batch, cost: Duration, removed: u64, config: &Config, now: Duration) -> Duration {
        let cpu_share = config.scan.cpu_percent / 100.0;
        let earned = (now - std::mem::replace(&mut self.credited_at, now)).mul_f64(cpu_share * REMOVAL_CREDIT_PART);
        let credit = (self.removal_credit + earned).min(MAX_REMOVAL_CREDIT);
        let on_credit = cost.min(CPU_PER_REMOVAL.mul_f64(removed as f64)).min(credit);
        self.removal_credit = credit - on_credit;
        let rested_at = self.rest_until.remove(&batch.class).unwrap_or(now).max(now);
        let classes_sharing = self.rest_until.len() as u32 + 1;
        self.rest_until.insert(batch.class, rested_at + rest_after((cost - on_credit) * classes_sharing, config));
        cost - on_credit
    }
}

fn rest_after(cost: Duration, config: &Config) -> Duration {
    cost.div_f64(config.scan.cpu_percent / 100.0 * COLLECTORS_PART)
}

/// Those with orphans, or with a name that a killed collector left.
pub fn devices_with_work(analysis: &Analysis, may_remove: impl Fn(&Candidate) -> bool) -> HashSet<Device> {
    let orphans = analysis.inventory.verdicts.orphans.iter().filter(|orphan| may_remove(orphan));
    let listings = analysis.snapshot.inventory.listings.iter();
    let set_aside = listings.filter(|(_, listing)| listing.has_set_aside);
    orphans.map(|orphan| orphan.object.id.device).chain(set_aside.map(|(&device, _)| device)).collect()
}

/// The inventory may have left objects out, or be slowed by files that are no concern of this mount's.
fn may_have_unseen_work(mount: &Mount, look: Option<&LastLook>, is_behind: bool, latest: &Analysis) -> bool {
    let inventory = &latest.snapshot.inventory;
    let listing = inventory.listings.get(&mount.device);
    let objects = listing.map_or(0, |listing| listing.producer_entries);
    let is_quicker_alone = objects * 4 < inventory.segments.len();
    let may_have_objects = look.is_none_or(|look| look.has_objects || look.changed != mount.changed);
    may_have_objects && (listing.is_some_and(|listing| !listing.complete) || (is_behind && is_quicker_alone))
}
