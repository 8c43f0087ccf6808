//! What relief has done since the agent started, for the metrics and for `status`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Relief, ReliefOutcome, Resource, WallTime};

/// Limits the number of series.
const MAX_LATEST: usize = 32;

#[derive(Clone, Default)]
pub struct ReliefHistory {
    pub counts: BTreeMap<(Resource, ReliefOutcome), u64>,
    /// The latest for each resource, outcome, mount and workload. Oldest first.
    latest: Vec<Relief>,
}

impl ReliefHistory {
    pub fn record(&mut self, relief: Relief) {
        *self.counts.entry((relief.resource, relief.outcome)).or_default() += 1;
        let key = |of: &Relief| (of.resource, of.outcome, of.mount.clone(), of.workload_id.clone(), of.uid);
        self.latest.retain(|earlier| key(earlier) != key(&relief));
        self.latest.push(relief);
        if self.latest.len() > MAX_LATEST {
            // The user with the most entries loses the oldest, so that one user cannot fill all the series.
            let entries_of_user =
                |at: &usize| self.latest.iter().filter(|other| other.uid == self.latest[*at].uid).count();
            self.latest.remove((0..self.latest.len()).rev().max_by_key(entries_of_user).unwrap_or_default());
        }
    }

    /// Newest first.
    pub fn latest(&self, max_age: Duration, now: WallTime) -> impl Iterator<Item = &Relief> {
        self.latest.iter().rev().filter(move |relief| now.since(relief.time) < max_age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::visibility::{ROOT, reliefs};

    #[test]
    fn one_users_entries_neither_push_out_anothers_nor_show_to_them() {
        let relief = |uid: u32, mount: u32| {
            let fields = serde_json::json!({
                "time": "1970-01-01T00:00:00Z", "outcome": "raised", "resource": "shm_bytes",
                "mount": mount.to_string(), "uid": uid, "user": "", "new_limit": 1,
            });
            serde_json::from_value(fields).unwrap()
        };
        let mut history = ReliefHistory::default();
        history.record(relief(1001, 0));
        (1..=100).chain([100]).for_each(|mount| history.record(relief(1002, mount)));
        let mounts = |viewer| {
            let latest = reliefs(viewer, history.latest(Duration::MAX, WallTime(0)));
            Vec::from_iter(latest.map(|relief| relief.mount.as_ref().unwrap().parse::<u32>().unwrap()))
        };
        assert_eq!(mounts(ROOT), Vec::from_iter((70..=100).rev().chain([0])));
        assert_eq!(mounts(1001), [0]);
        assert_eq!(history.counts.values().sum::<u64>(), 102);
    }
}
