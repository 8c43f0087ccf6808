//! The long-running agent. Each task has its own thread, so that none waits for another:
//!
//! | thread | task |
//! | --- | --- |
//! | main | serves HTTP, handles signals and pings systemd's watchdog |
//! | `reporting` | reads the limits and publishes a report, once a second |
//! | `inventory` | finds out which process holds which segment |
//! | `collecting` | runs the collector's passes |
//! | `socket` | answers requests from commands |
//! | `reload` | reloads the config and the web config |

pub mod client;
mod collecting;
mod heap;
mod http_viewer;
mod inventory;
mod listener;
mod logging;
mod protocol;
mod reload;
mod reporting;
mod shared;
mod socket;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::analysis::verdicts::ObjectHistory;
use crate::config::{ConfigSource, ListenAddress};
use crate::export::http;
use crate::export::web_config::WebConfig;
use crate::monitor::Monitor;
use crate::probe::ProbeChoice;
use crate::{gc, paths};
use reload::ConfigReloader;
use shared::Shared;

/// How long the workers get to finish at exit. It is safe to interrupt them after that.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Options {
    pub config: ConfigSource,
    pub probe: ProbeChoice,
    /// Overrides `web.listen_address`.
    pub listen_address: Option<ListenAddress>,
    pub web_config: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for AgentError {
    fn from(error: io::Error) -> Self {
        Self::Failed(format!("cannot start the agent: {error}"))
    }
}

/// Runs until SIGTERM or SIGINT.
pub fn serve(options: Options) -> Result<(), AgentError> {
    heap::configure_allocator();
    logging::start();
    gc::allow_many_leases();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(options));
    runtime.shutdown_background();
    result
}

async fn run(options: Options) -> Result<(), AgentError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let (config, config_reloader) = ConfigReloader::load(options.config).map_err(AgentError::Config)?;
    let address = options.listen_address.unwrap_or_else(|| config.web.listen_address.clone());
    let (web_config, web_config_reloader) =
        WebConfig::load(options.web_config.as_deref()).map_err(AgentError::Config)?;
    let shared = Arc::new(Shared::new(config, web_config.clone()));

    let socket = socket::Socket::start(&paths::runtime_folder(), &shared).map_err(AgentError::Failed)?;
    let listener = listener::bind(&address).map_err(AgentError::Failed)?;
    tracing::info!("shmwarden {} listens on {}", env!("CARGO_PKG_VERSION"), listener.local_addr()?);
    tokio::spawn(http::serve(listener, web_config, shared.clone()));
    tokio::spawn(ping_watchdog(shared.clone()));
    let reload = reload::spawn(config_reloader, web_config_reloader, shared.clone())?;
    let monitor = Monitor::new(&shared.config(), options.probe, ObjectHistory::for_agent());
    let monitor = monitor.map_err(|error| AgentError::Failed(error.to_string()))?;
    let (for_inventory, for_collector) = (monitor.share(), monitor.share());
    let (exit_sender, mut exits) = mpsc::unbounded_channel();
    let workers = [
        spawn_worker("reporting", &shared, exit_sender.clone(), move |shared| reporting::run(shared, monitor))?,
        spawn_worker("inventory", &shared, exit_sender.clone(), move |shared| inventory::run(shared, for_inventory))?,
        spawn_worker("collecting", &shared, exit_sender, move |shared| collecting::run(shared, for_collector))?,
    ];

    let result = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hang_up.recv() => reload.force(),
            Some(exit) = exits.recv() => break exit.map_err(AgentError::Failed),
        }
    };
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    shared.stopping.store(true, Ordering::Relaxed);
    workers.iter().for_each(std::thread::Thread::unpark);
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, async { while exits.recv().await.is_some() {} }).await;
    drop(socket);
    result.inspect(|()| tracing::info!("stopped"))
}

/// Starts a thread that reports its own exit or panic. The agent stops when any worker does.
fn spawn_worker(
    name: &'static str,
    shared: &Arc<Shared>,
    exit_sender: mpsc::UnboundedSender<Result<(), String>>,
    work: impl FnOnce(&Shared) -> Result<(), String> + Send + 'static,
) -> io::Result<std::thread::Thread> {
    let shared = shared.clone();
    let run = move || {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&shared)));
        let _ = exit_sender.send(result.unwrap_or_else(|_| Err(format!("the {name} thread has failed"))));
    };
    Ok(std::thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
}

/// Pings systemd's watchdog only while new reports arrive. It runs on the HTTP thread, so a hang there is detected too.
async fn ping_watchdog(shared: Arc<Shared>) {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    let mut last_reported = None;
    loop {
        tokio::time::sleep((timeout / 8).min(Duration::from_secs(5))).await;
        let latest = shared.report().map(|report| report.analysis.snapshot.time);
        if std::mem::replace(&mut last_reported, latest) != latest {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
    }
}
