//! Reads the data that is cheap to read and changes fast: the usage and limits of processes, workloads and mounts.

use std::sync::Arc;

use super::limit_hits::LimitHits;
use super::mounts::Mounts;
use super::processes::ProcessTracker;
use super::workloads::Workloads;
use super::{Depth, Options, ProbeChoice, ProbeError, bpf, node, sys, view};
use crate::model::{BlindSpot, BlindSpots, LimitHit, Node, ProbeInUse, ProbeKind, Snapshot, View};

pub struct NodeReader {
    pub options: Arc<Options>,
    pub node: Node,
    pub processes: ProcessTracker,
    pub workloads: Workloads,
    pub mounts: Mounts,
    /// Why this probe is in use.
    reason: Arc<str>,
    reason_code: &'static str,
    may_attach_hooks: bool,
    limit_hits: Option<LimitHits>,
    view: View,
}

impl NodeReader {
    pub fn new(options: Options, probe: ProbeChoice) -> Result<Self, ProbeError> {
        let loaded = match probe {
            ProbeChoice::Procfs => None,
            ProbeChoice::Bpf => Some(Ok(bpf::load()?)),
            ProbeChoice::Auto => Some(bpf::load()),
        };
        let (reason_code, reason) = match loaded.as_ref().map(|loaded| loaded.as_ref().map(bpf::Iterators::shortfall)) {
            Some(Err(why)) => (why.into(), why.to_string().into()),
            Some(Ok(Some(shortfall))) => ("partial", shortfall.into()),
            Some(Ok(None)) if matches!(probe, ProbeChoice::Auto) => {
                ("available", "the kernel and privileges allow it".into())
            }
            Some(Ok(None)) | None => ("requested", "chosen with --probe".into()),
        };
        Ok(Self {
            reason,
            reason_code,
            may_attach_hooks: loaded
                .as_ref()
                .is_some_and(|loaded| loaded.as_ref().err().is_none_or(bpf::Unavailable::allows_hooks)),
            limit_hits: None,
            node: Node::default(),
            processes: ProcessTracker::new(loaded.and_then(Result::ok)),
            workloads: Workloads::new(options.docker_roots.clone()),
            mounts: Mounts::default(),
            view: View::default(),
            options: options.into(),
        })
    }

    /// Attaches the hooks that report limit hits, unless BPF is turned off or not permitted.
    pub fn watch_limit_hits(&mut self) {
        if self.may_attach_hooks {
            self.limit_hits.get_or_insert_with(LimitHits::watch);
        }
    }

    pub fn take_limit_hits(&mut self) -> Vec<LimitHit> {
        let take = |hits: &mut LimitHits| hits.take(&self.node, &self.mounts, &self.processes, &mut self.workloads);
        self.limit_hits.as_mut().map(take).unwrap_or_default()
    }

    pub fn read_all(&mut self, depth: Depth) -> Result<(), ProbeError> {
        if depth == Depth::Thorough {
            self.view = view::read();
        }
        self.node = node::read();
        self.read_processes(depth)?;
        self.mounts.refresh(&self.processes, &mut self.workloads, &self.options.extra_mounts, depth);
        Ok(())
    }

    pub fn read_processes(&mut self, depth: Depth) -> Result<(), ProbeError> {
        self.processes.refresh(depth)?;
        self.workloads.refresh(&mut self.processes, &self.node, depth);
        Ok(())
    }

    /// The latest readings, with an empty inventory.
    pub fn snapshot(&self) -> Snapshot {
        let view = View { unread_processes: self.processes.unread.clone(), ..self.view.clone() };
        let mut blind_spots = BlindSpots::default();
        blind_spots.add(BlindSpot::PidNamespace, (!view.whole_node).into());
        blind_spots.add(BlindSpot::HiddenProcesses, view.processes_hidden.into());
        // Under hidepid=1, /proc lists other users' processes but denies access to them.
        let unread = if view.processes_hidden { BlindSpot::DeniedProcesses } else { BlindSpot::StuckProcesses };
        blind_spots.add(unread, view.unread_processes.len() as u64);
        blind_spots.add(BlindSpot::UnreadableMounts, self.mounts.unreadable);
        blind_spots.add(BlindSpot::Cgroups, self.workloads.without_memory);
        blind_spots.add(BlindSpot::DroppedHits, self.limit_hits.as_ref().map_or(0, LimitHits::dropped_recently));

        let mut mounts: Vec<_> = self.mounts.iter().cloned().collect();
        mounts.sort_by(|a, b| a.id.cmp(&b.id));
        let (time, tracked) = (sys::now(), || self.processes.tracked.iter());
        Snapshot {
            time,
            node: self.node.clone(),
            mounts,
            processes: tracked().map(|tracked| tracked.process.clone()).collect(),
            mappings_counted_at: tracked().filter_map(|tracked| tracked.mappings_stale_since()).min(),
            details_read_at: tracked().filter_map(|tracked| tracked.details_stale_since()).min(),
            exited: self.processes.exited.iter().cloned().collect(),
            watched_since: self.processes.watched_since,
            workloads: self.workloads.list.clone(),
            inventory: Arc::default(),
            limit_hits: Vec::new(),
            users: self.workloads.users.names.clone(),
            view,
            blind_spots,
            probe: ProbeInUse {
                kind: if self.processes.iterators.is_some() { ProbeKind::Bpf } else { ProbeKind::Procfs },
                reason: self.reason.clone(),
                reason_code: self.reason_code,
                hooks: self.limit_hits.as_ref().map(|hits| hits.hooks.states()).unwrap_or_default(),
            },
        }
    }
}
