//! Which segments exist and who holds them.
//!
//! A round lists the mounts, then reads processes, then joins the two. The listing decides which
//! named segments exist; a segment is unlinked only if a holder was seen to have it so.

mod descriptors;
mod holders;
mod holdings;
pub mod listing;
mod room;
pub mod sysv;
mod through_bpf;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use holders::Choice;
use holders::Holders;
use holdings::Round;
use room::Room;

use super::guard::Guard;
use super::mounts::{BytesAndInodes, Mounts};
use super::processes::Processes;
use super::sys::{self, FileStatus};
use super::{Depth, Options};
use crate::model::{
    BlindSpot, BlindSpots, Device, HashMap, Holder, Inventory, Kind, Listing, Moment, Mount, Segment, SegmentId, Usage,
    WallTime,
};

/// A write in place, or a rename in a folder, leaves no trace on the mount, so even a quiet mount is listed this often.
const LONGEST_LISTING_AGE: Duration = Duration::from_secs(30);
/// A process may open a file on a new mount, and be read, before that mount is discovered.
const DISCOVERY_LAG: Duration = Duration::from_secs(10);

pub struct Inventories {
    pub latest: Arc<Inventory>,
    pub blind_spots: BlindSpots,
    pub holders: Holders,
    listed: HashMap<Device, LastListing>,
    internal: Option<Device>,
    mount_guard: Guard<Device>,
    ipc_guard: Guard<u32>,
}

struct LastListing {
    at: Duration,
    born: Option<WallTime>,
    /// Files that are replaced one for one leave the totals as they were, but not this.
    changed: WallTime,
    totals: BytesAndInodes,
    /// The totals changed while it was being listed or just before, so they may hide more change.
    busy: bool,
    listing: Arc<Listing>,
    blind_spots: BlindSpots,
}

/// A round that has listed the mounts.
pub struct Draft {
    began: Moment,
    segments: Vec<Segment>,
    most_segments: usize,
    round: Arc<Round>,
    blind_spots: BlindSpots,
    stuck_processes: u64,
}

impl Inventories {
    pub fn new() -> Self {
        let memfd = rustix::fs::memfd_create(c"shmwarden", rustix::fs::MemfdFlags::CLOEXEC);
        Self {
            latest: Arc::default(),
            blind_spots: BlindSpots::default(),
            holders: Holders::default(),
            listed: HashMap::default(),
            internal: memfd.ok().and_then(|memfd| FileStatus::of_open(memfd).ok()).map(|status| status.device()),
            mount_guard: Guard::default(),
            ipc_guard: Guard::default(),
        }
    }

    /// Makes the next round list this mount even if its totals are unchanged.
    pub fn note_change(&mut self, device: Device) {
        self.listed.entry(device).and_modify(|last| last.busy = true);
    }

    /// Whether a mount that is at least half full has grown by a hundredth of its size since its listing.
    pub fn is_filling(&self, mounts: &Mounts) -> bool {
        mounts.iter().any(|mount| {
            let (bytes, inodes) = self.listed.get(&mount.device).map(|last| last.totals).unwrap_or_default();
            [(mount.bytes, bytes), (mount.inodes, inodes)].into_iter().any(|(now, listed)| {
                now.is_some_and(|now| now.ratio() >= 0.5 && now.ratio() > listed.map_or(0.0, Usage::ratio) + 0.01)
            })
        })
    }

    pub fn begin(&mut self, mounts: &mut Mounts, processes: &Processes, options: &Options, depth: Depth) -> Draft {
        let began = sys::now();
        if mounts.last_added > self.latest.listed.uptime {
            self.holders.distrust_since(mounts.last_added.saturating_sub(DISCOVERY_LAG));
        }
        let mut blind_spots = BlindSpots::default();
        let mut segments = self.list_mounts(mounts, options, depth, &mut blind_spots);
        segments.extend(self.list_sysv(processes, &mut blind_spots));
        let most_segments = room::most_segments(options.max_files_per_user);
        let round = Round {
            mounts: mounts
                .iter()
                .map(|mount| (mount.device, mount.route.path.as_os_str().as_bytes().to_vec()))
                .collect(),
            internal: self.internal,
            previous: Mutex::default(),
            pids_are_own: processes.pids_are_own,
            iterators: processes.iterators.clone(),
            libraries: options.libraries.clone(),
            most_held: options.max_files_per_user,
            segments: Room::new(most_segments, segments.len()),
            holdings: Room::new(
                room::MOST_HOLDINGS,
                self.holders.known.values().map(|known| known.segments.len()).sum(),
            ),
            described: Mutex::new(segments.iter().map(|segment| segment.id).collect()),
        };
        Draft { began, segments, most_segments, round: Arc::new(round), blind_spots, stuck_processes: 0 }
    }

