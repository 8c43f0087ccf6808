//! Joins the scanner, the analyser and the lease checker to produce an [`Analysis`]. The agent and all commands use it.

use std::sync::Arc;

use crate::analysis::policy::Policy;
use crate::analysis::verdicts::{FILE_SERVERS, ObjectHistory};
use crate::analysis::{Analyser, Analysis};
use crate::config::Config;
use crate::gc::LeaseChecker;
use crate::model::{Device, SET_ASIDE_PREFIX, Snapshot};
use crate::probe::{self, Depth, Options, ProbeChoice, ProbeError, Scanner};
use crate::producers::TORCH_MANAGER;

/// The most leases in one of the agent's inventories. They take about a tenth of a second.
const MAX_LEASES_PER_INVENTORY: usize = 5000;
/// The most leases in one of the collector's passes. Removing that many objects takes about a second.
const MAX_LEASES_PER_PASS: usize = 20_000;

pub struct Monitor {
    pub scanner: Scanner,
    pub analyser: Analyser,
    lease_checker: LeaseChecker,
}

pub fn probe_options(config: &Config) -> Options {
    let catalogue = config.catalogue();
    Options {
        extra_mounts: config.scan.extra_mounts.clone(),
        docker_roots: config.scan.docker_roots.clone(),
        libraries: catalogue.libraries().to_vec(),
        servers: vec![TORCH_MANAGER.into()],
        file_servers: FILE_SERVERS.map(String::from).into(),
        is_producer_name: Arc::new(move |name| catalogue.may_collect(name) || name.starts_with(SET_ASIDE_PREFIX)),
        max_files_per_user: config.scan.max_files_per_user,
        inventory_interval: config.scan.inventory_interval.0,
        cpu_share: config.scan.cpu_percent / 100.0,
    }
}

impl Monitor {
    /// `history` is what is already known of the node's objects.
    pub fn new(config: &Config, probe: ProbeChoice, history: ObjectHistory) -> Result<Self, ProbeError> {
        let (catalogue, policy) = (config.catalogue().into(), Policy::new(&config.gc).into());
        Ok(Self {
            scanner: Scanner::new(probe_options(config), probe)?,
            analyser: Analyser { catalogue, policy, history: history.into() },
            lease_checker: LeaseChecker::default(),
        })
    }

    /// Returns a monitor for another thread, with the same process table and history.
    pub fn share(&self) -> Self {
        Self { scanner: self.scanner.share(), analyser: self.analyser.clone(), lease_checker: LeaseChecker::default() }
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.scanner.set_options(probe_options(config));
        self.analyser.reconfigure(config, probe::now().uptime);
    }

    /// Reads and analyses the whole node. See [`Scanner::scan`].
    pub fn scan(&mut self) -> Result<Analysis, ProbeError> {
        let snapshot = self.scanner.scan()?;
        self.lease_checker.clear_cache();
        Ok(self.analyse(snapshot, usize::MAX))
    }

    /// See [`Scanner::scan_for_orphans`].
    pub fn scan_for_orphans(&mut self, devices: &[Device], depth: Depth) -> Result<Analysis, ProbeError> {
        let snapshot = self.scanner.scan_for_orphans(devices, depth)?;
        if depth == Depth::Thorough {
            self.lease_checker.clear_cache();
        }
        Ok(self.analyse(snapshot, MAX_LEASES_PER_PASS))
    }

    /// Reads a new inventory, if the CPU budget allows that now.
    pub fn next_inventory(&mut self) -> Result<Option<Analysis>, ProbeError> {
        let Self { scanner, analyser, lease_checker } = self;
        scanner.next_inventory(|snapshot| {
            analyser.analyse(snapshot, |snapshot, candidates| {
                lease_checker.check(snapshot, candidates, MAX_LEASES_PER_INVENTORY)
            })
        })
    }

    /// Reads the limits, and reuses the inventory of `latest`.
    pub fn read_limits(&mut self, latest: &Analysis) -> Result<Analysis, ProbeError> {
        Ok(Analysis::new(self.scanner.read_limits(latest.snapshot.inventory.clone())?, latest.inventory.clone()))
    }

    /// Analyses a scan again, after the policy or the history has been replaced.
    pub fn reconsider(&mut self, analysis: Analysis) -> Analysis {
        self.lease_checker.clear_cache();
        self.analyse(analysis.snapshot, usize::MAX)
    }

    fn analyse(&mut self, snapshot: Snapshot, max_leases: usize) -> Analysis {
        self.analyser
            .analyse(snapshot, |snapshot, candidates| self.lease_checker.check(snapshot, candidates, max_leases))
    }
}
