//! Reads the node on a thread of its own, so that keys are answered during a slow scan.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::Event;
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::verdicts::Verdict;
use crate::forecast::{Forecast, Forecaster, LimitStatus, Recent};
use crate::model::{Device, HashMap, Process, ProcessId, Resource, Scope, Snapshot, Usage};
use crate::monitor::Monitor;
use crate::probe::ProbeError;
use crate::text;

/// A trend line has no more characters than this.
pub const TREND_LENGTH: usize = 12;
/// A history gains a value no more often.
const AGENT_INTERVAL: Duration = Duration::from_secs(5);

/// All that one frame shows.
pub struct Board {
    pub analysis: Analysis,
    /// For each scope, the most urgent first.
    pub standings: HashMap<Scope, Vec<Standing>>,
    /// For each process, its descriptors or its mappings, whichever is more urgent.
    pub by_process: HashMap<ProcessId, Standing>,
    pub orphan_bytes: HashMap<Device, u64>,
}

/// A limit and its recent past.
pub struct Standing {
    pub limit_status: LimitStatus,
    /// Oldest first.
    pub trend: Vec<u64>,
}

impl Standing {
    fn complete_from(&mut self, agents: &Self) {
        // Seen from a container, the same name may be another mount.
        if agents.limit_status.usage.limit != self.limit_status.usage.limit {
            return;
        }
        if agents.trend.len() > self.trend.len() {
            self.trend.clone_from(&agents.trend);
        }
        if self.limit_status.forecast.is_none() && agents.limit_status.forecast.is_some() {
            (self.limit_status.forecast, self.limit_status.culprit) =
                (agents.limit_status.forecast, agents.limit_status.culprit.clone());
        }
    }
}

impl Board {
    pub fn snapshot(&self) -> &Snapshot {
        &self.analysis.snapshot
    }

    pub fn standings_of(&self, scope: &Scope) -> &[Standing] {
        self.standings.get(scope).map_or(&[], Vec::as_slice)
    }

    /// A limit of the whole node that is running out.
    pub fn node_warning(&self) -> Option<String> {
        let limit_status = &self.standings_of(&Scope::Node).first()?.limit_status;
        let left = text::duration(limit_status.forecast?.time_left());
        Some(format!("{} full in {left}", super::pages::resource_name(limit_status.resource)))
    }
}

pub struct Feed {
    monitor: Monitor,
    latest: Option<Analysis>,
    forecaster: Forecaster,
    processes: HashMap<(ProcessId, Resource), Recent>,
    /// An agent has watched for longer, so it knows of slow leaks, and of the time before `top` started.
    from_agent: HashMap<(Resource, Scope), Standing>,
}

impl Feed {
    pub fn new(monitor: Monitor) -> Self {
        Self {
            monitor,
            latest: None,
            forecaster: Forecaster::default(),
            processes: HashMap::default(),
            from_agent: HashMap::default(),
        }
    }

    pub fn run(mut self, interval: Duration, events: &Sender<Event>) {
        if let Ok(Some(history)) = client::object_history() {
            self.monitor.analyser.history = history.into();
        }
        let mut agent_due = Instant::now();
        loop {
            let next = Instant::now() + interval;
            if Instant::now() >= agent_due {
                (self.from_agent, agent_due) = (ask_agent().unwrap_or_default(), Instant::now() + AGENT_INTERVAL);
            }
            let board = self.read().map(|analysis| Box::new(self.board(analysis)));
            if events.send(Event::Read(board.map_err(|error| error.to_string()))).is_err() {
                return;
            }
            std::thread::sleep((next - Instant::now()).max(interval / 2));
        }
    }

    fn read(&mut self) -> Result<Analysis, ProbeError> {
        let analysis = match self.latest.take() {
            Some(latest) => {
                let limits = self.monitor.read_limits(&latest)?;
                self.monitor.next_inventory()?.unwrap_or(limits)
            }
            None => self.monitor.scan()?,
        };
        Ok(self.latest.insert(analysis).clone())
    }

    fn board(&mut self, analysis: Analysis) -> Board {
        let mut standings: HashMap<Scope, Vec<Standing>> = HashMap::default();
        for limit_status in self.forecaster.observe(&analysis.snapshot, &analysis.limits) {
            let history = self.forecaster.history(limit_status.resource, &limit_status.scope).unwrap_or_default();
            let mut standing = Standing { trend: latest(&history.used), limit_status };
            if let Some(agents) =
                self.from_agent.get(&(standing.limit_status.resource, standing.limit_status.scope.clone()))
            {
                standing.complete_from(agents);
            }
            standings.entry(standing.limit_status.scope.clone()).or_default().push(standing);
        }
        standings.values_mut().for_each(|all| all.sort_by(|a, b| a.limit_status.by_urgency(&b.limit_status)));
        let mut orphan_bytes = HashMap::default();
        for (segment, _) in analysis.segments().filter(|(_, judgement)| judgement.verdict() == Verdict::Orphan) {
            *orphan_bytes.entry(segment.id.device).or_default() += segment.known_bytes();
        }
        Board { by_process: self.follow_processes(&analysis.snapshot), standings, orphan_bytes, analysis }
    }

    fn follow_processes(&mut self, snapshot: &Snapshot) -> HashMap<ProcessId, Standing> {
        let forecasts: HashMap<_, Forecast> =
            self.forecaster.process_forecasts().map(|(id, resource, forecast)| ((id, resource), forecast)).collect();
        self.processes.retain(|(id, _), _| snapshot.process(*id).is_some());
        let standing = |process: &Arc<Process>| {
            let usages: [(Resource, Option<Usage>); 2] = [
                (Resource::OpenFds, process.fd_usage()),
                (Resource::Mappings, process.mapping_usage(snapshot.node.max_map_count)),
            ];
            let limit_statuses = usages.into_iter().filter_map(|(resource, usage)| {
                let (key, usage) = ((process.id, resource), usage?);
                self.processes.entry(key).or_default().add(snapshot.time.uptime, usage);
                let (scope, forecast) = (Scope::Workload(process.workload.clone()), forecasts.get(&key).copied());
                Some(LimitStatus { resource, scope, usage, peak_ratio: usage.ratio(), forecast, culprit: None })
            });
            let limit_status = limit_statuses.min_by(LimitStatus::by_urgency)?;
            let trend = latest(&self.processes[&(process.id, limit_status.resource)].history().used);
            Some((process.id, Standing { limit_status, trend }))
        };
        snapshot.processes.iter().filter_map(standing).collect()
    }
}

fn ask_agent() -> Option<HashMap<(Resource, Scope), Standing>> {
    let histories = client::histories()?.into_iter();
    let mut trends: HashMap<_, _> =
        histories.map(|one| ((one.resource, one.scope), latest(&one.history.used))).collect();
    let standing = |limit_status: LimitStatus| {
        let key = (limit_status.resource, limit_status.scope.clone());
        let trend = trends.remove(&key).unwrap_or_default();
        (key, Standing { limit_status, trend })
    };
    Some(client::limit_statuses()?.into_iter().map(standing).collect())
}

fn latest(values: &[u64]) -> Vec<u64> {
    values[values.len().saturating_sub(TREND_LENGTH)..].to_vec()
}
