//! Reads a node again and again, remembering enough to skip what cannot have changed.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::inventory::{Extent, Holders, Inventories, ReadPlan};
use super::mapping_counts::MappingCounter;
use super::node_reader::NodeReader;
use super::pacing::{Allowance, Pacing};
use super::processes::ProcessTable;
use super::{Depth, Options, ProbeChoice, ProbeError, guard, lock, sys};
use crate::model::ScanCost;
use crate::model::{Device, HashSet, Inventory, Segment, Snapshot};

/// The scanners that [`share`](Self::share) makes know the same about processes. Each can work on
/// a thread of its own, and holds the others up only while it reads the limits.
pub struct Scanner {
    shared: Arc<Shared>,
    inventories: Inventories,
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
        Ok(Self::of(Arc::new(Shared { node, holders, pacing, cost })))
    }

    pub fn share(&self) -> Self {
        Self::of(self.shared.clone())
    }

    fn of(shared: Arc<Shared>) -> Self {
        Self { shared, inventories: Inventories::new(), mapping_counter: MappingCounter::new() }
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

    /// The limits as they are now, with an inventory from earlier. Call it each second.
    pub fn read_limits(&mut self, inventory: Arc<Inventory>) -> Result<Snapshot, ProbeError> {
        let before = guard::cpu_spent();
        self.node().read_all(Depth::Routine)?;
        let on_counts = self.mapping_counter.recount(&self.shared.node);
        let mut node = self.node();
        let snapshot = Snapshot { limit_hits: node.take_limit_hits(), ..node.snapshot() };
        lock(&self.shared.cost).limits += guard::cpu_spent() - before + on_counts;
        Ok(snapshot.with_inventory(inventory))
    }

    /// Reads everything now, whatever it costs. Every process in the result was read after the
    /// mounts were listed, which a removal depends on.
    pub fn scan(&mut self) -> Result<Snapshot, ProbeError> {
        let before = guard::cpu_spent();
        let (snapshot, _) = self.take_inventory(Extent::Node, Depth::Thorough, Allowance::unlimited())?;
        lock(&self.shared.cost).inventory += guard::cpu_spent() - before;
        Ok(snapshot)
    }

    /// The same for these mounts only, and in them only for the names that producers make. Unless
    /// it is thorough, it trusts what the processes were last seen to hold.
    pub fn scan_for_orphans(&mut self, devices: &[Device], depth: Depth) -> Result<Snapshot, ProbeError> {
        Ok(self.take_inventory(Extent::Producers(devices), depth, Allowance::unlimited())?.0)
    }

    /// Brings the inventory up to date if its budget allows. `analyse` comes out of that budget too.
    pub fn next_inventory<T>(&mut self, analyse: impl FnOnce(Snapshot) -> T) -> Result<Option<T>, ProbeError> {
        let (began, before) = (sys::now(), guard::cpu_spent());
        let (options, demand) = {
            let node = self.node();
            let demand = lock(&self.shared.holders).demand(&node.processes.tracked, node.node.max_map_count);
            (
                node.options.clone(),
                self.inventories.listings.add_demand(demand, &node.mounts, node.options.cpu_share, began),
            )
        };
        let Some(allowance) = lock(&self.shared.pacing).allowance(&options, demand, began.uptime) else {
            return Ok(None);
        };
        let (snapshot, on_processes) = self.take_inventory(Extent::Node, Depth::Routine, allowance)?;
        let (analysis, total) = (analyse(snapshot), guard::cpu_spent() - before);
        lock(&self.shared.pacing).charge(total, on_processes, began.uptime);
        lock(&self.shared.cost).inventory += total;
        Ok(Some(analysis))
    }

    /// Counts the collector's CPU time, and takes a part of it out of the inventory's budget.
    pub fn charge_collection(&self, cost: Duration, of_budget: Duration) {
        lock(&self.shared.pacing).lend(of_budget);
        lock(&self.shared.cost).collection += cost;
    }

    /// Also returns the CPU time that went on reading what processes hold.
    fn take_inventory(
        &mut self,
        extent: Extent,
        depth: Depth,
        allowance: Allowance,
    ) -> Result<(Snapshot, Duration), ProbeError> {
        let mut draft = {
            let mut node = self.node();
            if depth == Depth::Thorough {
                node.read_all(depth)?;
            }
            let (options, iterators) = (node.options.clone(), node.processes.iterators.clone());
            let (snapshot, table, last_mount_added) = (node.snapshot(), node.processes.table(), node.mounts.last_added);
            drop(node);
            lock(&self.shared.holders).distrust_for_mounts_added(last_mount_added);
            self.inventories.list(extent, depth, &snapshot, &table, options, iterators)
        };
        let is_first_look = depth == Depth::Routine && matches!(extent, Extent::Producers(_));
        let (mut snapshot, mut table) = self.read_processes(depth)?;
        let before = guard::cpu_spent();
        let plan = ReadPlan { allowance, only_new: is_first_look, max_map_count: snapshot.node.max_map_count };
        let mut counts = self.inventories.read_holders(&mut draft, &self.shared.holders, &table, plan);
        let on_processes = guard::cpu_spent() - before;
        if depth == Depth::Thorough {
            // A holder may have started a custodian, or a child, and let go while the others were read.
            (snapshot, table) = self.read_processes(depth)?;
            let plan = ReadPlan { allowance: Allowance::unlimited(), only_new: true, max_map_count: None };
            counts.extend(self.inventories.read_holders(&mut draft, &self.shared.holders, &table, plan));
        }
        self.inventories.read_connections(&draft, &self.shared.holders, &table, depth);
        let inventory = self.inventories.finish(draft, &self.shared.holders, &table, &mut snapshot);

        let owners: HashSet<_> = inventory.segments.iter().filter_map(Segment::uid).collect();
        let mut node = self.node();
        counts.into_iter().for_each(|count| count.record(&mut node.processes));
        node.workloads.users.learn(owners);
        // The verdicts need the very processes that were read, but may have their newer counts.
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
