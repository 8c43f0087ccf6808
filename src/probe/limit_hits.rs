//! Turns what the hooks report into the snapshot's limit hits.

use std::time::Duration;

use super::bpf::Hooks;
use super::mounts::Mounts;
use super::processes::ProcessTracker;
use super::sys;
use super::workloads::Workloads;
use crate::model::{Cause, LimitHit, Moment, Node, WallTime};

/// How long dropped hits are reported as a blind spot: long enough for a scrape to see them.
const DROPS_SHOWN_FOR: Duration = Duration::from_secs(120);
/// Less than the kernel's memory for one open file: `struct file` alone has over 170 bytes.
const MIN_BYTES_PER_OPEN_FILE: u64 = 128;

pub struct LimitHits {
    pub hooks: Hooks,
    dropped: u64,
    /// The part of `dropped` that is no longer shown.
    dropped_long_ago: u64,
    last_drop: Duration,
}

impl LimitHits {
    pub fn watch() -> Self {
        Self { hooks: Hooks::attach(), dropped: 0, dropped_long_ago: 0, last_drop: Duration::ZERO }
    }

    /// The hits since the last call.
    pub fn take(
        &mut self,
        node: &Node,
        mounts: &Mounts,
        processes: &ProcessTracker,
        workloads: &mut Workloads,
    ) -> Vec<LimitHit> {
        self.hooks.set_file_max_reachable(is_file_max_reachable(node));
        let reports = self.hooks.take();
        let now = sys::now();
        self.count_drops(now.uptime);
        let hits = reports.into_iter().filter_map(|(hit, cgroup)| {
            let (cause, usage) = hit.limit(node.max_map_count)?;
            let known = processes.get(hit.process()).map(|tracked| &tracked.process);
            // Ignore a process whose limit was lowered to the number of descriptors that it already had.
            if cause == Cause::FdLimit && known.is_some_and(|process| process.fd_limit_lowered == Some(true)) {
                return None;
            }
            // A full /run or /tmp is not shared memory. A container's /dev/shm may be gone before any scan
            // finds it, so a mount on a folder named `shm` also counts.
            let is_watched = |device| mounts.iter().any(|mount| mount.device == device);
            if hit.device().is_some_and(|device| !hit.is_mounted_as_shm() && !is_watched(device)) {
                return None;
            }
            let freezer = known.and_then(|process| process.freezer_cgroup.as_deref());
            // Use the cgroup that the hook reported, since the process may have moved since the last scan. But `/` may
            // mean that the path was too long, so then use the workload from the last scan.
            let workload = match known.filter(|_| cgroup == "/") {
                Some(process) => process.workload.clone(),
                None => workloads.of_cgroup(&cgroup, freezer, hit.uid, Some(hit.pid_namespace)).0,
            };
            let ago = now.uptime.saturating_sub(hit.uptime());
            Some(LimitHit {
                time: Moment { wall: WallTime(now.wall.0 - ago.as_nanos() as i64), uptime: hit.uptime() },
                cause,
                process: hit.process(),
                own_pid: hit.own_pid,
                pid_namespace: hit.pid_namespace,
                command: hit.command(),
                uid: hit.uid,
                workload,
                device: hit.device(),
                usage,
            })
        });
        let hits: Vec<_> = hits.collect();
        workloads.users.learn(hits.iter().map(|hit| hit.uid));
        hits
    }

    /// How many hits were dropped recently because they came too fast.
    pub fn dropped_recently(&self) -> u64 {
        self.dropped - self.dropped_long_ago
    }

    fn count_drops(&mut self, now: Duration) {
        let dropped = self.hooks.dropped();
        if dropped > self.dropped {
            (self.dropped, self.last_drop) = (dropped, now);
        } else if now > self.last_drop + DROPS_SHOWN_FOR {
            self.dropped_long_ago = self.dropped;
        }
    }
}

/// False if the memory would run out first. systemd sets `fs.file-max` to the largest possible value.
fn is_file_max_reachable(node: &Node) -> bool {
    node.fds.zip(node.memory).is_none_or(|(fds, memory)| fds.limit <= memory.limit / MIN_BYTES_PER_OPEN_FILE)
}
