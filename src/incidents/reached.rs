//! Incidents at every limit but memory's: mounts, descriptors, mappings and address space.

use std::sync::Arc;
use std::time::Duration;

use super::gauge::{Brink, Gauge};
use super::{Holding, Incident, MOST_HOLDERS, Source};
use crate::forecast::{Forecaster, Measure, Outlook, Party, resource_of};
use crate::model::{Cause, HashMap, Limit, LimitHit, Mount, ProcessId, Resource, Scope, Snapshot};

/// A mount that filled in a second is put on record once the inventory shows by whom, or after this.
const WAIT_FOR_INVENTORY: Duration = Duration::from_secs(7);
const KEPT_AFTER_END: Duration = Duration::from_secs(15);
/// A process's limit is followed from this ratio up.
const WATCHED_RATIO: f64 = 0.1;
/// Receiving one tensor takes a few descriptors or mappings for an instant.
const PROCESS_SLACK: u64 = 8;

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
    mount: Option<Mount>,
    at: Duration,
}

#[derive(Default)]
pub struct Reached {
    gauges: HashMap<(Cause, Site), Gauge>,
    drafts: Vec<Draft>,
}

impl Reached {
    pub fn refused(&mut self, hit: &LimitHit, party: Party, snapshot: &Snapshot) {
        let now = snapshot.time.uptime;
        let mount = hit.device.and_then(|device| snapshot.mount(device));
        let (site, read) = match (hit.cause, mount) {
            (Cause::ShmFull, Some(mount)) => (Site::Mount(mount.id.clone()), mount.bytes),
            (Cause::ShmInodes, Some(mount)) => (Site::Mount(mount.id.clone()), mount.inodes),
            (Cause::SystemFdLimit, _) => (Site::Node, snapshot.node.fds),
            _ => (Site::Process(hit.process), None),
        };
        let key = (hit.cause, site);
        if key.1 != Site::Process(hit.process) || snapshot.process(hit.process).is_some() {
            self.gauges.entry(key.clone()).or_default().seen = now;
        }
        let incident =
            Incident { usage: hit.usage.or(read), ..Incident::new(hit.time.wall, hit.cause, party, Source::Hook) };
        if !self.gauges.get_mut(&key).is_some_and(|gauge| gauge.refused(now, hit.process)) {
            self.drafts.push(Draft { incident, site: key.1, mount: mount.cloned(), at: hit.time.uptime });
        } else if let Some(draft) = self.drafts.iter_mut().find(|draft| {
            (draft.incident.cause, &draft.site) == (key.0, &key.1) && draft.incident.source != Source::Hook
        }) {
            draft.incident = incident;
        }
    }

    pub fn read(&mut self, snapshot: &Snapshot, outlooks: &[Outlook], forecaster: &Forecaster) {
        let now = snapshot.time.uptime;
        for outlook in outlooks {
            let (cause, site) = match (outlook.resource, &outlook.scope) {
                (Resource::ShmBytes, Scope::Mount(id)) => (Cause::ShmFull, Site::Mount(id.clone())),
                (Resource::ShmInodes, Scope::Mount(id)) => (Cause::ShmInodes, Site::Mount(id.clone())),
                (Resource::SystemFds, _) => (Cause::SystemFdLimit, Site::Node),
                _ => continue,
            };
            let (usage, culprit) = (outlook.usage, outlook.culprit.as_ref());
            let brink = |party| {
                let mount = snapshot.mounts.iter().find(|mount| matches!(&site, Site::Mount(id) if *id == mount.id));
                Brink { time: snapshot.time, usage, party, foreseen: outlook.forecast.is_some(), mount: mount.cloned() }
            };
            let gauge = self.gauges.entry((cause, site.clone())).or_default();
            if gauge.read(now, usage, culprit.and_then(|culprit| culprit.process)) {
                // Whoever merely has most need not be who filled it, which is found out later.
                let party = culprit.filter(|_| outlook.forecast.is_some() || site == Site::Node).cloned();
                self.draft(cause, site.clone(), brink(party.unwrap_or_default()), Source::Reading);
            } else if let Some(party) = culprit.filter(|_| gauge.is_at_the_brink(usage, 0, outlook.forecast)) {
                gauge.stand_at(brink(party.clone()));
            }
        }
        self.read_processes(snapshot, forecaster);

        let has_ended = |id| snapshot.process(id).is_none();
        let fallen =
            self.gauges.iter_mut().filter_map(|(key, gauge)| Some((key.clone(), gauge.fallen(now, has_ended)?)));
        for ((cause, site), brink) in fallen.collect::<Vec<_>>() {
            self.draft(cause, site, brink, Source::Inferred);
        }
        self.gauges.retain(|_, gauge| now < gauge.seen + KEPT_AFTER_END);
    }

