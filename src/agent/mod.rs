//! The long-running agent. It wires the other modules together, each on a thread of its own, so
//! that none waits for another:
//!
//! | thread | job |
//! | --- | --- |
//! | main | HTTP, signals and the watchdog |
//! | `scanning` | the limits and a report, each second |
//! | `inventory` | who holds which segment |
//! | `collecting` | passes of the collector |
//! | `socket` | answers to the commands |
//! | `reload` | changes to the config |

pub mod client;
mod collecting;
mod heap;
mod http_viewer;
mod inventory;
mod listener;
mod logging;
mod protocol;
mod reload;
mod scanning;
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
use reload::Reloader;
use shared::Shared;

/// A pass and a tick are let finish. Both are safe to cut short, and nothing waits for ever.
const WAIT_AT_EXIT: Duration = Duration::from_secs(4);

pub struct Options {
    pub config: ConfigSource,
    pub probe: ProbeChoice,
    /// Overrides the config's.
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
    heap::prefer_small();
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
    let (reloader, config) = Reloader::load(options.config).map_err(AgentError::Config)?;
    let address = options.listen_address.unwrap_or_else(|| config.web.listen_address.clone());
    let web_config = WebConfig::follow(options.web_config.as_deref()).map_err(AgentError::Config)?;
    let shared = Arc::new(Shared::new(config, web_config.clone()));

    let socket = socket::Socket::claim(&paths::runtime_folder(), &shared).map_err(AgentError::Failed)?;
    let listener = listener::bind(&address).map_err(AgentError::Failed)?;
    tracing::info!("shmwarden {} listens on {}", env!("CARGO_PKG_VERSION"), listener.local_addr()?);
    tokio::spawn(http::serve(listener, web_config, shared.clone()));
    tokio::spawn(feed_watchdog(shared.clone()));
    let reload = reloader.follow(shared.clone())?;
    let monitor = Monitor::new(&shared.config(), options.probe, ObjectHistory::for_agent());
    let monitor = monitor.map_err(|error| AgentError::Failed(error.to_string()))?;
    let (for_inventory, for_collector) = (monitor.share(), monitor.share());
    let (ended, mut endings) = mpsc::unbounded_channel();
    let workers = [
        spawn_worker("scanning", &shared, ended.clone(), move |shared| scanning::run(shared, monitor))?,
        spawn_worker("inventory", &shared, ended.clone(), move |shared| inventory::run(shared, for_inventory))?,
        spawn_worker("collecting", &shared, ended, move |shared| collecting::run(shared, for_collector))?,
    ];

    let result = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hang_up.recv() => reload.request(),
            Some(ending) = endings.recv() => break ending.map_err(AgentError::Failed),
        }
    };
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    shared.stopping.store(true, Ordering::Relaxed);
    workers.iter().for_each(std::thread::Thread::unpark);
    let _ = tokio::time::timeout(WAIT_AT_EXIT, async { while endings.recv().await.is_some() {} }).await;
    drop(socket);
    result.inspect(|()| tracing::info!("stopped"))
}

/// The agent is no use without a worker, so it is told when one ends, by a panic too.
fn spawn_worker(
    name: &'static str,
    shared: &Arc<Shared>,
    ended: mpsc::UnboundedSender<Result<(), String>>,
    work: impl FnOnce(&Shared) -> Result<(), String> + Send + 'static,
) -> io::Result<std::thread::Thread> {
    let shared = shared.clone();
    let run = move || {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&shared)));
        let _ = ended.send(result.unwrap_or_else(|_| Err(format!("the {name} thread has failed"))));
    };
    Ok(std::thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
}

/// Feeds it only while reports keep coming, and from the thread that serves them.
async fn feed_watchdog(shared: Arc<Shared>) {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    let mut fed_for = None;
    loop {
        tokio::time::sleep((timeout / 8).min(Duration::from_secs(5))).await;
        let latest = shared.report().map(|report| report.analysis.snapshot.time);
        if std::mem::replace(&mut fed_for, latest) != latest {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
    }
}
