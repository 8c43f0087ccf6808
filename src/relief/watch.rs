//! Finds the limits that are about to be reached, and says when to try to raise each.
//!
//! A job can fill 64 MiB between two snapshots. So the limits that relief may raise are read again here, more often.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::decision::wanted_limit;
use super::{Privileges, Reliever, Request, owner_of, read_fds};
use crate::model::{
    Device, HashMap, Mount, MountOrigin, ProcessId, Relief, ReliefOutcome, Resource, Snapshot, TokenBucket, Uid, Usage,
    WallTime,
};
use crate::probe::timeout_runner::TimeoutRunner;
use crate::probe::tmpfs::OpenTmpfs;

/// Inodes and descriptors are seldom near their limits, so they are watched only from this ratio.
const WATCHED_FROM: f64 = 0.125;
/// Before Linux 6.2, counting descriptors means listing them. Above this limit, the snapshots are frequent enough.
const MAX_POLLED_FD_LIMIT: u64 = 4096;
/// Bounds the time of one round. The limits with the lowest ratios are left to the snapshots.
const MAX_POLLED: usize = 128;
/// A limit whose usage has not changed for a whole window is read in one of this many rounds.
const IDLE_ROUNDS: u64 = 3;
/// The rate is the mean over this time, so that one write does not look like fast growth.
const RATE_WINDOW: Duration = Duration::from_secs(1);
/// Each change waits for the disk. After this many, the mounts are read again.
const MAX_ATTEMPTS_PER_ROUND: usize = 8;
/// A refusal is reconsidered at doubling intervals, since memory may become free.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// One user's records must not push the others out of the audit log. The burst covers 8 ranks with 32 workers each.
const RECORDS_BURST: u32 = 256;
const RECORDS_INTERVAL: Duration = Duration::from_secs(10);

/// One limit of one mount or process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Subject {
    Mount(Device, Option<WallTime>, Resource),
    Process(ProcessId),
}

pub struct Watcher {
    reliever: Reliever,
    /// `None` in a dry run, which needs none.
    privileges: Option<Privileges>,
    watched: HashMap<Subject, Watched>,
    /// By user, and by whether the records are about processes.
    records: HashMap<(Uid, bool), TokenBucket<Duration>>,
    runner: TimeoutRunner<Subject>,
    /// The uptime of the snapshot that `watched` is from.
    selected_at: Duration,
    round: u64,
}

#[derive(Default)]
struct Watched {
    mount: Option<Arc<Mount>>,
    uid: Uid,
    is_polled: bool,
    usage: Usage,
    /// The uptime and the amount used, oldest first.
    readings: VecDeque<(Duration, u64)>,
    /// The attempts and the last reported outcome are those at the present limit.
    attempts: u32,
    retry_at: Duration,
    reported: Option<ReliefOutcome>,
}

impl Watched {
    fn observe(&mut self, usage: Usage, now: Duration) {
        if usage.limit != self.usage.limit {
            (self.attempts, self.retry_at, self.reported) = (0, Duration::ZERO, None);
        }
        self.usage = usage;
        self.readings.push_back((now, usage.used));
        while self.readings.get(1).is_some_and(|&(at, _)| at + RATE_WINDOW <= now) {
            self.readings.pop_front();
        }
    }

    fn rate(&self) -> f64 {
        match (self.readings.front(), self.readings.back()) {
            (Some(&(began, first)), Some(&(ended, last))) if ended > began => {
                last.saturating_sub(first) as f64 / (ended - began).as_secs_f64()
            }
            _ => 0.0,
        }
    }

    fn is_idle(&self) -> bool {
        self.readings.len() > 1 && self.readings.iter().all(|&(_, used)| used == self.usage.used)
    }
}

impl Watcher {
    /// The time between two rounds. A job that writes 100 MiB a second moves 10 MiB in it.
    pub const INTERVAL: Duration = Duration::from_millis(100);

    pub fn new(reliever: Reliever) -> Self {
        let (watched, records, runner, selected_at, round) = Default::default();
        let privileges = (!reliever.is_dry_run).then(Privileges::own);
        Self { reliever, privileges, watched, records, runner, selected_at, round }
    }

    /// Reads the limits, and raises those that need it. Returns each outcome that has not been reported yet.
    pub fn run_round(&mut self, snapshot: &Snapshot, now: Duration) -> Vec<Relief> {
        if std::mem::replace(&mut self.selected_at, snapshot.time.uptime) != snapshot.time.uptime {
            self.select(snapshot, now);
        }
        self.poll(now);
        let is_due =
            |watched: &Watched| now >= watched.retry_at && wanted_limit(watched.usage, watched.rate()).is_some();
        let mut due = Vec::from_iter(self.watched.iter().filter(|(_, watched)| is_due(watched)));
        due.sort_by_key(|(_, watched)| (watched.attempts > 0, watched.mount.is_none(), watched.retry_at));
        let due = Vec::from_iter(due.into_iter().take(MAX_ATTEMPTS_PER_ROUND).map(|(&subject, _)| subject));
        due.into_iter().filter_map(|subject| self.attempt(subject, snapshot, now)).collect()
    }

