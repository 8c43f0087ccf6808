//! Follows the config file.
//!
//! Editors and Kubernetes replace the file rather than write to it, so it is the folder that is
//! watched, and the content that decides whether anything has changed.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::shared::Shared;
use crate::config::{Config, ConfigSource};

/// For what notify cannot see: a folder made later, a network file system, no watches left.
const POLL_EVERY: Duration = Duration::from_secs(5);
/// Half of a config may be valid and lack the rules that protect, so a file must lie still first.
const STILL_FOR: Duration = Duration::from_millis(300);

type Content = Result<Option<String>, String>;

pub struct Reloader {
    source: ConfigSource,
    /// What was last read, whether or not it was accepted.
    content: Content,
}

pub struct Reload {
    requested: Arc<AtomicBool>,
    nudge: SyncSender<()>,
}

impl Reload {
    /// Reads the file again, and says so even if nothing has changed.
    pub fn request(&self) {
        self.requested.store(true, Ordering::Relaxed);
        let _ = self.nudge.try_send(());
    }
}

impl Reloader {
    pub fn load(source: ConfigSource) -> Result<(Self, Config), String> {
        let mut reloader = Self { source, content: Ok(None) };
        reloader.content = reloader.read();
        reloader.parse().map(|config| (reloader, config))
    }

    pub fn follow(self, shared: Arc<Shared>) -> io::Result<Reload> {
        let (nudge, nudges) = mpsc::sync_channel(1);
        let reload = Reload { requested: Arc::default(), nudge: nudge.clone() };
        // A pipe can be read only once.
        if self.source.path.metadata().is_ok_and(|file| !file.is_file()) {
            return Ok(reload);
        }
        let (watcher, requested) = (watch_folders(&self.source.path, nudge), reload.requested.clone());
        std::thread::Builder::new().name("reload".into()).spawn(move || {
            let _watcher = watcher;
            self.run(&shared, &nudges, &requested);
        })?;
        Ok(reload)
    }

    fn run(mut self, shared: &Shared, nudges: &Receiver<()>, requested: &AtomicBool) {
        while nudges.recv_timeout(POLL_EVERY) != Err(mpsc::RecvTimeoutError::Disconnected) {
            let (mut content, requested) = (self.read(), requested.swap(false, Ordering::Relaxed));
            // The pause also keeps a busy folder from becoming a load.
            loop {
                std::thread::sleep(STILL_FOR);
                if content == self.content || std::mem::replace(&mut content, self.read()) == content {
                    break;
                }
            }
            if content != self.content || requested {
                self.content = content;
                self.apply(shared);
            }
        }
    }

    fn apply(&self, shared: &Shared) {
        let result = self.parse();
        shared.health().config_error = result.as_ref().err().cloned();
        match result {
            Ok(config) => {
                let earlier = shared.config();
                if config.web != earlier.web {
                    tracing::warn!("web.listen_address has changed, which takes a restart");
                }
                let mode = config.gc.mode;
                if config != *earlier {
                    shared.set_config(config);
                }
                tracing::info!("reloaded the config {}; gc.mode is {mode}", self.source.path.display());
            }
            Err(error) => tracing::error!("keeping the previous config: {error}"),
        }
    }

    fn read(&self) -> Content {
        self.source.read().map_err(|error| error.to_string())
    }

    fn parse(&self) -> Result<Config, String> {
        let config =
            self.source.parse(&self.content.clone()?.unwrap_or_default()).map_err(|error| error.to_string())?;
        config.warnings().iter().for_each(|warning| tracing::warn!("{}: {warning}", self.source.path.display()));
        Ok(config)
    }
}

/// Of the file, and of what it links to. Polling makes up for any failure.
fn watch_folders(file: &Path, nudge: SyncSender<()>) -> Option<RecommendedWatcher> {
    let settings = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(move |_| _ = nudge.try_send(()), settings).ok()?;
    for path in [std::path::absolute(file), file.canonicalize()].into_iter().flatten() {
        let _ = watcher.watch(path.parent()?, RecursiveMode::NonRecursive);
    }
    Some(watcher)
}
