//! Detects incidents at every limit except memory: mounts, descriptors, mappings and address space.
//!
//! An incident needs a refusal that the kernel reported, or a reading at the limit. Growth that ends
//! near a limit is not evidence, since a job that fits looks the same.

use std::sync::Arc;
use std::time::Duration;

use super::episodes::Episodes;
use super::record::{Holding, Incident, MAX_HOLDERS, Source};
use crate::forecast::{Forecaster, LimitStatus, Measure, resource_of};
use crate::model::{Cause, HashMap, Limit, LimitHit, Mount, ProcessId, Resource, ResourceUser, Scope, Snapshot, Usage};

/// The incident of a full mount waits this long for a newer inventory, which shows who filled it.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(7);

/// What a limit applies to.
#[derive(Clone, PartialEq, Eq, Hash)]
enum LimitOwner {
    Node,
    Mount(Arc<str>),
    Process(ProcessId),
}

/// An incident that still lacks its holders.
struct PendingIncident {
    incident: Incident,
    owner: LimitOwner,
    /// A copy, since a container's mount disappears when the container exits.
    mount: Option<Mount>,
    at: Duration,
}

#[derive(Default)]
pub struct LimitDetector {
    episodes: Episodes<(Cause, LimitOwner)>,
    pending: Vec<PendingIncident>,
}

impl LimitDetector {
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn add_refusal(&mut self, hit: &LimitHit, resource_user: ResourceUser, snapshot: &Snapshot) {
        let now = snapshot.time.uptime;
        let mount = hit.device.and_then(|device| snapshot.mount(device));
        let (owner, last_reading) = match (hit.cause, mount) {
            (Cause::ShmFull, Some(mount)) => (LimitOwner::Mount(mount.id.clone()), mount.bytes),
            (Cause::ShmInodes, Some(mount)) => (LimitOwner::Mount(mount.id.clone()), mount.inodes),
            (Cause::SystemFdLimit, _) => (LimitOwner::Node, snapshot.node.fds),
            _ => (LimitOwner::Process(hit.process), None),
        };
        let key = (hit.cause, owner);
        let incident = Incident {
            usage: hit.usage.or(last_reading),
            ..Incident::new(hit.time.wall, hit.cause, resource_user, Source::Hook)
        };
        if self.episodes.add_refusal(&key, now, hit.process) {
            self.pending.push(PendingIncident { incident, owner: key.1, mount: mount.cloned(), at: hit.time.uptime });
        } else if let Some(pending) = self.pending.iter_mut().find(|pending| {
            (pending.incident.cause, &pending.owner) == (key.0, &key.1) && pending.incident.source != Source::Hook
        }) {
            // A hook gives better evidence than the reading of the same event.
            pending.incident = incident;
        }
    }

    pub fn observe(&mut self, snapshot: &Snapshot, limit_statuses: &[LimitStatus]) {
        let now = snapshot.time.uptime;
        for limit_status in limit_statuses {
            let key = match (limit_status.resource, &limit_status.scope) {
                (Resource::ShmBytes, Scope::Mount(id)) => (Cause::ShmFull, LimitOwner::Mount(id.clone())),
                (Resource::ShmInodes, Scope::Mount(id)) => (Cause::ShmInodes, LimitOwner::Mount(id.clone())),
                (Resource::SystemFds, _) => (Cause::SystemFdLimit, LimitOwner::Node),
                _ => continue,
            };
            let culprit = limit_status.culprit.as_ref();
            if self.episodes.add_reading(&key, now, limit_status.usage, culprit.and_then(|culprit| culprit.process)) {
                // Without a forecast, the culprit is only the largest user. `complete` finds who filled the mount.
                let resource_user =
                    culprit.filter(|_| limit_status.forecast.is_some() || key.1 == LimitOwner::Node).cloned();
                let resource_user = resource_user.unwrap_or_default();
                self.pending.push(PendingIncident::of_reading(key, limit_status.usage, resource_user, snapshot));
            }
        }
        for process in &snapshot.processes {
            let mappings = process.mapping_usage(snapshot.node.max_map_count);
            for (cause, usage) in [(Cause::FdLimit, process.fd_usage()), (Cause::MapCount, mappings)] {
                let key = (cause, LimitOwner::Process(process.id));
                if let Some(usage) = usage
                    && self.episodes.add_reading(&key, now, usage, Some(process.id))
                {
                    let resource_user = ResourceUser::of_process(process, snapshot);
                    self.pending.push(PendingIncident::of_reading(key, usage, resource_user, snapshot));
                }
            }
        }
        self.episodes.expire(now, |id| snapshot.process(id).is_none());
    }