    /// Chooses the limits to watch. This only saves work: [`Reliever`] decides on its own what may change.
    fn select(&mut self, snapshot: &Snapshot, now: Duration) {
        let mut earlier = std::mem::take(&mut self.watched);
        let mut chosen = Vec::new();
        let may_resize = self.privileges.is_none_or(|own| own.resize.is_ok());
        for mount in snapshot.mounts.iter().filter(|mount| may_resize && may_be_enlarged(mount)) {
            for resource in [Resource::ShmBytes, Resource::ShmInodes] {
                let (subject, uid) = (Subject::Mount(mount.device, mount.born, resource), owner_of(mount, snapshot));
                chosen.extend(mount.usage(resource).map(|usage| (subject, usage, uid, Some(mount))));
            }
        }
        for process in &snapshot.processes {
            let usage = process.fd_usage().filter(|usage| Some(usage.limit) < process.open_fds_hard_limit);
            let usage = usage.filter(|_| self.privileges.is_none_or(|own| own.may_raise_fds_of(process.uid)));
            chosen.extend(usage.map(|usage| (Subject::Process(process.id), usage, process.uid, None)));
        }
        let is_near = |subject, usage: Usage| {
            usage.ratio() >= WATCHED_FROM || matches!(subject, Subject::Mount(_, _, Resource::ShmBytes))
        };
        // An entry stays while its mount or process does, so that a sawtooth is reported once.
        chosen.retain(|&(subject, usage, ..)| is_near(subject, usage) || earlier.contains_key(&subject));
        chosen.sort_by(|a, b| b.3.is_some().cmp(&a.3.is_some()).then(b.1.ratio().total_cmp(&a.1.ratio())));
        let mut polled = 0;
        for (subject, usage, uid, mount) in chosen {
            let mut watched = earlier.remove(&subject).unwrap_or_default();
            let is_cheap = mount.is_some() || usage.limit <= MAX_POLLED_FD_LIMIT;
            watched.is_polled = polled < MAX_POLLED && is_cheap && is_near(subject, usage);
            polled += usize::from(watched.is_polled);
            if !watched.is_polled || watched.readings.is_empty() {
                watched.observe(
                    usage,
                    snapshot.time.uptime.max(watched.readings.back().map_or(Duration::ZERO, |last| last.0)),
                );
            }
            self.watched.insert(subject, Watched { mount: mount.cloned().map(Arc::new), uid, ..watched });
        }
        self.records.retain(|_, bucket| !bucket.is_full(now));
    }

    fn poll(&mut self, now: Duration) {
        self.round += 1;
        let with_idle = self.round.is_multiple_of(IDLE_ROUNDS);
        let due = self.watched.iter().filter(|(_, watched)| watched.is_polled && (with_idle || !watched.is_idle()));
        let reads = due.map(|(&subject, watched)| (subject, (subject, watched.mount.clone())));
        let read = |(subject, mount): (Subject, Option<Arc<Mount>>)| match subject {
            Subject::Mount(_, _, resource) => OpenTmpfs::reopen(mount.as_ref()?).ok()?.read_usage(resource).ok()?,
            Subject::Process(id) => Some(read_fds(id)?.0),
        };
        for (subject, usage) in self.runner.run(reads, read) {
            if let Some((watched, usage)) = self.watched.get_mut(&subject).zip(usage.flatten()) {
                watched.observe(usage, now);
            }
        }
    }

    fn attempt(&mut self, subject: Subject, snapshot: &Snapshot, now: Duration) -> Option<Relief> {
        let watched = self.watched.get_mut(&subject)?;
        watched.retry_at = now + FIRST_RETRY.saturating_mul(2_u32.saturating_pow(watched.attempts)).min(MAX_RETRY);
        watched.attempts = watched.attempts.saturating_add(1);
        let records = self.records.entry((watched.uid, watched.mount.is_none()));
        let records = records.or_insert_with(|| TokenBucket::new(RECORDS_INTERVAL, RECORDS_BURST, now));
        if !records.overdrawn_for(now).is_zero() {
            return None;
        }
        let rate = watched.rate();
        let relief = match subject {
            Subject::Mount(_, _, resource) => {
                let request = |usage: Option<Usage>| wanted_limit(usage?, rate).map(Request::UpTo);
                self.reliever.grow_mount(watched.mount.as_ref()?, resource, snapshot, request)?
            }
            Subject::Process(id) => self.reliever.raise_fds(snapshot.process(id)?, snapshot, rate)?,
        };
        if relief.outcome == ReliefOutcome::WouldRaise {
            watched.retry_at = Duration::MAX;
        }
        let is_new = watched.reported.replace(relief.outcome) != Some(relief.outcome);
        if relief.outcome == ReliefOutcome::Raised {
            watched.observe(Usage { limit: relief.new_limit, ..watched.usage }, now);
        }
        if is_new || relief.outcome == ReliefOutcome::Failed {
            records.take(1.0, now);
        }
        is_new.then_some(relief)
    }
}

/// `Mount::borrowed` is left out: it is from a mount table that may be seconds old, and device numbers are reused.
fn may_be_enlarged(mount: &Mount) -> bool {
    mount.workload.is_some()
        && mount.origin == MountOrigin::DevShm
        && !mount.behind_link
        && !mount.inodes.is_some_and(Usage::allows_no_files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_the_growth_over_the_last_second() {
        let rate = |readings: &[(u64, u64)]| {
            let mut watched = Watched::default();
            for &(millis, used) in readings {
                watched.observe(Usage { used, limit: 100 }, Duration::from_millis(millis));
            }
            watched.rate()
        };
        assert_eq!(rate(&[(0, 50)]), 0.0);
        assert_eq!(rate(&[(0, 0), (500, 10)]), 20.0);
        assert_eq!(rate(&[(0, 0), (900, 0), (1000, 10)]), 10.0);
        assert_eq!(rate(&[(0, 0), (500, 60), (1000, 60), (1500, 60)]), 0.0);
        assert_eq!(rate(&[(0, 60), (500, 10)]), 0.0);
    }
}
