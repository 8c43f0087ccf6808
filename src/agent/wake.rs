//! Notices a change in a quiet mount at once, where the inventory would wait for its interval.
//!
//! A watch makes every create and unlink a little dearer for the job. So only a mount that has
//! been still is watched, and the first event ends the watch. A watch does not pin the mount.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use notify::{Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::shared::Shared;
use crate::model::{Device, HashMap, Mount, Usage, WallTime};
use crate::probe::route;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const QUIET_AFTER_EVENT: Duration = Duration::from_secs(30);
/// Watches count against a limit that the agent's user shares with its other programs.
const MOST_WATCHES: usize = 128;

struct Watched {
    device: Device,
    /// Its totals and its time of change, at the last look.
    state: Option<([Option<Usage>; 2], WallTime)>,
    armed: bool,
    not_before: Instant,
}

/// Without inotify the agent only notices later.
pub fn start(shared: Arc<Shared>) -> io::Result<()> {
    let (sender, events) = mpsc::sync_channel(16);
    let kinds = EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME;
    let forward = move |event: notify::Result<Event>| _ = event.map(|event| sender.try_send(event.paths));
    if let Ok(watcher) = RecommendedWatcher::new(forward, notify::Config::default().with_event_kinds(kinds)) {
        let waker = Waker { watcher, watched: HashMap::default() };
        std::thread::Builder::new().name("wake".into()).spawn(move || waker.run(&shared, &events))?;
    }
    Ok(())
}

struct Waker {
    watcher: RecommendedWatcher,
    watched: HashMap<PathBuf, Watched>,
}

impl Waker {
    fn run(mut self, shared: &Shared, events: &Receiver<Vec<PathBuf>>) {
        loop {
            let next_look = Instant::now() + LOOK_EVERY;
            while let Ok(paths) = events.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
                for folder in paths.iter().flat_map(|path| path.ancestors().take(2)) {
                    if let Some(watched) = self.watched.get_mut(folder).filter(|watched| watched.armed) {
                        let _ = self.watcher.unwatch(folder);
                        (watched.armed, watched.not_before) = (false, Instant::now() + QUIET_AFTER_EVENT);
                        shared.changed_mounts().insert(watched.device);
                    }
                }
            }
            // A copy, since the way to a mount may hang and the report must not be kept for that long.
            let mounts = shared.report().map(|report| report.analysis.snapshot.mounts.clone());
            self.arm(&mounts.unwrap_or_default());
        }
    }

    fn arm(&mut self, mounts: &[Mount]) {
        let mut earlier = std::mem::take(&mut self.watched);
        for mount in mounts.iter().filter(|mount| !mount.behind_link).take(MOST_WATCHES) {
            let path = PathBuf::from(route::root_path(mount.route.through));
            let path = path.join(mount.route.path.strip_prefix("/").unwrap_or(&mount.route.path));
            let state = ([mount.bytes, mount.inodes], mount.changed);
            let fresh = Watched { device: mount.device, state: None, armed: false, not_before: Instant::now() };
            let mut watched = Watched { device: mount.device, ..earlier.remove(&path).unwrap_or(fresh) };
            let still = watched.state.replace(state) == Some(state);
            if still && !watched.armed && Instant::now() >= watched.not_before {
                watched.armed = self.watcher.watch(&path, RecursiveMode::NonRecursive).is_ok();
            }
            self.watched.insert(path, watched);
        }
        for (path, _) in earlier.iter().filter(|(_, watched)| watched.armed) {
            let _ = self.watcher.unwatch(path);
        }
    }
}