    /// Returns the incidents that are complete. With `flush`, returns the others too.
    pub fn take_ready(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, flush: bool) -> Vec<Incident> {
        let inventory_at = snapshot.inventory.listed.uptime;
        let is_ready = |pending: &mut PendingIncident| {
            flush
                || pending.mount.is_none()
                || inventory_at > pending.at
                || snapshot.time.uptime >= pending.at + INVENTORY_TIMEOUT
        };
        // One mount may refuse hundreds of processes, so list its holders only once.
        let mut holders = HashMap::default();
        self.pending
            .extract_if(.., is_ready)
            .map(|pending| pending.complete(snapshot, forecaster, &mut holders))
            .collect()
    }
}

impl PendingIncident {
    fn of_reading(
        (cause, owner): (Cause, LimitOwner),
        usage: Usage,
        resource_user: ResourceUser,
        snapshot: &Snapshot,
    ) -> Self {
        let mount =
            snapshot.mounts.iter().find(|mount| matches!(&owner, LimitOwner::Mount(id) if *id == mount.id)).cloned();
        let incident =
            Incident { usage: Some(usage), ..Incident::new(snapshot.time.wall, cause, resource_user, Source::Reading) };
        Self { incident, owner, mount, at: snapshot.time.uptime }
    }

    /// Adds the mount, the history and the holders.
    fn complete(
        self,
        snapshot: &Snapshot,
        forecaster: &Forecaster,
        holders: &mut HashMap<Measure, Vec<Holding>>,
    ) -> Incident {
        let mut incident = self.incident;
        if let Some(mount) = &self.mount {
            incident.set_mount(mount);
        }
        let Some(resource) = resource_of(incident.cause) else { return incident };
        let (scope, measure) = match self.owner {
            LimitOwner::Process(process) => {
                incident.history = forecaster.process_history(process, resource);
                // A refusal by an unknown mount also comes here. It gets no holder, since its usage is the mount's.
                if let (Resource::OpenFds | Resource::Mappings, Some(usage)) = (resource, incident.usage) {
                    incident.holders =
                        vec![Holding { resource_user: incident.resource_user.clone(), amount: usage.used }];
                }
                return incident;
            }
            LimitOwner::Node => (Scope::Node, Some(Measure::Fds)),
            LimitOwner::Mount(id) => {
                (Scope::Mount(id), self.mount.as_ref().map(|mount| Measure::of_mount(mount.device, resource)))
            }
        };
        incident.history = forecaster.history(resource, &scope);
        if let Some(measure) = measure {
            let largest = || {
                let largest = forecaster.holders(measure, snapshot).into_iter().take(MAX_HOLDERS);
                largest.map(|(resource_user, amount)| Holding { resource_user, amount }).collect()
            };
            incident.holders = holders.entry(measure).or_insert_with(largest).clone();
        }
        if let (Some(mount), Some(usage)) = (&self.mount, incident.usage)
            && incident.resource_user == ResourceUser::default()
        {
            let limit = Limit { resource, scope, usage, process: None };
            incident.resource_user = forecaster.who_filled(mount, &limit, snapshot).unwrap_or_default();
        }
        incident
    }
}
