//! Builds the inventory: which segments exist and who holds them.
//!
//! A round lists the mounts, then reads processes, then joins the two. The listing decides which named
//! segments exist. A segment counts as unlinked only if a read of its holder found it unlinked.

mod bounds;
mod holder_sets;
mod holders;
mod holdings;
mod internal;
mod join;
pub mod listing;
mod listing_cache;
mod segment_set;
pub mod sysv;
mod through_bpf;
mod through_proc;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use holders::HoldingsRequest;
pub use holders::{Holders, ReadPlan};
use holdings::{Holdings, HoldingsReader};
use internal::InternalDevices;
use join::UnexplainedBytes;
use listing_cache::{Files, ListingCache};
use segment_set::SegmentSet;

use super::bpf::Iterators;
use super::mapping_counts::MappingCount;
use super::processes::ProcessTable;
use super::timeout_runner::TimeoutRunner;
use super::{Depth, Options, connections, lock, sys};
use crate::model::{BlindSpot, Device, Inventory, Moment, Mount, Process, ProcessId, Quota, Snapshot};

/// What a round covers.
#[derive(Clone, Copy)]
pub enum Coverage<'a> {
    Node,
    /// The objects with a producer's name on these devices, and the processes that can open them.
    Producers(&'a [Device]),
}

pub struct InventoryReader {
    /// The latest inventory of the whole node, by any reader.
    latest: Arc<Mutex<Arc<Inventory>>>,
    pub listings: ListingCache,
    unexplained: UnexplainedBytes,
    internal: InternalDevices,
    ipc_runner: TimeoutRunner<u32>,
    process_runner: TimeoutRunner<ProcessId>,
}

/// A round in progress, after the mounts were listed.
pub struct Round {
    began: Moment,
    files: Files,
    is_whole_node: bool,
    /// Only the processes that may use one of these mounts are read again. `None` means all processes.
    mounts: Option<Vec<Mount>>,
    options: Arc<Options>,
    reader: Arc<HoldingsReader>,
    stuck_processes: u64,
}

impl Round {
    fn covers(&self, process: &Process) -> bool {
        self.mounts.as_ref().is_none_or(|mounts| mounts.iter().any(|mount| mount.may_be_used_by(process)))
    }
}

impl InventoryReader {
    pub fn new() -> Self {
        let (latest, listings, unexplained, ipc_runner, process_runner) = Default::default();
        Self { latest, listings, unexplained, internal: InternalDevices::find(), ipc_runner, process_runner }
    }

    /// A reader for another thread.
    pub fn share(&self) -> Self {
        Self { latest: self.latest.clone(), ..Self::new() }
    }

    fn latest(&self) -> Arc<Inventory> {
        lock(&self.latest).clone()
    }

    pub fn list(
        &mut self,
        coverage: Coverage,
        depth: Depth,
        node: &Snapshot,
        processes: &ProcessTable,
        options: Arc<Options>,
        iterators: Option<Arc<Iterators>>,
    ) -> Round {
        let began = sys::now();
        let is_covered =
            |device| if let Coverage::Producers(devices) = coverage { devices.contains(&device) } else { true };
        let mounts: Vec<_> = node.mounts.iter().filter(|mount| is_covered(mount.device)).cloned().collect();
        let is_whole_node = matches!(coverage, Coverage::Node);
        let latest = self.latest();
        let mut files = match is_whole_node && depth == Depth::Routine {
            true => self.listings.refresh(&mounts, latest, &options),
            false => self.listings.list(mounts.clone(), !is_whole_node, latest, &options, Files::default()),
        };
        let sysv_device = self.internal.tmpfs.filter(|&device| is_covered(device));
        sysv_device.inspect(|&device| self.list_sysv(device, processes, &mut files));
        files.segments.sort_unstable_by_key(|segment| segment.id);
        let path_of = |mount: &Mount| (mount.device, mount.location.path.as_os_str().as_bytes().to_vec());
        let reader = HoldingsReader {
            mounts: node.mounts.iter().map(path_of).collect(),
            internal: self.internal.clone(),
            previous: Mutex::default(),
            iterators,
            libraries: options.libraries.clone(),
            max_per_process: options.max_files_per_user,
            segment_quota: Quota::new(bounds::max_segments(options.max_files_per_user), 0),
            holding_quota: Quota::new(bounds::MAX_HOLDINGS, 0),
            listed: files.segments.iter().map(|segment| segment.id).collect(),
            described: Mutex::default(),
        };
        let mounts = (sysv_device.is_none() && !is_whole_node).then_some(mounts);
        Round { began, files, is_whole_node, mounts, options, reader: Arc::new(reader), stuck_processes: 0 }
    }

