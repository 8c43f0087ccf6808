//! Which segments exist and who holds them.
//!
//! A round lists the mounts, then reads processes, then joins the two. The listing decides which
//! named segments exist; a segment is unlinked only if a holder was seen to have it so.

mod descriptors;
mod holders;
mod holdings;
mod internal;
mod join;
pub mod listing;
mod listings;
mod room;
pub mod sysv;
mod through_bpf;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

pub use holders::{Holders, ReadPlan};
use holdings::Round;
use internal::InternalDevices;
use join::UnexplainedBytes;
use listings::{Files, Listings};
use room::Room;

use super::bpf::Iterators;
use super::guard::TimeoutRunner;
use super::mapping_counts::MappingCount;
use super::processes::ProcessTable;
use super::{Depth, Options, connections, lock, sys};
use crate::model::{BlindSpot, Device, Inventory, Moment, Mount, Process, ProcessId, Snapshot};

/// What a round covers.
#[derive(Clone, Copy)]
pub enum Extent<'a> {
    Node,
    /// The objects with a producer's name on these devices, and the processes that can reach them.
    Producers(&'a [Device]),
}

pub struct Inventories {
    latest: Arc<Inventory>,
    pub listings: Listings,
    unexplained: UnexplainedBytes,
    internal: InternalDevices,
    ipc_guard: TimeoutRunner<u32>,
    process_guard: TimeoutRunner<ProcessId>,
}

/// A round that has listed the mounts.
pub struct Draft {
    began: Moment,
    files: Files,
    is_whole_node: bool,
    /// Only the processes that can reach one of these are read again; `None` is all.
    mounts: Option<Vec<Mount>>,
    options: Arc<Options>,
    round: Arc<Round>,
    stuck_processes: u64,
}

impl Draft {
    fn covers(&self, process: &Process) -> bool {
        self.mounts.as_ref().is_none_or(|mounts| mounts.iter().any(|mount| mount.may_be_used_by(process)))
    }
}

impl Inventories {
    pub fn new() -> Self {
        let (latest, listings, unexplained, ipc_guard, process_guard) = Default::default();
        Self { latest, listings, unexplained, internal: InternalDevices::find(), ipc_guard, process_guard }
    }

    pub fn list(
        &mut self,
        extent: Extent,
        depth: Depth,
        node: &Snapshot,
        processes: &ProcessTable,
        options: Arc<Options>,
        iterators: Option<Arc<Iterators>>,
    ) -> Draft {
        let began = sys::now();
        let is_covered =
            |device| if let Extent::Producers(devices) = extent { devices.contains(&device) } else { true };
        let mounts: Vec<_> = node.mounts.iter().filter(|mount| is_covered(mount.device)).cloned().collect();
        let is_whole_node = matches!(extent, Extent::Node);
        let mut files = match is_whole_node && depth == Depth::Routine {
            true => self.listings.refresh(&mounts, &self.latest.segments, &options),
            false => self.listings.list(mounts.clone(), !is_whole_node, &options, Files::default()),
        };
        let sysv_device = self.internal.tmpfs.filter(|&device| is_covered(device));
        sysv_device.inspect(|&device| self.list_sysv(device, processes, &mut files));
        let path_of = |mount: &Mount| (mount.device, mount.route.path.as_os_str().as_bytes().to_vec());
        let round = Round {
            mounts: node.mounts.iter().map(path_of).collect(),
            internal: self.internal.clone(),
            previous: Mutex::default(),
            iterators,
            libraries: options.libraries.clone(),
            most_held: options.max_files_per_user,
            segments: Room::new(room::most_segments(options.max_files_per_user), 0),
            holdings: Room::new(room::MAX_HOLDINGS, 0),
            described: Mutex::new(files.segments.iter().map(|segment| segment.id).collect()),
        };
        let mounts = (sysv_device.is_none() && !is_whole_node).then_some(mounts);
        Draft { began, files, is_whole_node, mounts, options, round: Arc::new(round), stuck_processes: 0 }
    }

    fn list_sysv(&mut self, device: Device, processes: &ProcessTable, files: &mut Files) {
        let members =
            processes.iter().rev().filter_map(|tracked| Some((tracked.process.ipc_namespace?, tracked.thread)));
        let jobs = members.collect::<BTreeMap<_, _>>().into_iter().map(|member| (member.0, member));
        for (_, result) in self.ipc_guard.run(jobs, move |(namespace, member)| sysv::list(namespace, member, device)) {
            match result {
                Some(Ok(listed)) => files.segments.extend(listed),
                Some(Err(error)) if sys::is_gone(&error) => {}
                _ => files.blind_spots.add(BlindSpot::IpcNamespaces, 1),
            }
        }
    }

    /// Reads the processes that have run since they were last read, most overdue first, until the
    /// plan's allowance is spent.
    pub fn read_holders(
        &mut self,
        draft: &mut Draft,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        plan: ReadPlan,
    ) -> Vec<MappingCount> {
        let due = {
            let mut holders = lock(holders);
            draft.round.holdings.set(room::MAX_HOLDINGS, holders.count_holdings());
            holders.due(processes, &plan, |process| draft.covers(process))
        };
        let (round, allowance) = (draft.round.clone(), plan.allowance);
        let results = self.process_guard.run(due, move |job| {
            allowance.spend(job.is_last_chance, || (round.read(job.id, job.ipc_namespace, job.held_before), sys::now()))
        });
        let (counts, stuck) = lock(holders).store(results, processes);
        draft.stuck_processes = draft.stuck_processes.max(stuck);
        counts
    }

    /// Without an object of a producer's, no verdict needs them.
    pub fn read_connections(
        &mut self,
        draft: &Draft,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        depth: Depth,
    ) {
        if draft.files.listings.values().any(|listing| listing.producer_entries > 0) {
            // A folder is reached by a path, which may lead to any of a process's mounts.
            let has_folders = draft.files.listings.values().any(|listing| !listing.plain_folders.is_empty());
            let is_wanted_afresh =
                |process: &Process| depth == Depth::Thorough && (has_folders || draft.covers(process));
            let requests = lock(holders).connections_due(processes, &draft.options, has_folders, is_wanted_afresh);
            let (iterators, is_producer_name) = (draft.round.iterators.clone(), &draft.options.is_producer_name);
            let read = connections::read(requests, iterators, is_producer_name, &mut self.process_guard);
            lock(holders).store_connections(read, processes);
        }
    }

    /// Joins the listing to what the processes hold, and gives `node` the totals that go with it.
    pub fn finish(
        &mut self,
        draft: Draft,
        holders: &Mutex<Holders>,
        processes: &ProcessTable,
        node: &mut Snapshot,
    ) -> Arc<Inventory> {
        for mount in &mut node.mounts {
            (mount.bytes, mount.inodes) =
                *draft.files.totals.get(&mount.device).unwrap_or(&(mount.bytes, mount.inodes));
        }
        let is_whole_node = draft.is_whole_node;
        let mut holders = lock(holders);
        let inventory = Arc::new(join::join(draft, &mut holders, processes, node));
        if is_whole_node {
            let grown = self.unexplained.update(&inventory, node, self.internal.tmpfs);
            holders.schedule_sizing(&inventory, &grown);
            self.latest = inventory.clone();
        }
        inventory
    }
}
