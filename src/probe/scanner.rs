use std::sync::Arc;
use std::time::Duration;

use super::inventory::{Choice, Inventories};
use super::limit_hits::LimitHits;
use super::mounts::Mounts;
use super::pacing::{Allowance, Demand, Pacing};
use super::processes::Processes;
use super::workloads::Workloads;
use super::{Depth, Options, ProbeChoice, ProbeError, bpf, guard, mapping_counts, node, sys, view};
use crate::model::{BlindSpot, Device, Node, ProbeInUse, ProbeKind, Segment, Snapshot, View};

/// Reads a node again and again, remembering enough to skip what cannot have changed.
pub struct Scanner {
    options: Options,
    node: Node,
    processes: Processes,
    workloads: Workloads,
    mounts: Mounts,
    inventories: Inventories,
    /// Why this probe and not the other.
    reason: Arc<str>,
    limit_hits: Option<LimitHits>,
    view: View,
    pacing: Pacing,
    woken: bool,
    has_inventory: bool,
    /// The latest tick had a round of the inventory.
    had_round: bool,
    cost: ScanCost,
}

/// CPU time used since the scanner was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanCost {
    pub limits: Duration,
    pub inventory: Duration,
}

impl Scanner {
    pub fn new(options: Options) -> Result<Self, ProbeError> {
        let (iterators, reason) = match options.probe {
            ProbeChoice::Procfs => (None, "chosen with --probe".into()),
            ProbeChoice::Bpf => (Some(bpf::load()?), "chosen with --probe".into()),
            ProbeChoice::Auto => match bpf::load() {
                Ok(iterators) => (Some(iterators), "the kernel and privileges allow it".into()),
                Err(why) => (None, why.to_string().into()),
            },
        };
        Ok(Self {
            reason,
            limit_hits: None,
            node: Node::default(),
            processes: Processes::new(view::proc_is_own(), iterators),
            workloads: Workloads::new(options.docker_roots.clone()),
            mounts: Mounts::default(),
            inventories: Inventories::new(),
            view: View::default(),
            pacing: Pacing::default(),
            woken: false,
            has_inventory: false,
            had_round: false,
            cost: ScanCost::default(),
            options,
        })
    }

    pub fn set_options(&mut self, options: Options) {
        if (&options.libraries, &options.extra_mounts) != (&self.options.libraries, &self.options.extra_mounts) {
            self.inventories = Inventories::new();
            self.has_inventory = false;
        }
        self.workloads.set_docker_roots(options.docker_roots.clone());
        self.options = options;
    }

    pub fn cost(&self) -> ScanCost {
        self.cost
    }

    /// Asks the kernel to report limit hits as they happen, where the probe can.
    pub fn watch_limit_hits(&mut self) {
        if self.processes.iterators.is_some() {
            self.limit_hits.get_or_insert_with(LimitHits::watch);
        }
    }

    /// Says that a mount has changed, so that the next tick lists it if the budget allows.
    pub fn wake(&mut self, device: Device) {
        self.inventories.note_change(device);
        self.woken = true;
    }

    /// Reads everything now, whatever it costs. Every process in the result was read after the
    /// mounts were listed, which a removal depends on.
    pub fn scan(&mut self) -> Result<Snapshot, ProbeError> {
        let before = guard::cpu_spent();
        self.view = view::read();
        self.read_limits(Depth::Thorough)?;
        self.take_inventory(Depth::Thorough, Allowance::new(Duration::MAX))?;
        self.cost.inventory += guard::cpu_spent() - before;
        Ok(self.snapshot())
    }

    /// Reads the limits now, and the inventory as far as its budget allows. Call it each second.
    pub fn tick(&mut self) -> Result<Snapshot, ProbeError> {
        if !self.has_inventory {
            return self.scan();
        }
        let (began, before) = (sys::now().uptime, guard::cpu_spent());
        self.read_limits(Depth::Routine)?;
        mapping_counts::recount(&mut self.processes, self.node.max_map_count, &mut self.inventories.holders.guard);
        let between = guard::cpu_spent();
        self.cost.limits += between - before;

        let demand = Demand {
            woken: self.woken,
            pressing: self.inventories.is_filling(&self.mounts),
            ..self.inventories.holders.demand(&self.processes, self.node.max_map_count)
        };
        if let Some(allowance) = self.pacing.allowance(&self.options, demand, began) {
            let on_processes = self.take_inventory(Depth::Routine, allowance)?;
            let total = guard::cpu_spent() - between;
            self.pacing.charge(total, on_processes, began);
            self.cost.inventory += total;
            self.had_round = true;
        }
        Ok(self.snapshot())
    }

