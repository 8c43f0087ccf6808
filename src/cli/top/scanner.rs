//! Scans the node on its own thread, so that keys still work during a slow scan.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::Event;
use super::node_state::{LimitTrend, NodeState, TREND_LENGTH, process_usages};
use crate::agent::client;
use crate::analysis::Analysis;
use crate::analysis::verdicts::Verdict;
use crate::forecast::{Forecast, Forecaster, LimitStatus, Recent};
use crate::model::{HashMap, Process, ProcessId, Resource, Scope, Snapshot};
use crate::monitor::Monitor;
use crate::probe::{Pace, ProbeError};

/// The agent adds a value to its histories at most this often.
const AGENT_QUERY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Scanner {
    monitor: Monitor,
    latest: Option<Analysis>,
    forecaster: Forecaster,
    process_usage: HashMap<(ProcessId, Resource), Recent>,
    /// The agent has run for longer than `top`, so it has longer trends and can forecast slow leaks.
    from_agent: HashMap<(Resource, Scope), LimitTrend>,
}

impl Scanner {
    pub fn new(monitor: Monitor) -> Self {
        Self {
            monitor,
            latest: None,
            forecaster: Forecaster::default(),
            process_usage: HashMap::default(),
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
                (self.from_agent, agent_due) = (ask_agent().unwrap_or_default(), Instant::now() + AGENT_QUERY_INTERVAL);
            }
            let state = self.scan().map(|analysis| Box::new(self.node_state(analysis)));
            if events.send(Event::Scanned(state.map_err(|error| error.to_string()))).is_err() {
                return;
            }
            std::thread::sleep((next - Instant::now()).max(interval / 2));
        }
    }

    fn scan(&mut self) -> Result<Analysis, ProbeError> {
        let analysis = match self.latest.take() {
            Some(latest) => {
                let limits = self.monitor.read_limits(&latest, None)?;
                self.monitor.next_inventory(Pace::Changing)?.or(limits).unwrap_or(latest)
            }
            None => self.monitor.scan()?,
        };
        Ok(self.latest.insert(analysis).clone())
    }

    fn node_state(&mut self, analysis: Analysis) -> NodeState {
        let mut limits: HashMap<Scope, Vec<LimitTrend>> = HashMap::default();
        for status in self.forecaster.observe(&analysis.snapshot, &analysis.limits, &analysis.inventory.contents) {
            let history = self.forecaster.history(status.resource, &status.scope).unwrap_or_default();
            let mut limit = LimitTrend { trend: last_values(&history.used), status };
            if let Some(from_agent) = self.from_agent.get(&(limit.status.resource, limit.status.scope.clone())) {
                limit.fill_from_agent(from_agent);
            }
            limits.entry(limit.status.scope.clone()).or_default().push(limit);
        }
        limits.values_mut().for_each(|all| all.sort_by(|a, b| a.status.by_urgency(&b.status)));
        let mut orphan_bytes = HashMap::default();
        for (segment, _) in analysis.segments().filter(|(_, judgement)| judgement.verdict() == Verdict::Orphan) {
            *orphan_bytes.entry(segment.id.device).or_default() += segment.known_bytes();
        }
        NodeState { by_process: self.process_limits(&analysis.snapshot), limits, orphan_bytes, analysis }
    }

    fn process_limits(&mut self, snapshot: &Snapshot) -> HashMap<ProcessId, LimitTrend> {
        let forecasts: HashMap<_, Forecast> =
            self.forecaster.process_forecasts().map(|(id, resource, forecast)| ((id, resource), forecast)).collect();
        self.process_usage.retain(|(id, _), _| snapshot.process(*id).is_some());
        let limit = |process: &Arc<Process>| {
            let limit_statuses = process_usages(process, snapshot).into_iter().filter_map(|(resource, usage)| {
                let (key, usage) = ((process.id, resource), usage?);
                self.process_usage.entry(key).or_default().add(snapshot.time.uptime, usage);
                let (scope, forecast) = (Scope::Workload(process.workload.clone()), forecasts.get(&key).copied());
                Some(LimitStatus { resource, scope, usage, peak_ratio: usage.ratio(), forecast, culprit: None })
            });
            let status = limit_statuses.min_by(LimitStatus::by_urgency)?;
            let trend = last_values(&self.process_usage[&(process.id, status.resource)].history().used);
            Some((process.id, LimitTrend { status, trend }))
        };
        snapshot.processes.iter().filter_map(limit).collect()
    }
}

fn ask_agent() -> Option<HashMap<(Resource, Scope), LimitTrend>> {
    let histories = client::histories()?.into_iter();
    let mut trends: HashMap<_, _> =
        histories.map(|limit| ((limit.resource, limit.scope), last_values(&limit.history.used))).collect();
    let limit = |status: LimitStatus| {
        let key = (status.resource, status.scope.clone());
        let trend = trends.remove(&key).unwrap_or_default();
        (key, LimitTrend { status, trend })
    };
    Some(client::limit_statuses()?.into_iter().map(limit).collect())
}

fn last_values(values: &[u64]) -> Vec<u64> {
    values[values.len().saturating_sub(TREND_LENGTH)..].to_vec()
}
