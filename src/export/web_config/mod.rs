//! `--web.config.file`: TLS, passwords, response headers and a rate limit, in the format of
//! Prometheus's exporter toolkit.
//!
//! The toolkit reads the file for each request. Here a thread looks for changes instead, so that a
//! scrape never waits for a disk, and a half-rotated certificate leaves the last good one in place.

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

/// The files are compared by content, which sees every way of replacing them, on any file system.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The web config in effect. Without a file it is plain HTTP for everyone.
#[derive(Clone)]
pub struct WebConfig {
    settings: watch::Receiver<Arc<Settings>>,
    up_to_date: Arc<AtomicBool>,
    passwords: Arc<PasswordChecker>,
}

impl WebConfig {
    /// Reads the file, and follows it and those that it names from then on.
    pub fn follow(path: Option<&Path>) -> Result<Self, String> {
        let mut sources = SourceFiles::default();
        let first = path.map(|path| Settings::read(path, &mut sources)).transpose()?;
        let (sender, settings) = watch::channel(Arc::new(first.unwrap_or_default()));
        let up_to_date = Arc::new(AtomicBool::new(true));
        if let Some(path) = path {
            match settings.borrow().protections().join(", ").as_str() {
                "" => tracing::warn!("the web config turns on neither TLS nor passwords"),
                protections => tracing::info!("the web config turns on {protections}"),
            }
            let follower =
                Follower { path: path.to_owned(), sources, settings: sender, up_to_date: up_to_date.clone() };
            let thread = std::thread::Builder::new().name("web-config".into());
            thread.spawn(|| follower.run()).map_err(|error| format!("cannot start a thread: {error}"))?;
        }
        Ok(Self { settings, up_to_date, passwords: PasswordChecker::new()? })
    }

    /// False while a change to the files has not taken effect.
    pub fn last_reload_successful(&self) -> bool {
        self.up_to_date.load(Ordering::Relaxed)
    }

    /// When the server's certificate ends, since the Unix epoch. `None` without TLS.
    pub fn certificate_expiry(&self) -> Option<Duration> {
        self.current().tls.as_ref().map(|tls| tls.expiry)
    }

    pub fn passwords(&self) -> &Arc<PasswordChecker> {
        &self.passwords
    }

    pub fn current(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// The current settings, which [`Self::changed`] then compares with.
    pub fn subscribe(&mut self) -> Arc<Settings> {
        self.settings.borrow_and_update().clone()
    }

    pub async fn changed(&mut self) {
        if self.settings.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

struct Follower {
    path: PathBuf,
    sources: SourceFiles,
    settings: watch::Sender<Arc<Settings>>,
    up_to_date: Arc<AtomicBool>,
}

impl Follower {
    fn run(mut self) {
        while !self.settings.is_closed() {
            std::thread::sleep(CHECK_INTERVAL);
            if !self.sources.have_changed() {
                continue;
            }
            let result = self.reload();
            self.up_to_date.store(result.is_ok(), Ordering::Relaxed);
            match result {
                Ok(()) => tracing::info!("reloaded the web config"),
                Err(error) => tracing::error!("keeping the previous web config: {}", crate::text::printable(&error)),
            }
        }
    }

    fn reload(&mut self) -> Result<(), String> {
        self.sources = SourceFiles::default();
        let settings = Settings::read(&self.path, &mut self.sources)?;
        // A file that was cut off between two keys is valid, and must not turn a protection off.
        if let Some(protection) = self.settings.borrow().protection_missing_from(&settings) {
            return Err(format!("{} no longer has {protection}; restart to turn that off", self.path.display()));
        }
        self.settings.send_replace(Arc::new(settings));
        Ok(())
    }
}
