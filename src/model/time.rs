//! Wall-clock time and uptime.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// A time on the wall clock, in nanoseconds since the Unix epoch. The clock can be stepped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WallTime(pub i64);

impl WallTime {
    pub fn new(seconds: i64, nanoseconds: u32) -> Self {
        Self(seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds.into()))
    }

    /// Zero when `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn unix_seconds(self) -> f64 {
        self.0 as f64 / 1e9
    }

    pub fn rfc3339(self) -> String {
        humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + self.since(Self(0))).to_string()
    }
}

/// A time since boot in half the size of a `Duration`, even in an `Option`. For records that exist for every segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Duration", into = "Duration")]
pub struct Uptime(NonZeroU64);

impl Uptime {
    pub fn get(self) -> Duration {
        Duration::from_nanos(self.0.get() - 1)
    }
}

impl From<Duration> for Uptime {
    fn from(uptime: Duration) -> Self {
        Self(NonZeroU64::MIN.saturating_add(uptime.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<Uptime> for Duration {
    fn from(uptime: Uptime) -> Self {
        uptime.get()
    }
}

/// One instant on both clocks. Files have wall times and processes have uptimes, so a comparison needs both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    pub wall: WallTime,
    /// Time since boot, which is never stepped.
    pub uptime: Duration,
}

impl Moment {
    /// The uptime at which the wall clock read `time`, had it never been stepped. A time in the
    /// future counts as now.
    pub fn uptime_at(self, time: WallTime) -> Duration {
        self.uptime.saturating_sub(self.wall.since(time))
    }

    pub fn since(self, earlier: Self) -> Duration {
        self.uptime.saturating_sub(earlier.uptime)
    }

    /// Whether the wall clock was set between `earlier` and now. Slewing moves both clocks alike. The two
    /// clocks are read one after the other, so a difference of up to half a second is ignored.
    pub fn clock_stepped_since(self, earlier: Self) -> bool {
        let wall_elapsed = i128::from(self.wall.0) - i128::from(earlier.wall.0);
        (wall_elapsed - self.since(earlier).as_nanos() as i128).abs() > 500_000_000
    }
}
