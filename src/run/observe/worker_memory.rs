//! Follows the private memory of one worker. The workers of a loader all behave alike.

use std::time::{Duration, Instant};

use super::budget::Budget;
use super::rise::RiseTracker;
use super::tree::ProcessTree;
use crate::diagnosis::{SteadyRise, WorkerMemory};
use crate::model::ProcessId;
use crate::probe::proc::{PageSample, ProcessFolder};

const INTERVAL: Duration = Duration::from_millis(250);
const MIN_STEP_BYTES: u64 = 4 << 20;
/// Above what a healthy worker gains as Python's garbage collector touches the imported modules.
const MIN_GAIN_BYTES: u64 = 96 << 20;
/// A worker's batches come and go, so only the lowest of this many readings counts.
const READINGS: usize = 3;

pub struct WorkerMemoryWatch {
    worker: Option<Worker>,
    /// The largest growth among the workers that have ended.
    past: Option<WorkerMemory>,
    due: Instant,
    budget: Budget,
}

struct Worker {
    id: ProcessId,
    pages: PageSample,
    /// The time, the shared bytes and the private bytes of the first reading.
    first: Option<(Instant, u64, u64)>,
    read_at: Instant,
    latest_anonymous: [u64; READINGS],
    /// The private memory if only copies counted, and if only new allocations did.
    by_copies: RiseTracker,
    by_allocations: RiseTracker,
}

impl WorkerMemoryWatch {
    pub fn new() -> Self {
        Self { worker: None, past: None, due: Instant::now(), budget: Budget::new(0.003, Duration::from_millis(200)) }
    }

    pub fn tick(&mut self, tree: &ProcessTree) {
        if Instant::now() < self.due || !self.budget.has_credit() {
            return;
        }
        self.due = Instant::now() + INTERVAL;
        self.worker = self.worker.take().or_else(|| tree.newest_worker().map(Worker::new));
        // A process stops being a worker when it executes a program, or starts workers of its own.
        if self
            .worker
            .as_mut()
            .is_some_and(|worker| !tree.is_worker(worker.id) || self.budget.spend(|| worker.read()).is_none())
        {
            (self.past, self.worker) = (self.growth(), None);
        }
    }

    pub fn growth(&self) -> Option<WorkerMemory> {
        let current = self.worker.as_ref().and_then(Worker::growth);
        current.into_iter().chain(self.past).max_by_key(|memory| memory.bytes.to)
    }
}

impl Worker {
    fn new(id: ProcessId) -> Self {
        let (by_copies, by_allocations, pages, latest_anonymous) = Default::default();
        Self { id, pages, first: None, read_at: Instant::now(), latest_anonymous, by_copies, by_allocations }
    }

    fn read(&mut self) -> Option<()> {
        let folder = ProcessFolder::open_exactly(self.id).ok()?;
        let shared = self.pages.shared_anonymous_bytes(&folder).ok()?;
        // A process that is exiting has no memory left, which is not a copy of everything.
        let (anonymous, now) = (ProcessFolder::open_exactly(self.id).ok()?.anonymous_bytes()?, Instant::now());
        if self.first.is_none() {
            self.latest_anonymous = [anonymous; READINGS];
        }
        let first_private = anonymous.saturating_sub(shared).max(MIN_STEP_BYTES);
        let (_, first_shared, first_private) = *self.first.get_or_insert((now, shared, first_private));
        self.read_at = now;
        self.latest_anonymous.rotate_left(1);
        self.latest_anonymous[0] = anonymous;
        let allocated = self.latest_anonymous.iter().min()?.saturating_sub(first_shared).max(first_private);
        self.by_copies.record(first_private + first_shared.saturating_sub(shared), MIN_STEP_BYTES, now);
        self.by_allocations.record(allocated, MIN_STEP_BYTES, now);
        Some(())
    }

    fn growth(&self) -> Option<WorkerMemory> {
        let (began, ..) = self.first?;
        let is_large = |(rise, _): &(SteadyRise, Instant)| rise.to - rise.from >= MIN_GAIN_BYTES;
        // An allocator's heap grows at first too, so allocations count only if they went on to the last quarter.
        let went_on = |(_, ended): &(SteadyRise, Instant)| self.read_at - *ended <= (self.read_at - began) / 4;
        let memory = |is_copy_of_parent| move |(bytes, _)| WorkerMemory { pid: self.id.pid, bytes, is_copy_of_parent };
        let copies = self.by_copies.highest.filter(is_large).map(memory(true));
        copies.or(self.by_allocations.highest.filter(is_large).filter(went_on).map(memory(false)))
    }
}