    fn list_mounts(
        &mut self,
        mounts: &mut Mounts,
        options: &Options,
        depth: Depth,
        blind_spots: &mut BlindSpots,
    ) -> Vec<Segment> {
        let now = sys::now().uptime;
        let mut earlier = std::mem::take(&mut self.listed);
        let mut jobs = Vec::new();
        for mount in mounts.iter() {
            match earlier.remove(&mount.device) {
                Some(last) if depth == Depth::Routine && last.still_holds(mount, now) => {
                    drop(self.listed.insert(mount.device, last))
                }
                last => jobs.push((mount.device, (mount.clone(), last.map(|last| last.totals)))),
            }
        }
        let unchanged = self
            .latest
            .segments
            .iter()
            .filter(|segment| segment.kind == Kind::Named && self.listed.contains_key(&segment.id.device));
        let mut files: Vec<_> = unchanged
            .map(|segment| Segment { name: segment.name.clone(), holders: Box::default(), ..*segment })
            .collect();

        let most = options.max_files_per_user;
        let room = Room::new(room::most_segments(most), files.len());
        let list = move |(mount, before): (Mount, _)| (listing::list_within(&mount, most, &room), mount, before);
        for (device, result) in self.mount_guard.run(jobs, list) {
            match result {
                Some((Ok(mut listed), Mount { born, changed, .. }, before)) => {
                    mounts.set_totals(device, listed.totals);
                    if files.len() < listed.files.len() {
                        std::mem::swap(&mut files, &mut listed.files);
                    }
                    files.append(&mut listed.files);
                    let (totals, listing) = (listed.totals, Arc::new(listed.listing));
                    let busy = before != Some(totals);
                    self.listed.insert(
                        device,
                        LastListing { at: now, born, changed, totals, busy, listing, blind_spots: listed.blind_spots },
                    );
                }
                Some((Err(error), ..)) if sys::is_gone(&error) => {}
                _ => blind_spots.add(BlindSpot::UnreadableMounts, 1),
            }
        }
        self.listed.values().for_each(|last| blind_spots.merge(&last.blind_spots));
        files
    }

    fn list_sysv(&mut self, processes: &Processes, blind_spots: &mut BlindSpots) -> Vec<Segment> {
        let Some(device) = self.internal else { return Vec::new() };
        let members = processes
            .tracked
            .values()
            .rev()
            .filter_map(|tracked| Some((tracked.process.ipc_namespace?, tracked.thread)));
        let jobs = members.collect::<BTreeMap<_, _>>().into_iter().map(|member| (member.0, member));
        let mut segments = Vec::new();
        for (_, result) in self.ipc_guard.run(jobs, move |(namespace, member)| sysv::list(namespace, member, device)) {
            match result {
                Some(Ok(listed)) => segments.extend(listed),
                Some(Err(error)) if sys::is_gone(&error) => {}
                _ => blind_spots.add(BlindSpot::IpcNamespaces, 1),
            }
        }
        segments
    }

    pub fn read_holders(&mut self, draft: &mut Draft, processes: &mut Processes, choice: Choice) {
        let stuck = self.holders.refresh(processes, &draft.round, choice);
        draft.stuck_processes = draft.stuck_processes.max(stuck);
    }

    /// Joins the listing to what the processes hold.
    pub fn finish(&mut self, draft: Draft, processes: &Processes) {
        let Draft { began, mut segments, most_segments, round, mut blind_spots, stuck_processes } = draft;
        let is_watched = |id: &SegmentId| Some(id.device) == round.internal || round.mounts.contains_key(&id.device);
        let mut index: HashMap<SegmentId, u32> =
            segments.iter().zip(0..).map(|(segment, at)| (segment.id, at)).collect();
        let mut holders = Vec::new();
        let mut holdings = Vec::new();
        for (&id, known) in &mut self.holders.known {
            let (Some(holder), Some(tracked)) = (&known.holder, processes.get(id)) else { continue };
            for id in known.segments.iter().filter(|id| is_watched(id)) {
                if let Some(&at) = index.get(id) {
                    holdings.push((at, holders.len() as u32));
                } else if segments.len() >= most_segments {
                    blind_spots.add(BlindSpot::UnlistedFiles, 1);
                } else if let Some(unnamed) = self.holders.unnamed.get(id) {
                    holdings.push((segments.len() as u32, holders.len() as u32));
                    index.insert(*id, segments.len() as u32);
                    segments.push(unnamed.clone());
                } else if known.left_out == 0 {
                    // Its name has gone since, and only the holder can say whether it is still held.
                    known.cpu = None;
                }
            }
            holders.push(Holder { workload: tracked.process.workload.clone(), ..holder.clone() });
        }
        self.holders.unnamed.retain(|id, _| index.get(id).is_some_and(|&at| segments[at as usize].kind != Kind::Named));
        holdings.sort_unstable();
        for same_segment in holdings.chunk_by(|a, b| a.0 == b.0) {
            segments[same_segment[0].0 as usize].holders = same_segment.iter().map(|&(_, holder)| holder).collect();
        }
        segments.shrink_to_fit();

        blind_spots.merge(&self.holders.blind_spots());
        blind_spots.add(BlindSpot::StuckProcesses, stuck_processes.saturating_sub(processes.unread.len() as u64));
        blind_spots
            .add(BlindSpot::UnsizedSegments, segments.iter().filter(|segment| segment.facts.is_none()).count() as u64);
        self.blind_spots = blind_spots;
        let listings = self.listed.iter().map(|(&device, last)| (device, last.listing.clone())).collect();
        self.latest = Arc::new(Inventory { listed: began, segments, holders, listings });
    }
}

impl LastListing {
    fn still_holds(&self, mount: &Mount, now: Duration) -> bool {
        // A mount without limits has no totals to go by.
        let same_totals = mount.bytes.is_some() && mount.inodes.is_some() && self.totals == (mount.bytes, mount.inodes);
        let same_times = (self.born, self.changed) == (mount.born, mount.changed);
        same_totals && same_times && !self.busy && now < self.at + LONGEST_LISTING_AGE
    }
}
