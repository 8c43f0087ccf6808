//! The state that the agent's threads share. The locks that a scrape takes are held only to copy a value.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::http_viewer::HttpViewers;
use crate::analysis::Analysis;
use crate::analysis::ledger::Ledger;
use crate::config::Config;
use crate::export::report::{AgentReport, Health};
use crate::export::web_config::WebConfig;
use crate::export::{http, metrics};
use crate::forecast::Forecaster;
use crate::model::{Relief, Uid};
use crate::probe::{self, lock};

/// The age of the latest report at which /-/healthy fails. The alert ShmwardenAgentStale uses the same age.
const UNHEALTHY_AFTER: Duration = Duration::from_secs(60);

pub struct Shared {
    web_config: WebConfig,
    http_viewers: HttpViewers,
    config: Mutex<Arc<Config>>,
    /// The thread that is in [`Self::wait_for_config`].
    config_waiter: Mutex<Option<Thread>>,
    report: Mutex<Option<Arc<AgentReport>>>,
    health: Mutex<Health>,
    forecaster: Mutex<Forecaster>,
    ledger: Mutex<Ledger>,
    inventory: Mutex<Option<Arc<Analysis>>>,
    pub stopping: Arc<AtomicBool>,
}

impl Shared {
    pub fn new(config: Config, web_config: WebConfig) -> Self {
        let shared = Self {
            web_config,
            http_viewers: HttpViewers::new(),
            config: Mutex::default(),
            config_waiter: Mutex::default(),
            report: Mutex::default(),
            health: Mutex::default(),
            forecaster: Mutex::default(),
            ledger: Mutex::default(),
            inventory: Mutex::default(),
            stopping: Arc::default(),
        };
        shared.set_config(config);
        shared
    }

    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn set_config(&self, config: Config) {
        self.health().collection.mode = config.gc.mode;
        self.health().relief_mode = config.relief.mode;
        *lock(&self.config) = config.into();
        lock(&self.config_waiter).iter().for_each(Thread::unpark);
    }

    /// Sleeps until the config is one that `is_wanted` accepts. `None` as soon as the agent is stopping. Only one
    /// thread may use this.
    pub fn wait_for_config(&self, is_wanted: impl Fn(&Config) -> bool) -> Option<Arc<Config>> {
        *lock(&self.config_waiter) = Some(std::thread::current());
        while !self.stopping.load(Ordering::Relaxed) {
            match self.config() {
                config if is_wanted(&config) => return Some(config),
                _ => std::thread::park(),
            }
        }
        None
    }

    pub fn record_relief(&self, relief: Relief) {
        Arc::make_mut(&mut self.health().relief).record(relief);
    }

    /// `None` until the first inventory is done.
    pub fn report(&self) -> Option<Arc<AgentReport>> {
        lock(&self.report).clone()
    }

    pub fn publish(&self, report: AgentReport) {
        let earlier = lock(&self.report).replace(report.into());
        // Freeing a large inventory takes a while, so that happens after the lock is released.
        drop(earlier);
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        lock(&self.health)
    }

    /// A copy of [`Self::health`] that includes the state of the web config.
    pub fn full_health(&self) -> Health {
        let mut health = self.health().clone();
        health.web_config_rejected |= !self.web_config.last_reload_successful();
        health.certificate_expiry = self.web_config.certificate_expiry();
        health
    }

    pub fn forecaster(&self) -> MutexGuard<'_, Forecaster> {
        lock(&self.forecaster)
    }

    /// Changes the ledger, and publishes its totals. A scrape reads that copy, so it never waits for the ledger.
    pub fn update_ledger<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = lock(&self.ledger);
        let result = change(&mut ledger);
        let totals = Arc::new(ledger.totals.clone());
        self.health().leaks = totals;
        result
    }

    /// The latest inventory and its verdicts. The next report includes it.
    pub fn inventory(&self) -> Option<Arc<Analysis>> {
        lock(&self.inventory).clone()
    }

    pub fn set_inventory(&self, analysis: Analysis) {
        let earlier = lock(&self.inventory).replace(analysis.into());
        // Free the old inventory after the lock is released, as in `publish`.
        drop(earlier);
    }

    /// Returns true at the deadline, or false as soon as the agent is stopping.
    pub fn sleep_until(&self, deadline: Instant) -> bool {
        while !self.stopping.load(Ordering::Relaxed) {
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::park_timeout(left),
                None => return true,
            }
        }
        false
    }
}

impl http::Backend for Shared {
    fn local_user(&self, connection: http::Endpoints) -> Option<Uid> {
        super::http_viewer::socket_owner::of_client(connection).ok()
    }

    fn viewer(&self, connection: http::Endpoints) -> Uid {
        self.http_viewers.viewer(connection)
    }

    fn metrics(&self, viewer: Uid) -> Vec<u8> {
        metrics::encode(self.report().as_deref(), &self.full_health(), viewer, probe::now())
    }

    fn is_ready(&self) -> bool {
        self.report().is_some()
    }

    fn is_healthy(&self) -> bool {
        self.report().is_none_or(|report| probe::now().since(report.analysis.snapshot.time) < UNHEALTHY_AFTER)
    }
}
