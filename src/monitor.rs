//! Joins the scanner, the analyser and the lease checker to produce an [`Analysis`]. The agent and all commands use it.

use std::sync::Arc;

use crate::analysis::policy::Policy;
use crate::analysis::verdicts::{FILE_SERVERS, ObjectHistory};
use crate::analysis::{Analyser, Analysis};
use crate::config::Config;
use crate::gc::LeaseChecker;
use crate::model::{Device, SET_ASIDE_PREFIX, Snapshot};
use crate::probe::{self, Depth, Options, Pace, ProbeChoice, ProbeError, Scanner};
use crate::producers::TORCH_MANAGER;

/// Bounds the memory and the time of one analysis.
#[derive(Clone, Copy)]
struct Bounds {
    /// How many objects may pass tests 1 to 6. One user gets two thirds.
    candidates: usize,
    leases: usize,
}

/// One user's share is all that a process at the usual mapping limit can leave. The leases take a tenth of a second.
const INVENTORY: Bounds = Bounds { candidates: 100_000, leases: 5000 };
/// A pass removes that many objects in about a second. One user's share is larger, so that the pass sees more work.
const COLLECTOR_PASS: Bounds = Bounds { candidates: 40_000, leases: 20_000 };
const COMMAND: Bounds = Bounds { candidates: usize::MAX, leases: usize::MAX };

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
        Ok(self.analyse(snapshot, self.bounds_of_full_scan()))
    }

    /// See [`Scanner::scan_for_orphans`].
    pub fn scan_for_orphans(&mut self, devices: &[Device], depth: Depth) -> Result<Analysis, ProbeError> {
        let snapshot = self.scanner.scan_for_orphans(devices, depth)?;
        if depth == Depth::Thorough {
            self.lease_checker.clear_cache();
        }
        Ok(self.analyse(snapshot, COLLECTOR_PASS))
    }

    /// Reads a new inventory, if the CPU budget allows that now.
    pub fn next_inventory(&mut self, min_pace: Pace) -> Result<Option<Analysis>, ProbeError> {
        let Self { scanner, analyser, lease_checker } = self;
        scanner.next_inventory(min_pace, |snapshot| {
            analyser.analyse(snapshot, INVENTORY.candidates, |snapshot, candidates| {
                lease_checker.check(snapshot, candidates, INVENTORY.leases)
            })
        })
    }

    /// Reads the limits, and reuses the inventory of `latest`. `None` if nothing differs from `unless_same_as`.
    pub fn read_limits(
        &mut self,
        latest: &Analysis,
        unless_same_as: Option<&Analysis>,
    ) -> Result<Option<Analysis>, ProbeError> {
        let then = unless_same_as.filter(|then| Arc::ptr_eq(&then.inventory, &latest.inventory));
        let snapshot = self.scanner.read_limits(latest.snapshot.inventory.clone(), then.map(|then| &then.snapshot))?;
        Ok(snapshot.map(|snapshot| Analysis::new(snapshot, latest.inventory.clone())))
    }

    /// What the last [`read_limits`](Self::read_limits) found, however little had changed.
    pub fn last_limits(&self, latest: &Analysis) -> Analysis {
        Analysis::new(self.scanner.last_limits(latest.snapshot.inventory.clone()), latest.inventory.clone())
    }

    /// Analyses a scan again, after the policy or the history has been replaced.
    pub fn reconsider(&mut self, analysis: Analysis) -> Analysis {
        self.lease_checker.clear_cache();
        self.analyse(analysis.snapshot, self.bounds_of_full_scan())
    }

    fn bounds_of_full_scan(&self) -> Bounds {
        if self.analyser.history.by_agent { Bounds { leases: usize::MAX, ..INVENTORY } } else { COMMAND }
    }

    fn analyse(&mut self, snapshot: Snapshot, bounds: Bounds) -> Analysis {
        self.analyser.analyse(snapshot, bounds.candidates, |snapshot, candidates| {
            self.lease_checker.check(snapshot, candidates, bounds.leases)
        })
    }
}
