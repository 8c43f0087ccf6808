//! The thread that reloads the config and the web config when their files change.
//!
//! Editors and Kubernetes replace a file rather than write to it. So this thread watches the config's folder, and
//! compares contents to detect a change.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::shared::Shared;
use super::systemd;
use crate::config::{Config, ConfigSource};
use crate::export::web_config::WebConfigReloader;

/// Polling covers the cases where inotify fails: a folder created later, a network file system, or no watches left.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The web config's files can be in any folder, so they are only polled. A removed user should lose access quickly.
const POLL_INTERVAL_WITH_WEB_CONFIG: Duration = Duration::from_secs(1);
/// A half-written config may be valid and lack its protect rules. So the file must stay the same for this long.
const SETTLE_TIME: Duration = Duration::from_millis(300);

pub struct ReloadHandle {
    forced: Arc<AtomicBool>,
    wake: SyncSender<()>,
}

impl ReloadHandle {
    /// Reloads both configs and logs the result, even if no file has changed.
    pub fn force(&self) {
        self.forced.store(true, Ordering::Relaxed);
        let _ = self.wake.try_send(());
    }
}

/// Starts the thread. It runs until the agent exits.
pub fn spawn(
    mut config: ConfigReloader,
    mut web_config: Option<WebConfigReloader>,
    shared: Arc<Shared>,
) -> io::Result<ReloadHandle> {
    let (wake, wakeups) = mpsc::sync_channel(1);
    let forced = Arc::new(AtomicBool::new(false));
    let handle = ReloadHandle { forced: forced.clone(), wake: wake.clone() };
    // A pipe can be read only once.
    let is_pipe = config.source.path.metadata().is_ok_and(|file| !file.is_file());
    let watcher = (!is_pipe).then(|| watch_folders(&config.source.path, wake));
    let interval = if web_config.is_some() { POLL_INTERVAL_WITH_WEB_CONFIG } else { POLL_INTERVAL };
    std::thread::Builder::new().name("reload".into()).spawn(move || {
        let _watcher = watcher;
        while wakeups.recv_timeout(interval) != Err(RecvTimeoutError::Disconnected) {
            let forced = forced.swap(false, Ordering::Relaxed);
            let mut reload = || {
                if !is_pipe {
                    config.reload_if_changed(&shared, forced);
                }
                if let Some(web_config) = &mut web_config {
                    web_config.reload_if_changed(forced);
                }
            };
            if forced { systemd::report_reload(&shared, reload) } else { reload() }
        }
    })?;
    Ok(handle)
}

/// Watches the folder of `file` and the folder of its link target. If that fails, polling still finds changes.
fn watch_folders(file: &Path, wake: SyncSender<()>) -> Option<RecommendedWatcher> {
    let settings = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(move |_| _ = wake.try_send(()), settings).ok()?;
    for path in [std::path::absolute(file), file.canonicalize()].into_iter().flatten() {
        let _ = watcher.watch(path.parent()?, RecursiveMode::NonRecursive);
    }
    Some(watcher)
}

/// The file's text, `None` if the default file is missing, or the read error.
type Content = Result<Option<String>, String>;

pub struct ConfigReloader {
    source: ConfigSource,
    /// What was last read, whether or not it was valid.
    content: Content,
    /// `web.config_file` at startup. `None` if a flag overrides it.
    web_config_in_use: Option<PathBuf>,
}

impl ConfigReloader {
    pub fn load(source: ConfigSource, has_web_config_flag: bool) -> Result<(Config, Self), String> {
        let mut reloader = Self { source, content: Ok(None), web_config_in_use: None };
        reloader.content = reloader.read();
        let config = reloader.parse()?;
        reloader.web_config_in_use = (!has_web_config_flag).then(|| config.web.config_file.clone());
        Ok((config, reloader))
    }

    fn reload_if_changed(&mut self, shared: &Shared, forced: bool) {
        let mut content = self.read();
        // Wait until the content stops changing. The pause also limits the work that events in a busy folder can cause.
        loop {
            std::thread::sleep(SETTLE_TIME);
            if content == self.content || std::mem::replace(&mut content, self.read()) == content {
                break;
            }
        }
        if content != self.content || forced {
            self.content = content;
            self.apply(shared);
        }
    }

    fn apply(&self, shared: &Shared) {
        let result = self.parse();
        shared.health().config_error = result.as_ref().err().cloned();
        match result {
            Ok(config) => {
                let previous = shared.config();
                if config.web.listen_address != previous.web.listen_address {
                    tracing::warn!("web.listen_address has changed; restart the agent to apply it");
                }
                let is_unused = self.web_config_in_use.as_ref().is_some_and(|file| *file != config.web.config_file);
                shared.health().web_config_rejected = is_unused;
                if is_unused {
                    tracing::error!("web.config_file has changed; restart the agent to apply it");
                }
                let mode = config.gc.mode;
                if config != *previous {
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
        let text = self.content.clone()?.unwrap_or_default();
        let config = self.source.parse(&text).map_err(|error| error.to_string())?;
        config.warnings().iter().for_each(|warning| tracing::warn!("{}: {warning}", self.source.path.display()));
        Ok(config)
    }
}
