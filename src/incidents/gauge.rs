//! One limit's readings, turned into events: it was reached, or it was about to be.

use std::time::Duration;

use crate::forecast::{Forecast, Party};
use crate::model::{Moment, Mount, ProcessId, Usage};

/// A limit that stays above this is still in the same episode, however often it is touched.
const NEAR: f64 = 0.9;
const CALM: Duration = Duration::from_secs(10);
/// A refusal this soon after a limit was seen reached is the same event.
const SAME_EVENT: Duration = Duration::from_secs(10);
/// Python takes seconds to unwind and stop its workers.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
/// A forecast leak is unlikely to stop of itself above this.
const ALL_BUT_FULL: f64 = 0.97;
/// A forecast this short is as good as a step that does not fit, and holds at an uneven pace too.
const BRINK_SECONDS: f64 = 4.0;
/// A high is only a high compared with so long before it.
const HIGH_LASTS: Duration = Duration::from_secs(300);

/// A reading from which one more step of the usual size reaches the limit.
pub struct Brink {
    pub time: Moment,
    pub usage: Usage,
    pub party: Party,
    /// A leak led here, for long enough to be forecast.
    pub foreseen: bool,
    /// Kept here, since a container's mount ends with it.
    pub mount: Option<Mount>,
}

struct Episode {
    began: Duration,
    near_at: Duration,
    process: Option<ProcessId>,
    /// The kernel's report of this event has come.
    reported: bool,
}

#[derive(Default)]
pub struct Gauge {
    pub seen: Duration,
    used: Option<u64>,
    high: (Duration, u64),
    /// When and by how much it last rose, newest first.
    rises: [(Duration, u64); 2],
    rises_in_a_row: u32,
    brink: Option<Brink>,
    episode: Option<Episode>,
}

impl Gauge {
    /// Returns whether this reading begins an episode at the limit.
    pub fn read(&mut self, now: Duration, usage: Usage, process: Option<ProcessId>) -> bool {
        self.seen = now;
        let rise = self.used.replace(usage.used).map_or(0, |before| usage.used.saturating_sub(before));
        self.rises_in_a_row = if rise > 0 { self.rises_in_a_row + 1 } else { 0 };
        if rise > 0 {
            self.rises = [(now, rise), self.rises[0]];
        }
        if usage.used > self.high.1 || now > self.high.0 + HIGH_LASTS {
            self.high = (now, usage.used);
        }
        if let Some(episode) = &mut self.episode {
            if usage.ratio() >= NEAR {
                episode.near_at = now;
                episode.process = episode.process.or(process);
            } else if now >= episode.near_at + CALM {
                self.end_episode();
            }
        }
        let begins = usage.ratio() >= 1.0 && self.episode.is_none();
        if begins {
            self.begin_episode(now, process);
        }
        begins
    }

    /// `slack` is what a program needs at once, and so fails short of the limit by.
    pub fn is_at_the_brink(&self, usage: Usage, slack: u64, forecast: Option<Forecast>) -> bool {
        let imminent = forecast.is_some_and(|forecast| {
            forecast.exhaustion_seconds <= BRINK_SECONDS + slack as f64 / forecast.growth_per_second
        });
        (imminent && self.rises_in_a_row > 0 && usage.ratio() >= NEAR) || self.is_one_step_short(usage, slack)
    }

    /// Whether the latest reading was a new high, and another rise like the last two would not fit.
    fn is_one_step_short(&self, usage: Usage, slack: u64) -> bool {
        let [(latest_at, latest), (earlier_at, earlier)] = self.rises;
        let repeated = earlier > 0 && latest_at < earlier_at + 3 * TIME_TO_DIE;
        (latest_at == self.seen && self.high.0 == self.seen && repeated)
            && (usage.ratio() >= NEAR || self.rises_in_a_row >= 3)
            && usage.free() <= latest.min(earlier) * 3 / 2 + slack
    }

    pub fn stand_at(&mut self, brink: Brink) {
        if self.episode.is_none() {
            self.brink = Some(brink);
        }
    }

    /// The brink, if its process has ended since, or a leak has stopped dead there. A program that
    /// is refused lets go of something before the next reading, so the limit itself is seldom seen.
    pub fn fallen(&mut self, now: Duration, has_ended: impl Fn(ProcessId) -> bool) -> Option<Brink> {
        let patience = |brink: &Brink| if brink.usage.ratio() >= NEAR { TIME_TO_DIE } else { TIME_TO_DIE / 4 };
        let ended = self.brink.take_if(|brink| brink.party.process.is_some_and(&has_ended));
        let overdue = self.brink.take_if(|brink| now > brink.time.uptime + patience(brink));
        let stopped = overdue.filter(|brink| brink.foreseen && brink.usage.ratio() >= ALL_BUT_FULL);
        let Some(brink) = ended.or(stopped) else {
            // The next job's trouble is its own, however soon it comes.
            if self
                .episode
                .as_ref()
                .is_some_and(|episode| episode.near_at < now && episode.process.is_some_and(has_ended))
            {
                self.end_episode();
            }
            return None;
        };
        self.begin_episode(now, brink.party.process);
        Some(brink)
    }

    /// The kernel refused `process`. Returns whether readings had already shown this event.
    pub fn refused(&mut self, now: Duration, process: ProcessId) -> bool {
        let known = self.episode.as_ref().is_some_and(|episode| {
            episode.process == Some(process) || (!episode.reported && now < episode.began + SAME_EVENT)
        });
        self.brink = None;
        self.episode = Some(Episode { began: now, near_at: now, process: Some(process), reported: true });
        known
    }

    fn begin_episode(&mut self, now: Duration, process: Option<ProcessId>) {
        self.brink = None;
        self.episode = Some(Episode { began: now, near_at: now, process, reported: false });
    }

    fn end_episode(&mut self) {
        self.episode = None;
        self.high = (self.seen, self.used.unwrap_or(0));
    }
}
