//! Finds who is filling a mount right now, from a few readings and without the agent.

use std::time::Duration;

use crate::diagnosis::advice;
use crate::model::{Device, HashMap, HashSet, Mount, ProcessId, Resource, Segment, Snapshot, Uid};
use crate::text;

/// The readings take a few seconds, so they are made only for a mount in which a file changed this recently.
const RECENT: Duration = Duration::from_secs(2);
/// Slower growth is not urgent, and a few seconds cannot measure it.
const MAX_SECONDS_LEFT: f64 = 6.0 * 3600.0;

/// A process, or the owner of files that no process holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Writer {
    Process(ProcessId),
    Owner(Uid),
}

#[derive(Default)]
struct Readings {
    used: Vec<u64>,
    first: HashMap<Writer, u64>,
    latest: HashMap<Writer, u64>,
}

#[derive(Default)]
pub struct MountGrowth {
    /// The mounts whose usage has not fallen.
    mounts: HashMap<Device, Readings>,
    times: Vec<Duration>,
    /// What each process had written at the first reading and at the latest. A writer may close each file at once.
    written: HashMap<ProcessId, (u64, u64)>,
}

impl MountGrowth {
    /// `bytes_written` gives a process's count of bytes that it wrote to anything but a disk.
    pub fn observe(&mut self, snapshot: &Snapshot, bytes_written: impl Fn(ProcessId) -> Option<u64>) {
        let segments = &snapshot.inventory.segments;
        if self.times.is_empty() {
            // A write through a mapping may not move a timestamp, so a held file with holes counts too.
            let may_grow = |segment: &&Segment| {
                segment.facts.is_some_and(|facts| {
                    let has_holes = !segment.holders.is_empty() && facts.allocated_bytes < facts.size_bytes;
                    has_holes || snapshot.time.wall.since(facts.touched) < RECENT
                })
            };
            self.mounts = segments.iter().filter(may_grow).map(|file| (file.id.device, Readings::default())).collect();
        }
        self.times.push(snapshot.time.uptime);
        self.mounts.retain(|&device, readings| {
            let Some(usage) = snapshot.mount(device).and_then(|mount| mount.bytes) else { return false };
            readings.used.push(usage.used);
            readings.latest = bytes_by_writer(device, snapshot);
            if readings.used.len() == 1 {
                readings.first = readings.latest.clone();
            }
            // After three equal readings, further ones would only delay the command.
            readings.used.is_sorted() && (readings.used.len() < 3 || readings.used[0] < usage.used)
        });
        let owners = self.mounts.values().flat_map(|readings| readings.latest.keys());
        let owners: HashSet<Writer> = owners.filter(|writer| matches!(writer, Writer::Owner(_))).copied().collect();
        for process in snapshot.processes.iter().filter(|process| owners.contains(&Writer::Owner(process.uid))) {
            if let Some(bytes) = bytes_written(process.id) {
                self.written.entry(process.id).or_insert((bytes, bytes)).1 = bytes;
            }
        }
    }

    /// The only process of `uid` that wrote about enough to explain `gain`.
    fn sole_writer(&self, uid: Uid, gain: u64, snapshot: &Snapshot) -> Option<Writer> {
        let mut writers = self.written.iter().filter(|&(&id, (first, latest))| {
            latest.saturating_sub(*first) >= gain / 2 && snapshot.process(id).is_some_and(|process| process.uid == uid)
        });
        writers.next().filter(|_| writers.next().is_none()).map(|(&id, _)| Writer::Process(id))
    }

    pub fn needs_another_reading(&self) -> bool {
        self.times.len() < super::READINGS && !self.mounts.is_empty()
    }

    /// A sentence about the growth and who causes it. A single increase does not count.
    pub(super) fn describe(&self, mount: &Mount, snapshot: &Snapshot) -> Option<String> {
        let Readings { used, first, latest } = self.mounts.get(&mount.device)?;
        used.windows(2).filter(|pair| pair[0] < pair[1]).nth(1)?;
        let per_second = (used.last()? - used[0]) as f64 / (*self.times.last()? - self.times[0]).as_secs_f64();
        let usage = mount.bytes.filter(|usage| usage.free() as f64 / per_second < MAX_SECONDS_LEFT)?;
        let gains =
            latest.iter().map(|(writer, bytes)| (writer, bytes.saturating_sub(*first.get(writer).unwrap_or(&0))));
        let who = gains.filter(|&(_, gain)| gain > 0).max_by_key(|&(_, gain)| gain).and_then(|(&writer, gain)| {
            let sole = if let Writer::Owner(uid) = writer { self.sole_writer(uid, gain, snapshot) } else { None };
            let writer = match sole.unwrap_or(writer) {
                Writer::Process(id) => {
                    let process = snapshot.process(id)?;
                    format!("{} (pid {}, {})", process.command, id.pid, process.workload)
                }
                Writer::Owner(uid) => format!("User {}, with files that no process holds,", snapshot.user(uid)),
            };
            Some(format!("{writer} is filling it now, and added {} during this check. ", text::bytes(gain)))
        });
        Some(who.unwrap_or_default() + &advice::describe_growth(Resource::ShmBytes, usage, per_second))
    }
}

/// A segment counts for its first holder, which is the parent if forked workers inherited the segment.
fn bytes_by_writer(device: Device, snapshot: &Snapshot) -> HashMap<Writer, u64> {
    let mut bytes = HashMap::default();
    for segment in snapshot.inventory.segments.iter().filter(|segment| segment.id.device == device) {
        let holder = snapshot.inventory.holders_of(segment).next().map(|holder| Writer::Process(holder.id));
        if let Some(writer) = holder.or(segment.uid().map(Writer::Owner)) {
            *bytes.entry(writer).or_default() += segment.known_bytes();
        }
    }
    bytes
}
