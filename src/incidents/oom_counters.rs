//! Follows the kernel's counts of OOM kills, for the node and for each cgroup.
//!
//! The counts are read at different instants, and a cgroup's count disappears with the cgroup. So
//! kills are collected until the counts stop changing. Each kill is then assigned to the deepest
//! cgroup that counted it.

use std::sync::Arc;
use std::time::Duration;

use crate::forecast::is_within;
use crate::model::{CgroupMemory, HashMap, Moment, Process, Snapshot};

/// A victim's exit may be noticed this long before its kill shows in a count.
const MAX_COUNT_LAG: Duration = Duration::from_secs(3);

/// Kills that were counted close together.
pub struct Burst {
    pub began: Moment,
    /// A process that exited before this uptime is not a victim.
    pub since: Duration,
    /// The uptime at which a count last went up.
    pub latest: Duration,
    on_node: u64,
    by_cgroup: HashMap<Arc<str>, u64>,
}

impl Burst {
    /// The kills of each cgroup, without those of its descendants. The path is `None` if only the node counted them.
    pub fn kills(&self) -> Vec<(Option<Arc<str>>, u64)> {
        let mut counted: Vec<_> = self.by_cgroup.iter().collect();
        counted.sort_by_key(|(path, _)| (std::cmp::Reverse(path.len()), *path));
        let mut own: Vec<(Option<Arc<str>>, u64)> = Vec::new();
        for (path, kills) in counted {
            let descendants =
                own.iter().filter(|(deeper, _)| deeper.as_ref().is_some_and(|deeper| is_within(deeper, path)));
            own.push((Some(path.clone()), kills.saturating_sub(descendants.map(|(_, kills)| kills).sum())));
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
    /// The uptimes of the previous two snapshots, older first.
    read_at: [Duration; 2],
}

impl OomCounters {
    pub fn observe(&mut self, snapshot: &Snapshot) {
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
        // The count of a cgroup that is read for the first time may be old. Accept only as many kills
        // as the node has just counted and no unrelated cgroup explains.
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

    /// Whether the latest count of the cgroup `path` would include a kill of `process`. The process
    /// was in that cgroup or in a descendant.
    pub fn would_count(&self, path: &str, process: &Process) -> bool {
        // From inside a cgroup namespace, a process's path shares only its last component with the host's.
        let directly_in = path.rsplit('/').next() == process.cgroup.rsplit('/').next();
        self.cgroups.get(path).is_some_and(|memory| directly_in || !memory.oom_kills_are_local)
    }

    fn burst_at(&mut self, time: Moment) -> &mut Burst {
        // Readings are slow on a node that is out of memory, so the kill may date from the previous reading.
        let since = self.read_at[0].min(time.uptime.saturating_sub(MAX_COUNT_LAG));
        let new = || Burst { began: time, since, latest: time.uptime, on_node: 0, by_cgroup: HashMap::default() };
        let burst = self.burst.get_or_insert_with(new);
        burst.latest = time.uptime;
        burst
    }
}
