//! The probe's entry point. A scanner reads a node repeatedly, and skips what cannot have changed.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::inventory::{Coverage, Holders, InventoryReader, ReadPlan};
use super::mapping_counter::MappingCounter;
use super::node_reader::NodeReader;
use super::pacing::{CpuBudget, Demand, Pace, Pacing};
use super::processes::ProcessTable;
use super::{Depth, Options, ProbeChoice, ProbeError, changes, lock, sys, timeout_runner};
use crate::model::{Device, HashSet, Inventory, ScanCost, Segment, Snapshot};

/// Reads the node. Scanners made by [`share`](Self::share) use the same table of processes. Each can run on its own
/// thread, and locks that table while it reads the limits or the list of processes, but not while it reads segments.
pub struct Scanner {
    shared: Arc<Shared>,
    inventory_reader: InventoryReader,
    mapping_counter: MappingCounter,
}

struct Shared {
    node: Mutex<NodeReader>,
    holders: Mutex<Holders>,
    pacing: Mutex<Pacing>,
    cost: Mutex<ScanCost>,
}

impl Scanner {
    pub fn new(options: Options, probe: ProbeChoice) -> Result<Self, ProbeError> {
        let (node, (holders, pacing, cost)) = (NodeReader::new(options, probe)?.into(), Default::default());
        Ok(Self::of(Arc::new(Shared { node, holders, pacing, cost }), InventoryReader::new()))
    }

    pub fn share(&self) -> Self {
        Self::of(self.shared.clone(), self.inventory_reader.share())
    }

    fn of(shared: Arc<Shared>, inventory_reader: InventoryReader) -> Self {
        Self { shared, inventory_reader, mapping_counter: MappingCounter::new() }
    }

    pub fn set_options(&mut self, options: Options) {
        let mut node = self.node();
        if options.libraries != node.options.libraries {
            *lock(&self.shared.holders) = Holders::default();
        }
        node.workloads.set_docker_roots(options.docker_roots.clone());
        node.options = options.into();
    }

    pub fn cost(&self) -> ScanCost {
        *lock(&self.shared.cost)
    }

    pub fn watch_limit_hits(&self) {
        self.node().watch_limit_hits();
    }

    /// The limits as they are now, with an inventory from earlier. Call it each second. `None` if they are the same as in
    /// `unless_same_as`.
    pub fn read_limits(
        &mut self,
        inventory: Arc<Inventory>,
        unless_same_as: Option<&Snapshot>,
    ) -> Result<Option<Snapshot>, ProbeError> {
        let before = timeout_runner::cpu_spent();
        self.node().read_all(Depth::Routine)?;
        let counting_cpu = self.mapping_counter.recount(&self.shared.node);
        let mut node = self.node();
        let limit_hits = node.take_limit_hits();
        let is_new = !limit_hits.is_empty() || unless_same_as.is_none_or(|then| changes::has_changed(&node, then));
        let snapshot = is_new.then(|| Snapshot { limit_hits, ..node.snapshot() });
        lock(&self.shared.cost).limits += timeout_runner::cpu_spent() - before + counting_cpu;
        Ok(snapshot.map(|snapshot| snapshot.with_inventory(inventory)))
    }

    /// The limits as they were last read, with an inventory from earlier.
    pub fn last_limits(&self, inventory: Arc<Inventory>) -> Snapshot {
        self.node().snapshot().with_inventory(inventory)
    }

    /// Reads everything now, with no CPU budget. Every process in the result was read after the mounts were
    /// listed. The safety of a removal depends on that order.
    pub fn scan(&mut self) -> Result<Snapshot, ProbeError> {
        let before = timeout_runner::cpu_spent();
        let (snapshot, _) = self.take_inventory(Coverage::Node, Depth::Thorough, CpuBudget::unlimited())?;
        lock(&self.shared.cost).inventory += timeout_runner::cpu_spent() - before;
        Ok(snapshot)
    }

    /// Like [`scan`](Self::scan), but lists only the files on these mounts whose names match a producer's pattern.
    /// With `Depth::Routine`, it reads the segments of new processes only.
    pub fn scan_for_orphans(&mut self, devices: &[Device], depth: Depth) -> Result<Snapshot, ProbeError> {
        Ok(self.take_inventory(Coverage::Producers(devices), depth, CpuBudget::unlimited())?.0)
    }

