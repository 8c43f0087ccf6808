//! Groups the readings and refusals at one limit into episodes, so that one event is one incident.

use std::hash::Hash;
use std::time::Duration;

use crate::model::{HashMap, ProcessId, Usage};

/// A limit that stays above this is still in the same episode, however often it is touched.
const NEAR: f64 = 0.9;
/// An episode ends after this long below [`NEAR`].
const ENDS_AFTER: Duration = Duration::from_secs(10);
/// A refusal this soon after a limit was seen reached is the same event.
const SAME_EVENT: Duration = Duration::from_secs(10);

struct Episode {
    began: Duration,
    near_at: Duration,
    process: Option<ProcessId>,
    /// The kernel has reported a refusal in it.
    refused: bool,
}

/// By the limit that `K` names.
pub struct Episodes<K>(HashMap<K, Episode>);

impl<K> Default for Episodes<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Clone + Eq + Hash> Episodes<K> {
    /// Returns whether this reading begins an episode, which it does only with nothing left.
    pub fn read(&mut self, key: &K, now: Duration, usage: Usage, process: Option<ProcessId>) -> bool {
        if usage.ratio() < NEAR {
            return false;
        }
        if let Some(episode) = self.0.get_mut(key) {
            (episode.near_at, episode.process) = (now, episode.process.or(process));
            return false;
        }
        let reached = usage.free() == 0;
        if reached {
            self.0.insert(key.clone(), Episode { began: now, near_at: now, process, refused: false });
        }
        reached
    }

    /// The kernel refused `process`. Returns whether that is a new event.
    pub fn refused(&mut self, key: &K, now: Duration, process: ProcessId) -> bool {
        let episode = Episode { began: now, near_at: now, process: Some(process), refused: true };
        self.0.insert(key.clone(), episode).is_none_or(|earlier| {
            earlier.process != Some(process) && (earlier.refused || now >= earlier.began + SAME_EVENT)
        })
    }

    /// Call it after the readings of `now`.
    pub fn expire(&mut self, now: Duration, has_ended: impl Fn(ProcessId) -> bool) {
        self.0.retain(|_, episode| {
            // The next job's trouble is its own, however soon it comes.
            let job_is_over = episode.near_at < now && episode.process.is_some_and(&has_ended);
            !job_is_over && now < episode.near_at + ENDS_AFTER
        });
    }
}
