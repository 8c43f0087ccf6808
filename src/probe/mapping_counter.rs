//! Counts the mappings of each process whose count is out of date, on a separate thread and within a CPU budget.
//! `mapping_counts.rs` decides which counts are out of date.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::mapping_counts::MappingCount;
use super::node_reader::NodeReader;
use super::pacing::CpuBudget;
use super::proc::ProcessFolder;
use super::{lock, sys};
use crate::model::{HashSet, ProcessId};

/// The CPU time that counting may use each second, however many processes start or grow.
const CPU_PER_TICK: Duration = Duration::from_millis(30);
/// How long `recount` waits for the counting thread. After this time the thread starts no new count. A count in
/// progress finishes in the background, so that it does not delay reading the other limits.
const WAIT_PER_TICK: Duration = Duration::from_millis(300);
/// Each unfinished count keeps a thread, for ever if its process hangs.
const MAX_UNFINISHED: usize = 512;

pub struct MappingCounter {
    unfinished: Arc<Mutex<HashSet<ProcessId>>>,
    results: (Sender<MappingCount>, Receiver<MappingCount>),
}

impl MappingCounter {
    pub fn new() -> Self {
        Self { unfinished: Arc::default(), results: mpsc::channel() }
    }

    /// Starts the counts that are due, waits up to `WAIT_PER_TICK`, and records every count that has finished.
    /// Returns the CPU time of those counts.
    pub fn recount(&self, node: &Mutex<NodeReader>) -> Duration {
        let due = self.due(&lock(node));
        if !due.is_empty() && lock(&self.unfinished).len() < MAX_UNFINISHED {
            let (unfinished, results) = (self.unfinished.clone(), self.results.0.clone());
            let (finished, wait) = mpsc::channel::<()>();
            let _ = std::thread::Builder::new().name("count".into()).spawn(move || {
                count_in_turn(due, &unfinished, &results);
                drop(finished);
            });
            let _ = wait.recv_timeout(WAIT_PER_TICK);
        }
        let processes = &mut lock(node).processes;
        self.results.1.try_iter().inspect(|&count| processes.record_mapping_count(count)).map(|count| count.cost).sum()
    }

    /// A `MappingCount` with no count yet for each process that needs one, the most urgent first.
    fn due(&self, node: &NodeReader) -> Vec<MappingCount> {
        let (now, unfinished) = (sys::now().uptime, lock(&self.unfinished));
        let ranked = node.processes.tracked.iter().filter(|tracked| !tracked.is_from_bpf()).filter_map(|tracked| {
            let rank = tracked.counts.recount_rank(
                &tracked.process,
                tracked.cpu,
                node.node.max_map_count.unwrap_or(u64::MAX),
                now,
            )?;
            Some((rank, tracked.mapping_count(None, Duration::ZERO, now)))
        });
        let mut due: Vec<_> = ranked.filter(|(_, count)| !unfinished.contains(&count.id)).collect();
        due.sort_by_key(|&(rank, _)| rank);
        due.into_iter().map(|(_, count)| count).collect()
    }
}

fn count_in_turn(due: Vec<MappingCount>, unfinished: &Mutex<HashSet<ProcessId>>, results: &Sender<MappingCount>) {
    let (budget, began) = (CpuBudget::new(CPU_PER_TICK), Instant::now());
    for before in due.into_iter().take_while(|_| began.elapsed() < WAIT_PER_TICK) {
        lock(unfinished).insert(before.id);
        let counted = budget.spend(false, || ProcessFolder::open_exactly(before.id)?.count_mappings());
        // After any other error, such as EMFILE, the last count stays and the process is still due.
        let is_final =
            |error: &std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied || sys::is_gone(error);
        if let Some((count, cost)) = counted.filter(|(count, _)| count.as_ref().err().is_none_or(is_final)) {
            let _ = results.send(MappingCount { count: count.ok(), cost, ..before });
        }
        lock(unfinished).remove(&before.id);
    }
}
