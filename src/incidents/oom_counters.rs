//! The kernel's counts of OOM kills, of the node and of each cgroup.
//!
//! They are read at different instants, and a cgroup's goes with the cgroup. So kills are gathered
//! until the counts rest, and each is then put down to the deepest cgroup that counted it.

use std::sync::Arc;
use std::time::Duration;

use crate::forecast::is_within;
use crate::model::{CgroupMemory, HashMap, Moment, Process, Snapshot};

/// How long before its kill was counted a victim may have been found gone.
const COUNT_LAG: Duration = Duration::from_secs(3);

/// Kills that were counted close together.
pub struct Burst {
    pub began: Moment,
    /// Nothing before this uptime belongs to it.
    pub since: Duration,
    pub latest: Duration,
    on_node: u64,
    by_cgroup: HashMap<Arc<str>, u64>,
}

impl Burst {
    /// The kills of each cgroup, less those beneath it. `None` has those that only the node counted.
    pub fn kills(&self) -> Vec<(Option<Arc<str>>, u64)> {
        let mut counted: Vec<_> = self.by_cgroup.iter().collect();
        counted.sort_by_key(|(path, _)| (std::cmp::Reverse(path.len()), *path));
        let mut own: Vec<(Option<Arc<str>>, u64)> = Vec::new();
        for (path, kills) in counted {
            let beneath =
                own.iter().filter(|(deeper, _)| deeper.as_ref().is_some_and(|deeper| is_within(deeper, path)));
            own.push((Some(path.clone()), kills.saturating_sub(beneath.map(|(_, kills)| kills).sum())));
        }
        own.push((None, self.on_node.saturating_sub(own.iter().map(|(_, kills)| kills).sum())));
        own.retain(|&(_, kills)| kills > 0);
        own
    }
}

#[derive(Default)]
pub struct OomCounters {
    node: Option<u64>,
    cgroups: HashMap<Arc<str>, Arc<CgroupMemory>>,
    pub burst: Option<Burst>,
    /// The uptimes of the two snapshots before, the older first.
    read_at: [Duration; 2],
}

impl OomCounters {
    pub fn read(&mut self, snapshot: &Snapshot) {
        let node = snapshot.node.oom_kills;
        let on_node =
            node.zip(std::mem::replace(&mut self.node, node)).map_or(0, |(now, before)| now.saturating_sub(before));
        if on_node > 0 {
            self.burst_at(snapshot.time).on_node += on_node;
        }
        let before = std::mem::take(&mut self.cgroups);
        let (mut counted, mut first_seen) = (Vec::new(), Vec::new());
        for memory in snapshot.workloads.iter().flat_map(|workload| [&workload.memory, &workload.tightest]).flatten() {
            let Some(count) = memory.oom_kills else { continue };
            if self.cgroups.insert(memory.path.clone(), memory.clone()).is_some() {
                continue;
            }
            match before.get(&memory.path).and_then(|before| count.checked_sub(before.oom_kills?)) {
                Some(0) => {}
                Some(kills) => counted.push((&memory.path, kills)),
                None => first_seen.push((&memory.path, count)),
            }
        }
        // A cgroup seen for the first time may have counted its kills long ago. It gets only those
        // that the node has just counted, and no other branch of the hierarchy.
        for (path, count) in first_seen {
            let elsewhere = counted.iter().filter(|(other, _)| !is_within(path, other) && !is_within(other, path));
            let kills = count.min(on_node.saturating_sub(elsewhere.map(|&(_, kills)| kills).max().unwrap_or(0)));
            counted.extend((kills > 0).then_some((path, kills)));
        }
        for (path, kills) in counted {
            *self.burst_at(snapshot.time).by_cgroup.entry(path.clone()).or_default() += kills;
        }
        self.read_at = [self.read_at[1], snapshot.time.uptime];
    }

    /// Whether the latest snapshot has a count of the cgroup `path` that the kill of `process`, which
    /// was in it or beneath it, would be in.
    pub fn covers(&self, path: &str, process: &Process) -> bool {
        // From inside a cgroup namespace, a process's path has only its end in common with the host's.
        let directly_in = path.rsplit('/').next() == process.cgroup.rsplit('/').next();
        self.cgroups.get(path).is_some_and(|memory| directly_in || !memory.oom_kills_are_local)
    }

    fn burst_at(&mut self, time: Moment) -> &mut Burst {
        // A node that is out of memory is read slowly, and the last reading may have lasted through the kill.
        let since = self.read_at[0].min(time.uptime.saturating_sub(COUNT_LAG));
        let new = || Burst { began: time, since, latest: time.uptime, on_node: 0, by_cgroup: HashMap::default() };
        let burst = self.burst.get_or_insert_with(new);
        burst.latest = time.uptime;
        burst
    }
}
