//! Groups the readings and refusals at one limit into episodes, so that one event is one incident.

use std::hash::Hash;
use std::time::Duration;

use crate::model::{HashMap, ProcessId, Usage};

/// While usage stays above this ratio, reaching the limit again is the same episode.
const NEAR_LIMIT_RATIO: f64 = 0.9;
/// An episode ends after this long below [`NEAR_LIMIT_RATIO`], so that a short dip does not split it.
const ENDS_AFTER: Duration = Duration::from_secs(10);
/// A refusal this soon after a reading at the limit is the same event.
const SAME_EVENT_WINDOW: Duration = Duration::from_secs(10);

struct Episode {
    began: Duration,
    last_near_limit: Duration,
    process: Option<ProcessId>,
    /// Whether a hook has reported a refusal in this episode.
    refused: bool,
}

/// The open episode of each limit. `K` identifies a limit.
pub struct Episodes<K>(HashMap<K, Episode>);

impl<K> Default for Episodes<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Clone + Eq + Hash> Episodes<K> {
    /// Returns whether this reading begins an episode. Only a reading at the limit can begin one.
    pub fn add_reading(&mut self, key: &K, now: Duration, usage: Usage, process: Option<ProcessId>) -> bool {
        if usage.ratio() < NEAR_LIMIT_RATIO {
            return false;
        }
        if let Some(episode) = self.0.get_mut(key) {
            (episode.last_near_limit, episode.process) = (now, episode.process.or(process));
            return false;
        }
        let reached = usage.free() == 0;
        if reached {
            self.0.insert(key.clone(), Episode { began: now, last_near_limit: now, process, refused: false });
        }
        reached
    }

    /// Returns whether the kernel's refusal of `process` is a new event.
    pub fn add_refusal(&mut self, key: &K, now: Duration, process: ProcessId) -> bool {
        let episode = Episode { began: now, last_near_limit: now, process: Some(process), refused: true };
        self.0.insert(key.clone(), episode).is_none_or(|earlier| {
            earlier.process != Some(process) && (earlier.refused || now >= earlier.began + SAME_EVENT_WINDOW)
        })
    }

    /// Ends the episodes that are over. Call this after adding the readings of `now`.
    pub fn expire(&mut self, now: Duration, has_ended: impl Fn(ProcessId) -> bool) {
        self.0.retain(|_, episode| {
            // If the next job reaches the limit, that is a new episode however soon it happens.
            let job_is_over = episode.last_near_limit < now && episode.process.is_some_and(&has_ended);
            !job_is_over && now < episode.last_near_limit + ENDS_AFTER
        });
    }
}