    fn read_processes(&mut self, snapshot: &Snapshot, forecaster: &Forecaster) {
        let forecasts: HashMap<_, _> =
            forecaster.process_forecasts().map(|(id, resource, forecast)| ((id, resource), forecast)).collect();
        for process in &snapshot.processes {
            let usages = [
                (Cause::FdLimit, process.fd_usage()),
                (Cause::MapCount, process.mapping_usage(snapshot.node.max_map_count)),
            ];
            for (cause, usage) in usages {
                let Some(usage) = usage.filter(|usage| usage.ratio() >= WATCHED_RATIO) else { continue };
                let forecast = resource_of(cause).and_then(|resource| forecasts.get(&(process.id, resource)).copied());
                let brink = || Brink {
                    time: snapshot.time,
                    usage,
                    party: Party::of_process(process, snapshot),
                    foreseen: forecast.is_some(),
                    mount: None,
                };
                let gauge = self.gauges.entry((cause, Site::Process(process.id))).or_default();
                if gauge.read(snapshot.time.uptime, usage, Some(process.id)) {
                    self.draft(cause, Site::Process(process.id), brink(), Source::Reading);
                } else if gauge.is_at_the_brink(usage, PROCESS_SLACK.min(usage.limit / 32), forecast) {
                    gauge.stand_at(brink());
                }
            }
        }
    }

    fn draft(&mut self, cause: Cause, site: Site, event: Brink, source: Source) {
        let incident =
            Incident { usage: Some(event.usage), ..Incident::new(event.time.wall, cause, event.party, source) };
        self.drafts.push(Draft { incident, site, mount: event.mount, at: event.time.uptime });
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
    fn complete(
        self,
        snapshot: &Snapshot,
        forecaster: &Forecaster,
        holders: &mut HashMap<Measure, Vec<Holding>>,
    ) -> Incident {
        let mut incident = self.incident;
        let Some(resource) = resource_of(incident.cause) else { return incident };
        let (scope, measure) = match self.site {
            Site::Node => (Scope::Node, Some(Measure::Fds)),
            Site::Mount(id) => {
                incident.mount = Some(id.clone());
                (Scope::Mount(id), self.mount.as_ref().map(|mount| Measure::of_mount(mount.device, resource)))
            }
            Site::Process(_) => match &incident.party.workload {
                Some(workload) => (Scope::Workload(workload.clone()), None),
                None => return incident,
            },
        };
        incident.history = forecaster.history(resource, &scope);
        if let Some(measure) = measure {
            let largest = || {
                let largest = forecaster.holders(measure, snapshot).into_iter().take(MOST_HOLDERS);
                largest.map(|(party, amount)| Holding { party, amount }).collect()
            };
            incident.holders = holders.entry(measure).or_insert_with(largest).clone();
        } else if let Some(usage) =
            incident.usage.filter(|_| !matches!(resource, Resource::ShmBytes | Resource::ShmInodes))
        {
            incident.holders = vec![Holding { party: incident.party.clone(), amount: usage.used }];
        }
        if let (Some(mount), Some(usage)) = (&self.mount, incident.usage)
            && incident.party == Party::default()
        {
            let limit = Limit { resource, scope, usage, process: None };
            incident.party = forecaster.filler(mount, &limit, snapshot).unwrap_or_default();
        }
        incident
    }
}
