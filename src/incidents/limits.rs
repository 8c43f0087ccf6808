//! Incidents at every limit but memory's: mounts, descriptors, mappings and address space.
//!
//! Each rests on a refusal that the kernel reported, or on a reading with nothing left. Growth that
//! ends near a limit is not evidence, since a job that fits looks the same.

use std::sync::Arc;
use std::time::Duration;

use super::episodes::Episodes;
use super::{Holding, Incident, MAX_HOLDERS, Source};
use crate::forecast::{Forecaster, LimitStatus, Measure, resource_of};
use crate::model::ResourceUser;
use crate::model::{Cause, HashMap, Limit, LimitHit, Mount, ProcessId, Resource, Scope, Snapshot, Usage};

/// A mount that filled in a second is put on record once the inventory shows by whom, or after this.
const WAIT_FOR_INVENTORY: Duration = Duration::from_secs(7);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Site {
    Node,
    Mount(Arc<str>),
    Process(ProcessId),
}

/// An incident that still lacks its holders.
struct Draft {
    incident: Incident,
    site: Site,
    /// Kept here, since a container's mount ends with it.
    mount: Option<Mount>,
    at: Duration,
}

#[derive(Default)]
pub struct LimitDetector {
    episodes: Episodes<(Cause, Site)>,
    drafts: Vec<Draft>,
}

impl LimitDetector {
    pub fn refused(&mut self, hit: &LimitHit, resource_user: ResourceUser, snapshot: &Snapshot) {
        let now = snapshot.time.uptime;
        let mount = hit.device.and_then(|device| snapshot.mount(device));
        let (site, read) = match (hit.cause, mount) {
            (Cause::ShmFull, Some(mount)) => (Site::Mount(mount.id.clone()), mount.bytes),
            (Cause::ShmInodes, Some(mount)) => (Site::Mount(mount.id.clone()), mount.inodes),
            (Cause::SystemFdLimit, _) => (Site::Node, snapshot.node.fds),
            _ => (Site::Process(hit.process), None),
        };
        let key = (hit.cause, site);
        let incident = Incident {
            usage: hit.usage.or(read),
            ..Incident::new(hit.time.wall, hit.cause, resource_user, Source::Hook)
        };
        if self.episodes.refused(&key, now, hit.process) {
            self.drafts.push(Draft { incident, site: key.1, mount: mount.cloned(), at: hit.time.uptime });
        } else if let Some(draft) = self.drafts.iter_mut().find(|draft| {
            (draft.incident.cause, &draft.site) == (key.0, &key.1) && draft.incident.source != Source::Hook
        }) {
            draft.incident = incident;
        }
    }

    pub fn read(&mut self, snapshot: &Snapshot, limit_statuses: &[LimitStatus]) {
        let now = snapshot.time.uptime;
        for limit_status in limit_statuses {
            let key = match (limit_status.resource, &limit_status.scope) {
                (Resource::ShmBytes, Scope::Mount(id)) => (Cause::ShmFull, Site::Mount(id.clone())),
                (Resource::ShmInodes, Scope::Mount(id)) => (Cause::ShmInodes, Site::Mount(id.clone())),
                (Resource::SystemFds, _) => (Cause::SystemFdLimit, Site::Node),
                _ => continue,
            };
            let culprit = limit_status.culprit.as_ref();
            if self.episodes.read(&key, now, limit_status.usage, culprit.and_then(|culprit| culprit.process)) {
                // Whoever merely has most need not be who filled it, which is found out later.
                let resource_user = culprit.filter(|_| limit_status.forecast.is_some() || key.1 == Site::Node).cloned();
                self.drafts.push(Draft::of_reading(
                    key,
                    limit_status.usage,
                    resource_user.unwrap_or_default(),
                    snapshot,
                ));
            }
        }
        for process in &snapshot.processes {
            let mappings = process.mapping_usage(snapshot.node.max_map_count);
            for (cause, usage) in [(Cause::FdLimit, process.fd_usage()), (Cause::MapCount, mappings)] {
                let key = (cause, Site::Process(process.id));
                if let Some(usage) = usage
                    && self.episodes.read(&key, now, usage, Some(process.id))
                {
                    self.drafts.push(Draft::of_reading(
                        key,
                        usage,
                        ResourceUser::of_process(process, snapshot),
                        snapshot,
                    ));
                }
            }
        }
        self.episodes.expire(now, |id| snapshot.process(id).is_none());
    }

    /// The incidents that are ready, or with `all` every one.
    pub fn take(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, all: bool) -> Vec<Incident> {
        let inventory_at = snapshot.inventory.listed.uptime;
        let is_ready = |draft: &mut Draft| {
            all || draft.mount.is_none()
                || inventory_at > draft.at
                || snapshot.time.uptime >= draft.at + WAIT_FOR_INVENTORY
        };
        // A hundred processes refused by one mount share one list of its holders.
        let mut holders = HashMap::default();
        self.drafts.extract_if(.., is_ready).map(|draft| draft.complete(snapshot, forecaster, &mut holders)).collect()
    }
}

impl Draft {
    fn of_reading(
        (cause, site): (Cause, Site),
        usage: Usage,
        resource_user: ResourceUser,
        snapshot: &Snapshot,
    ) -> Self {
        let mount = snapshot.mounts.iter().find(|mount| matches!(&site, Site::Mount(id) if *id == mount.id)).cloned();
        let incident =
            Incident { usage: Some(usage), ..Incident::new(snapshot.time.wall, cause, resource_user, Source::Reading) };
        Self { incident, site, mount, at: snapshot.time.uptime }
    }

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
        let (scope, measure) = match self.site {
            Site::Process(process) => {
                incident.history = forecaster.process_history(process, resource);
                // A refusal by an unknown mount is filed under the process too, but its usage is the mount's.
                if let (Resource::OpenFds | Resource::Mappings, Some(usage)) = (resource, incident.usage) {
                    incident.holders =
                        vec![Holding { resource_user: incident.resource_user.clone(), amount: usage.used }];
                }
                return incident;
            }
            Site::Node => (Scope::Node, Some(Measure::Fds)),
            Site::Mount(id) => {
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
            incident.resource_user = forecaster.filler(mount, &limit, snapshot).unwrap_or_default();
        }
        incident
    }
}