    /// Judging a new inventory comes out of its budget too.
    pub fn charge_analysis(&mut self, cost: Duration) {
        if std::mem::take(&mut self.had_round) {
            self.pacing.add_to_fixed_cost(cost);
            self.cost.inventory += cost;
        }
    }

    fn read_limits(&mut self, depth: Depth) -> Result<(), ProbeError> {
        self.node = node::read();
        self.read_processes(depth)?;
        self.mounts.refresh(&self.processes, &mut self.workloads, &self.options.extra_mounts, depth);
        Ok(())
    }

    fn read_processes(&mut self, depth: Depth) -> Result<(), ProbeError> {
        self.processes.refresh(depth)?;
        self.workloads.refresh(&mut self.processes, &self.node, depth);
        Ok(())
    }

    /// Returns the CPU time that went on reading what processes hold.
    fn take_inventory(&mut self, depth: Depth, allowance: Allowance) -> Result<Duration, ProbeError> {
        let mut draft = self.inventories.begin(&mut self.mounts, &self.processes, &self.options, depth);
        self.read_processes(depth)?;
        let max_map_count = self.node.max_map_count;
        let choice = Choice { allowance, only_new: false, max_map_count };
        let before = guard::cpu_spent();
        self.inventories.read_holders(&mut draft, &mut self.processes, choice);
        let on_processes = guard::cpu_spent() - before;
        if depth == Depth::Thorough {
            // A holder may have started a custodian, or a child, and let go while the others were read.
            self.read_processes(depth)?;
            let choice = Choice { allowance: Allowance::new(Duration::MAX), only_new: true, max_map_count };
            self.inventories.read_holders(&mut draft, &mut self.processes, choice);
        }
        self.inventories.finish(draft, &self.processes);
        self.workloads.users.learn(self.inventories.latest.segments.iter().filter_map(Segment::uid));
        (self.woken, self.has_inventory) = (false, true);
        Ok(on_processes)
    }

    fn snapshot(&mut self) -> Snapshot {
        let take = |hits: &mut LimitHits| hits.take(&self.node, &self.mounts, &self.processes, &mut self.workloads);
        let limit_hits = self.limit_hits.as_mut().map(take).unwrap_or_default();
        let view = View { unread_processes: self.processes.unread.clone(), ..self.view.clone() };
        let known = &self.inventories.holders.known;
        let pending = self.processes.tracked.values().filter(|tracked| !known.contains_key(&tracked.process.id));
        let mut blind_spots = self.inventories.blind_spots.clone();
        blind_spots.add(BlindSpot::PendingProcesses, pending.count() as u64);
        blind_spots.add(BlindSpot::PidNamespace, (!view.whole_node).into());
        blind_spots.add(BlindSpot::HiddenProcesses, view.processes_hidden.into());
        // Under hidepid=1 the processes are listed, and refuse to be read.
        let unread = if view.processes_hidden { BlindSpot::DeniedProcesses } else { BlindSpot::StuckProcesses };
        blind_spots.add(unread, view.unread_processes.len() as u64);
        blind_spots.add(BlindSpot::UnreadableMounts, self.mounts.unreadable);
        blind_spots.add(BlindSpot::Cgroups, self.workloads.without_memory);
        blind_spots.add(BlindSpot::DroppedHits, self.limit_hits.as_ref().map_or(0, LimitHits::dropped_lately));

        let mut mounts: Vec<_> = self.mounts.iter().cloned().collect();
        mounts.sort_by(|a, b| a.id.cmp(&b.id));
        Snapshot {
            time: sys::now(),
            node: self.node.clone(),
            mounts,
            processes: self.processes.tracked.values().map(|tracked| tracked.process.clone()).collect(),
            exited: self.processes.exited.iter().cloned().collect(),
            watched_since: self.processes.watched_since,
            workloads: self.workloads.list.clone(),
            inventory: self.inventories.latest.clone(),
            limit_hits,
            users: self.workloads.users.names.clone(),
            view,
            blind_spots,
            probe: ProbeInUse {
                kind: if self.processes.iterators.is_some() { ProbeKind::Bpf } else { ProbeKind::Procfs },
                reason: self.reason.clone(),
                hooks: self.limit_hits.as_ref().map(|hits| hits.hooks.states()).unwrap_or_default(),
            },
        }
    }
}
