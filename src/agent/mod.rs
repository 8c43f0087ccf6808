//! The long-running agent. Each task has its own thread, so that none waits for another:
//!
//! | thread | task |
//! | --- | --- |
//! | main | serves HTTP, handles signals and reports to systemd |
//! | `reporting` | reads the limits once a second, and publishes a report |
//! | `inventory` | finds out which process holds which segment |
//! | `collecting` | runs the collector's passes |
//! | `relieving` | raises limits, if `relief.mode` is on |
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
mod relieving;
mod reload;
mod reporting;
mod shared;
mod socket;
mod systemd;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::analysis::verdicts::ObjectHistory;
use crate::config::{ConfigSource, ListenAddress, Web};
use crate::export::http::{self, TelemetryPath};
use crate::export::web_config::WebConfig;
use crate::monitor::Monitor;
use crate::probe::ProbeChoice;
use crate::{gc, paths};
pub use logging::{LogFormat, LogLevel};
use reload::ConfigReloader;
use shared::Shared;

/// How long the workers get to finish at exit. It is safe to interrupt them after that.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Options {
    pub config: ConfigSource,
    pub probe: ProbeChoice,
    /// If not empty, overrides `web.listen_address`.
    pub listen_addresses: Vec<ListenAddress>,
    /// Serve on the sockets that systemd passes, and on no address.
    pub systemd_socket: bool,
    pub telemetry_path: TelemetryPath,
    /// Overrides `web.config_file`.
    pub web_config: Option<PathBuf>,
    pub log_level: Option<LogLevel>,
    pub log_format: LogFormat,
}

impl Options {
    /// The config's `[web]` section with the flags applied.
    pub fn web_in_effect(&self, configured: &Web) -> Web {
        let addresses = Some(&self.listen_addresses).filter(|addresses| !addresses.is_empty());
        Web {
            listen_address: addresses.unwrap_or(&configured.listen_address).clone(),
            config_file: self.web_config.as_ref().unwrap_or(&configured.config_file).clone(),
        }
    }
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

/// Runs until SIGTERM or SIGINT. An error has been logged when it is returned.
pub fn serve(options: Options) -> Result<(), AgentError> {
    heap::configure_allocator();
    logging::start(options.log_level, options.log_format);
    start_runtime(options).inspect_err(|error| tracing::error!("{error}"))
}

fn start_runtime(options: Options) -> Result<(), AgentError> {
    // SAFETY: this runs once, and the runtime below opens the agent's first descriptors.
    let activated = options.systemd_socket.then(|| unsafe { systemd::take_activated_sockets() });
    let activated = activated.transpose().map_err(AgentError::Failed)?;
    gc::allow_many_leases();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(options, activated));
    runtime.shutdown_background();
    result
}

async fn run(options: Options, activated: Option<Vec<OwnedFd>>) -> Result<(), AgentError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let (config, config_reloader) =
        ConfigReloader::load(options.config.clone(), options.web_config.is_some()).map_err(AgentError::Config)?;
    let web = options.web_in_effect(&config.web);
    let (web_config, web_config_reloader) = WebConfig::load(web.config_file()).map_err(AgentError::Config)?;
    let shared = Arc::new(Shared::new(config, web_config.clone()));

    let socket = socket::Socket::start(&paths::runtime_folder(), &shared).map_err(AgentError::Failed)?;
    let listeners = open_listeners(&web.listen_address, activated)?;
    let addresses = listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string()));
    let addresses = addresses.collect::<io::Result<Vec<_>>>()?.join(", ");
    tracing::info!("shmwarden {} listens on {addresses}", env!("CARGO_PKG_VERSION"));
    http::spawn(listeners, options.telemetry_path, web_config.clone(), shared.clone());
    let state_reports = tokio::spawn(systemd::report_state(shared.clone(), web_config));
    let reload = reload::spawn(config_reloader, web_config_reloader, shared.clone())?;
    let monitor = Monitor::new(&shared.config(), options.probe, ObjectHistory::for_agent());
    let monitor = monitor.map_err(|error| AgentError::Failed(error.to_string()))?;
    let (for_inventory, for_collector) = (monitor.share(), monitor.share());
    let (exit_sender, mut exits) = mpsc::unbounded_channel();
    let workers = [
        spawn_worker("reporting", &shared, exit_sender.clone(), move |shared| reporting::run(shared, monitor))?,
        spawn_worker("inventory", &shared, exit_sender.clone(), move |shared| inventory::run(shared, for_inventory))?,
        spawn_worker("relieving", &shared, exit_sender.clone(), relieving::run)?,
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
    state_reports.abort();
    systemd::report_stopping();
    shared.stopping.store(true, Ordering::Relaxed);
    workers.iter().for_each(std::thread::Thread::unpark);
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, async { while exits.recv().await.is_some() {} }).await;
    drop(socket);
    result.inspect(|()| tracing::info!("stopped"))
}

/// `activated` is `None` without `--web.systemd-socket`.
fn open_listeners(
    addresses: &[ListenAddress],
    activated: Option<Vec<OwnedFd>>,
) -> Result<Vec<TcpListener>, AgentError> {
    match activated {
        // Not an error in the config: a restart succeeds once the socket unit runs.
        Some(sockets) if sockets.is_empty() => Err(AgentError::Failed(
            "systemd passed no socket; start the socket unit, or leave out --web.systemd-socket".into(),
        )),
        Some(sockets) => listener::adopt_all(sockets).map_err(AgentError::Config),
        None => {
            if std::env::var("LISTEN_PID") == Ok(std::process::id().to_string()) {
                tracing::warn!("ignoring the sockets that systemd passed; to serve on them, add --web.systemd-socket");
            }
            listener::bind_all(addresses).map_err(AgentError::Failed)
        }
    }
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