    /// Updates the inventory if the CPU budget allows. `analyse` is charged to that budget too.
    pub fn next_inventory<T>(
        &mut self,
        min_pace: Pace,
        analyse: impl FnOnce(Snapshot) -> T,
    ) -> Result<Option<T>, ProbeError> {
        let (began, before) = (sys::now(), timeout_runner::cpu_spent());
        let (options, demand) = {
            let node = self.node();
            let demand = lock(&self.shared.holders).demand(&node.processes.tracked, node.node.max_map_count);
            (
                node.options.clone(),
                self.inventory_reader.listings.add_demand(demand, &node.mounts, node.options.cpu_share, began),
            )
        };
        let demand = Demand { pace: demand.pace.max(min_pace), ..demand };
        let Some(budget) = lock(&self.shared.pacing).budget_if_due(&options, demand, began.uptime) else {
            return Ok(None);
        };
        let (snapshot, on_processes) = self.take_inventory(Coverage::Node, Depth::Routine, budget)?;
        let (analysis, total) = (analyse(snapshot), timeout_runner::cpu_spent() - before);
        lock(&self.shared.pacing).charge(total, on_processes, began.uptime);
        lock(&self.shared.cost).inventory += total;
        Ok(Some(analysis))
    }

    /// Records the collector's CPU time, and deducts `charged_to_inventory` from the inventory's budget.
    pub fn charge_collection(&self, cost: Duration, charged_to_inventory: Duration) {
        lock(&self.shared.pacing).charge_collector(charged_to_inventory);
        lock(&self.shared.cost).collection += cost;
    }

    /// Lists the segments, and then reads which processes hold them. Returns the snapshot, and the CPU time of the
    /// first pass over the holders.
    fn take_inventory(
        &mut self,
        coverage: Coverage,
        depth: Depth,
        budget: CpuBudget,
    ) -> Result<(Snapshot, Duration), ProbeError> {
        let mut round = {
            let mut node = self.node();
            if depth == Depth::Thorough {
                node.read_all(depth)?;
            }
            let (options, iterators) = (node.options.clone(), node.processes.iterators.clone());
            let (snapshot, table, last_mount_added) = (node.snapshot(), node.processes.table(), node.mounts.last_added);
            drop(node);
            lock(&self.shared.holders).invalidate_for_new_mount(last_mount_added);
            self.inventory_reader.list(coverage, depth, &snapshot, &table, options, iterators)
        };
        let only_new = depth == Depth::Routine && matches!(coverage, Coverage::Producers(_));
        let (mut snapshot, mut table) = self.read_processes(depth)?;
        let before = timeout_runner::cpu_spent();
        let plan = ReadPlan { budget, only_new, max_map_count: snapshot.node.max_map_count };
        let mut counts = self.inventory_reader.read_holders(&mut round, &self.shared.holders, &table, plan);
        let on_processes = timeout_runner::cpu_spent() - before;
        if depth == Depth::Thorough {
            // Read the processes that started during the first pass. A holder may have started a custodian or a
            // child, and then released its segment.
            (snapshot, table) = self.read_processes(depth)?;
            let plan = ReadPlan { budget: CpuBudget::unlimited(), only_new: true, max_map_count: None };
            counts.extend(self.inventory_reader.read_holders(&mut round, &self.shared.holders, &table, plan));
        }
        self.inventory_reader.read_connections(&round, &self.shared.holders, &table, depth);
        let inventory = self.inventory_reader.finish(round, &self.shared.holders, &table, &mut snapshot);

        let owners: HashSet<_> = inventory.segments.iter().filter_map(Segment::uid).collect();
        let mut node = self.node();
        counts.into_iter().for_each(|count| node.processes.record_mapping_count(count));
        node.workloads.users.learn(owners);
        // Copy only the new mapping counts into the snapshot. A newer snapshot could list processes whose segments
        // were not read, and the verdicts must not see those.
        for process in &mut snapshot.processes {
            let mappings = node.processes.get(process.id).and_then(|tracked| tracked.process.mappings);
            if mappings.is_some() && mappings != process.mappings {
                Arc::make_mut(process).mappings = mappings;
            }
        }
        let snapshot = Snapshot { time: sys::now(), users: node.workloads.users.names.clone(), ..snapshot };
        Ok((snapshot.with_inventory(inventory), on_processes))
    }

    fn read_processes(&self, depth: Depth) -> Result<(Snapshot, ProcessTable), ProbeError> {
        let mut node = self.node();
        node.read_processes(depth)?;
        Ok((node.snapshot(), node.processes.table()))
    }

    fn node(&self) -> MutexGuard<'_, NodeReader> {
        lock(&self.shared.node)
    }
}
