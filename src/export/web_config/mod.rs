//! `--web.config.file`: TLS, passwords, response headers and a rate limit, in the format of Prometheus's exporter
//! toolkit.
//!
//! The toolkit reads the file for each request. Here the agent's reload thread checks for changes instead. So a
//! scrape never waits for a disk, and a half-rotated certificate leaves the previous one in use.

mod client_certificates;
mod file;
mod mapping;
mod passwords;
mod rate_limit;
mod settings;
mod sources;
mod tls;
mod yaml;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;

pub use passwords::PasswordChecker;
pub use rate_limit::RateLimit;
pub use settings::Settings;
use sources::SourceFiles;

pub const UNPROTECTED: &str = "the web config turns on neither TLS nor passwords";

/// Validates the file as the agent would, and returns the protections that it turns on.
pub fn check(path: &Path) -> Result<Vec<&'static str>, String> {
    Settings::read(path, &mut SourceFiles::default()).map(|settings| settings.protections())
}

/// The web config in effect. Without a file, every client gets plain HTTP.
#[derive(Clone)]
pub struct WebConfig {
    settings: watch::Receiver<Arc<Settings>>,
    up_to_date: Arc<AtomicBool>,
    passwords: Arc<PasswordChecker>,
}

impl WebConfig {
    /// Reads the file, if there is one. The reloader applies later changes to it and to the files that it names.
    pub fn load(path: Option<&Path>) -> Result<(Self, Option<WebConfigReloader>), String> {
        let mut sources = SourceFiles::default();
        let first = path.map(|path| Settings::read(path, &mut sources)).transpose()?;
        match first.as_ref().map(|settings| settings.protections().join(", ")).as_deref() {
            Some("") => tracing::warn!("{UNPROTECTED}"),
            Some(protections) => tracing::info!("the web config turns on {protections}"),
            None => {}
        }
        let (sender, settings) = watch::channel(Arc::new(first.unwrap_or_default()));
        let up_to_date = Arc::new(AtomicBool::new(true));
        let web_config = Self { settings, up_to_date: up_to_date.clone(), passwords: PasswordChecker::new()? };
        let reloader = path.map(|path| WebConfigReloader { path: path.into(), sources, settings: sender, up_to_date });
        Ok((web_config, reloader))
    }

    /// False while the files on disk are refused and the previous web config stays in effect.
    pub fn last_reload_successful(&self) -> bool {
        self.up_to_date.load(Ordering::Relaxed)
    }

    /// When the server's certificate expires, since the Unix epoch. `None` without TLS.
    pub fn certificate_expiry(&self) -> Option<Duration> {
        self.current().tls.as_ref().map(|tls| tls.expiry)
    }

    pub fn passwords(&self) -> &Arc<PasswordChecker> {
        &self.passwords
    }

    pub fn current(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Returns the current settings. [`Self::changed`] then waits for newer ones.
    pub fn subscribe(&mut self) -> Arc<Settings> {
        self.settings.borrow_and_update().clone()
    }

    pub async fn changed(&mut self) {
        if self.settings.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

pub struct WebConfigReloader {
    path: PathBuf,
    sources: SourceFiles,
    settings: watch::Sender<Arc<Settings>>,
    up_to_date: Arc<AtomicBool>,
}

impl WebConfigReloader {
    pub fn reload_if_changed(&mut self) {
        if !self.sources.have_changed() {
            return;
        }
        let result = self.reload();
        self.up_to_date.store(result.is_ok(), Ordering::Relaxed);
        match result {
            Ok(()) => tracing::info!("reloaded the web config"),
            Err(error) => tracing::error!("keeping the previous web config: {error}"),
        }
    }

    fn reload(&mut self) -> Result<(), String> {
        self.sources = SourceFiles::default();
        let settings = Settings::read(&self.path, &mut self.sources)?;
        // A file that was truncated between two keys is valid, so a reload must never turn off a protection.
        if let Some(protection) = self.settings.borrow().protection_missing_from(&settings) {
            return Err(format!("{} no longer has {protection}; restart to turn that off", self.path.display()));
        }
        self.settings.send_replace(Arc::new(settings));
        Ok(())
    }
}