    fn list_sysv(&mut self, device: Device, processes: &ProcessTable, files: &mut Files) {
        let members =
            processes.iter().rev().filter_map(|tracked| Some((tracked.process.ipc_namespace?, tracked.thread)));
        let reads = members.collect::<BTreeMap<_, _>>().into_iter().map(|member| (member.0, member));
        for (_, result) in self.ipc_runner.run(reads, move |(namespace, member)| sysv::list(namespace, member, device))
        {
            match result {
                Some(Ok(listed)) => files.segments.extend(listed),
                Some(Err(error)) if sys::is_gone(&error) => {}
                _ => files.blind_spots.add(BlindSpot::IpcNamespaces, 1),
            }
        }
    }

    /// Reads the processes that have run since their last read, most overdue first, until the plan's budget is spent.
    pub fn read_holders(
        &mut self,
        round: &mut Round,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        plan: ReadPlan,
    ) -> Vec<MappingCount> {
        let due = {
            let mut holders = lock(holders);
            round.reader.holding_quota.set(bounds::MAX_HOLDINGS, holders.count_holdings());
            holders.due(processes, &plan, |process| round.covers(process))
        };
        let (reader, budget) = (round.reader.clone(), plan.budget);
        let results = self.process_runner.run(due, move |request| {
            budget.spend(request.may_use_reserve, || (read_holdings(&reader, &request), sys::now()))
        });
        let (counts, stuck) = lock(holders).store(results, processes);
        round.stuck_processes = round.stuck_processes.max(stuck);
        counts
    }

    /// Reads connections only if some object has a producer's name, since no other verdict needs them.
    pub fn read_connections(
        &mut self,
        round: &Round,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        depth: Depth,
    ) {
        if round.files.listings.values().any(|listing| listing.producer_entries > 0) {
            let has_folders = round.files.listings.values().any(|listing| !listing.plain_folders.is_empty());
            let is_covered = |process: &Process| round.covers(process);
            let requests = lock(holders).connections_due(processes, &round.options, has_folders, depth, is_covered);
            let (iterators, is_producer_name) = (round.reader.iterators.clone(), &round.options.is_producer_name);
            let read = connections::read(requests, iterators, is_producer_name, &mut self.process_runner);
            lock(holders).store_connections(read, processes);
        }
    }

    /// Joins the listing and the processes' segments. Sets the mounts' totals in `node` to match the listing.
    pub fn finish(
        &mut self,
        round: Round,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        node: &mut Snapshot,
    ) -> Arc<Inventory> {
        for mount in &mut node.mounts {
            (mount.bytes, mount.inodes) =
                *round.files.totals.get(&mount.device).unwrap_or(&(mount.bytes, mount.inodes));
        }
        let is_whole_node = round.is_whole_node;
        let mut holders = lock(holders);
        let inventory = Arc::new(join::join(round, &self.latest(), &mut holders, processes, node));
        if is_whole_node {
            let grown = self.unexplained.update(&inventory, node, self.internal.tmpfs);
            holders.schedule_sizing(&inventory, &grown);
            self.listings.note_unheld_files(&inventory);
            *lock(&self.latest) = inventory.clone();
        }
        inventory
    }
}

/// Reads one process through BPF if possible, and through /proc otherwise.
fn read_holdings(reader: &HoldingsReader, request: &HoldingsRequest) -> io::Result<(SegmentSet, Holdings)> {
    let through_bpf = reader.iterators.as_ref().and_then(|iterators| reader.read_through_bpf(iterators, request.id));
    let mut holdings = through_bpf.map_or_else(|| reader.read_through_proc(request.id, request.ipc_namespace), Ok)?;
    holdings.sort_and_dedup();
    let kept = reader.holding_quota.swap(request.held_before, holdings.segments.len());
    holdings.over_quota += (holdings.segments.len() - kept) as u64;
    Ok((SegmentSet::new(&std::mem::take(&mut holdings.segments)[..kept]), holdings))
}
