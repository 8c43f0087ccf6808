//! The way from the kernel to an [`Analysis`], which the agent and every command share.

use std::sync::Arc;

use crate::analysis::policy::Policy;
use crate::analysis::verdicts::Sightings;
use crate::analysis::{Analysis, Analyst};
use crate::config::Config;
use crate::gc::Examiner;
use crate::model::Snapshot;
use crate::probe::{Options, ProbeChoice, ProbeError, Scanner, guard};

/// The most objects that one of the agent's inventories puts to the kernel: about a tenth of a second's worth.
const LEASES_EACH_INVENTORY: usize = 5000;

pub struct Monitor {
    pub scanner: Scanner,
    pub analyst: Analyst,
    probe: ProbeChoice,
    examiner: Examiner,
}

impl Monitor {
    /// `sightings` is what is already known of the node's objects.
    pub fn new(config: &Config, probe: ProbeChoice, sightings: Arc<Sightings>) -> Result<Self, ProbeError> {
        Ok(Self {
            scanner: Scanner::new(Options { probe, ..config.probe_options() })?,
            analyst: Analyst::new(config.catalogue(), Policy::new(&config.gc), sightings),
            probe,
            examiner: Examiner::default(),
        })
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.scanner.set_options(Options { probe: self.probe, ..config.probe_options() });
        self.analyst = Analyst::new(config.catalogue(), Policy::new(&config.gc), self.analyst.sightings.clone());
    }

    /// Everything, read now. See [`Scanner::scan`].
    pub fn scan(&mut self) -> Result<Analysis, ProbeError> {
        let snapshot = self.scanner.scan()?;
        self.examiner.forget();
        Ok(self.analyse(snapshot, usize::MAX))
    }

    /// Limits now, and the inventory within its budget. See [`Scanner::tick`].
    pub fn tick(&mut self) -> Result<Analysis, ProbeError> {
        let snapshot = self.scanner.tick()?;
        let before = guard::cpu_spent();
        let analysis = self.analyse(snapshot, LEASES_EACH_INVENTORY);
        self.scanner.charge_analysis(guard::cpu_spent() - before);
        Ok(analysis)
    }

    /// Judges a scan again, knowing what an agent has seen.
    pub fn reconsider(&mut self, analysis: Analysis, sightings: Sightings) -> Analysis {
        self.analyst.believe(sightings);
        self.analyse(analysis.snapshot, usize::MAX)
    }

    fn analyse(&mut self, snapshot: Snapshot, most_leases: usize) -> Analysis {
        self.analyst.analyse(snapshot, |snapshot, candidates| self.examiner.examine(snapshot, candidates, most_leases))
    }
}
