//! `--web.config.file`: TLS, passwords, response headers and a rate limit, in the format of Prometheus's exporter
//! toolkit.
//!
//! The toolkit reads the file for each request. Here the agent's reload thread checks for changes instead. So a
//! scrape never waits for a disk, and a half-rotated certificate leaves the previous one in use.
//!
//! A file that the toolkit accepts is refused only if it seems to ask for a protection that it would not give, or if it
//! allows no TLS version or algorithm that rustls has. Other differences are warnings.

mod algorithms;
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

pub const NOT_SERVING: &str = "serving no metrics until the certificate can be used";

/// The result of [`check`].
pub struct Summary {
    /// The protections that the file turns on, each named by its key. `None` if the check could not be finished.
    pub protections: Option<Vec<&'static str>>,
    pub warnings: Vec<String>,
}

/// Validates the file, and the certificates and keys that it names.
///
/// systemd can hide a service's credentials even from its `ExecReload=`, so a hidden credential is only a warning.
pub fn check(path: &Path) -> Result<Summary, String> {
    let mut sources = SourceFiles::default();
    let settings = Settings::read(path, &mut sources);
    match (settings, sources.hidden_credential()) {
        (Err(error), hidden) if hidden != Some(path) => Err(error),
        (settings, Some(hidden)) => {
            let mut warnings = settings.map(|settings| settings.warnings).unwrap_or_default();
            warnings.push(format!("{} was not checked: only the running service can read it", hidden.display()));
            Ok(Summary { protections: None, warnings })
        }
        (settings, None) => {
            let settings = settings?.usable()?;
            Ok(Summary { protections: Some(settings.protections()), warnings: settings.warnings })
        }
    }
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
    ///
    /// A certificate that is not there yet is no error, so that the agent watches the node while it waits.
    pub fn load(path: Option<&Path>) -> Result<(Self, Option<WebConfigReloader>), String> {
        let mut sources = SourceFiles::default();
        let first = path.map(|path| Settings::read(path, &mut sources)).transpose()?;
        let first = first.unwrap_or_default();
        first.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if !first.protections().is_empty() {
            tracing::info!("the web config turns on {}", first.protections().join(", "));
        }
        if let Some(error) = first.certificate_error() {
            tracing::error!("{NOT_SERVING}: {error}");
        }
        let up_to_date = Arc::new(AtomicBool::new(first.certificate_error().is_none()));
        let (sender, settings) = watch::channel(Arc::new(first));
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
        Some(self.current().tls.as_ref()?.server.as_ref().ok()?.expiry)
    }

    /// Whether the agent has had no usable certificate since it started.
    pub fn waits_for_certificate(&self) -> bool {
        self.current().certificate_error().is_some()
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
    pub fn reload_if_changed(&mut self, forced: bool) {
        if !forced && !self.sources.have_changed() {
            return;
        }
        let result = self.reload();
        self.up_to_date.store(result.is_ok(), Ordering::Relaxed);
        match result {
            Ok(()) => tracing::info!("reloaded the web config"),
            Err(error) if self.settings.borrow().certificate_error().is_some() => {
                tracing::error!("{NOT_SERVING}: {error}");
            }
            Err(error) => tracing::error!("keeping the previous web config: {error}"),
        }
    }

    fn reload(&mut self) -> Result<(), String> {
        self.sources = SourceFiles::default();
        let settings = Settings::read(&self.path, &mut self.sources)?.usable()?;
        // A file that was truncated between two keys is valid, so a reload must never turn off a protection.
        if let Some(protection) = self.settings.borrow().protection_missing_from(&settings) {
            return Err(format!("{} no longer has {protection}; restart to turn that off", self.path.display()));
        }
        settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.settings.send_replace(Arc::new(settings));
        Ok(())
    }
}
