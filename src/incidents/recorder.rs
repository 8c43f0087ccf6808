//! Counts, logs and stores incidents, with a rate limit for each workload.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::record::{Incident, Source};
use super::store::{MAX_KEPT_INCIDENTS, Store};
use crate::model::{Cause, HashMap, Moment, Snapshot, TokenBucket, WorkloadId};
use crate::text;

/// Limits how fast a workload that fails in a loop displaces other records. This many of its incidents are
/// stored at once, and then one each [`REFILL_INTERVAL`]. The rest are only counted.
const BURST: u32 = MAX_KEPT_INCIDENTS as u32 / 2;
const REFILL_INTERVAL: Duration = Duration::from_secs(10);
/// The agent's first scans may not read every process. So a process that was already at its limit when the agent
/// started can be found up to this long after the start.
const FIRST_READING_DELAY: Duration = Duration::from_secs(30);

pub struct Recorder {
    store: Store,
    started: Option<Moment>,
    counts: BTreeMap<Cause, u64>,
    rate_limits: HashMap<Option<Arc<WorkloadId>>, WorkloadRateLimit>,
}

struct WorkloadRateLimit {
    bucket: TokenBucket<Duration>,
    warned: bool,
}

impl Recorder {
    pub fn new(store: Store) -> Self {
        let counts = Incident::CAUSES.into_iter().map(|cause| (cause, 0)).collect();
        Self { store, started: None, counts, rate_limits: HashMap::default() }
    }

    /// Call this for every snapshot, even without incidents. Returns whether any incident was stored.
    pub fn record(&mut self, incidents: Vec<Incident>, snapshot: &Snapshot) -> bool {
        let (started, now) = (*self.started.get_or_insert(snapshot.time), snapshot.time.uptime);
        self.rate_limits.retain(|_, limit| !limit.bucket.is_full(now));
        let mut stored = false;
        for incident in incidents {
            if incident.source == Source::Reading && self.was_recorded_before_restart(started, &incident, snapshot) {
                continue;
            }
            *self.counts.entry(incident.cause).or_default() += 1;
            let workload = incident.resource_user.workload.clone();
            let bucket = TokenBucket::new(REFILL_INTERVAL, BURST, now);
            let limit = self.rate_limits.entry(workload).or_insert(WorkloadRateLimit { bucket, warned: false });
            if !limit.bucket.try_take(now) {
                if !std::mem::replace(&mut limit.warned, true) {
                    let resource_user = incident.resource_user.to_string();
                    tracing::warn!(
                        "too many incidents from {}; most are now counted but not stored",
                        text::printable(&resource_user)
                    );
                }
                continue;
            }
            tracing::warn!("incident {}: {}", incident.cause.as_str(), text::printable(&incident.summary()));
            self.store.add(incident);
            stored = true;
        }
        stored
    }

    /// The incidents of each cause since the agent started.
    pub fn counts(&self) -> &BTreeMap<Cause, u64> {
        &self.counts
    }

    /// Whether the limit was already reached and recorded before the agent restarted.
    fn was_recorded_before_restart(&self, started: Moment, incident: &Incident, snapshot: &Snapshot) -> bool {
        let is_process_limit = matches!(incident.cause, Cause::FdLimit | Cause::MapCount);
        if incident.time.since(started.wall) > if is_process_limit { FIRST_READING_DELAY } else { Duration::ZERO } {
            return false;
        }
        let mount = snapshot.mounts.iter().find(|mount| Some(&mount.id) == incident.mount.as_ref());
        self.store.all().iter().any(|earlier| {
            (earlier.cause, &earlier.mount) == (incident.cause, &incident.mount)
                && (!is_process_limit || earlier.resource_user.process == incident.resource_user.process)
                && earlier.time < started.wall
                // The earlier incident happened after the node booted, and after the mount was created.
                && started.wall.since(earlier.time) < started.uptime
                && mount.and_then(|mount| mount.born).is_none_or(|born| born <= earlier.time)
        })
    }
}
