//! Runs reads that can block for ever, so that a hung read loses only its own result.
//!
//! Reading a process needs locks that the process may hold while it hangs on a dead file server, and that
//! wait cannot be interrupted. So the reads run on a worker thread. A stuck worker is abandoned, and a new
//! worker does the remaining reads. The stuck read's key is skipped until the old worker returns.

use std::cell::Cell;
use std::collections::VecDeque;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::proc::Stat;
use super::sys;
use crate::model::{HashMap, Pid};

/// A worker is stuck if this many checks in a row find it asleep in the same read, with no more CPU time.
const STUCK_AFTER_CHECKS: u32 = 3;
/// Far longer than a read sleeps unless it hangs.
const FIRST_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// After one read has hung, many others probably will, and each would delay the scan.
const LATER_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// A stuck worker keeps its thread, perhaps for ever.
const MAX_STUCK_WORKERS: usize = 512;

thread_local! {
    static WORKERS_CPU: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The CPU time of this thread and of the workers that it has waited for.
pub fn cpu_spent() -> Duration {
    sys::thread_cpu() + WORKERS_CPU.get()
}

pub struct TimeoutRunner<K> {
    stuck: HashMap<K, JoinHandle<()>>,
}

impl<K> Default for TimeoutRunner<K> {
    fn default() -> Self {
        Self { stuck: HashMap::default() }
    }
}

struct Batch<K, I, R> {
    state: Mutex<State<K, I, R>>,
    finished: Condvar,
}

struct State<K, I, R> {
    waiting: VecDeque<(K, I)>,
    running: Option<K>,
    results: Vec<(K, Option<R>)>,
    /// Incremented when a worker is abandoned, so that the worker stops if it ever wakes.
    generation: u32,
    /// The worker's thread id and its folder in /proc. The numbers differ if /proc is of another PID namespace.
    worker: Option<(Pid, PathBuf)>,
    worker_cpu: Option<Duration>,
}

impl<K: Copy + Eq + Hash + Send + 'static> TimeoutRunner<K> {
    /// Calls `work` on each input in order. The result is `None` if the call hung or could not be started.
    pub fn run<I: Send + 'static, R: Send + 'static>(
        &mut self,
        inputs: impl IntoIterator<Item = (K, I)>,
        work: impl Fn(I) -> R + Send + Sync + 'static,
    ) -> Vec<(K, Option<R>)> {
        self.stuck.retain(|_, worker| !worker.is_finished());
        let (skipped, waiting): (VecDeque<_>, _) =
            inputs.into_iter().partition(|(key, _)| self.stuck.contains_key(key));
        let results = skipped.into_iter().map(|(key, _)| (key, None)).collect();
        let state = State { waiting, running: None, results, generation: 0, worker: None, worker_cpu: None };
        let batch = Arc::new(Batch { state: Mutex::new(state), finished: Condvar::new() });
        let work = Arc::new(work);

        let mut state = batch.lock();
        while !state.waiting.is_empty() && self.stuck.len() < MAX_STUCK_WORKERS {
            let (worker_batch, work, generation) = (batch.clone(), work.clone(), state.generation);
            let builder = thread::Builder::new().name("read".into());
            let Ok(worker) = builder.spawn(move || worker_batch.work_through(generation, &*work)) else { break };
            state = batch.wait_for_worker(state, &worker);
            WORKERS_CPU.set(WORKERS_CPU.get() + state.worker_cpu.take().unwrap_or_default());
            if let Some(key) = state.running.take() {
                state.generation += 1;
                state.results.push((key, None));
                self.stuck.insert(key, worker);
            }
        }
        let mut results = std::mem::take(&mut state.results);
        results.extend(state.waiting.drain(..).map(|(key, _)| (key, None)));
        results
    }

    pub fn run_one<R: Send + 'static>(&mut self, key: K, work: impl FnOnce() -> R + Send + 'static) -> Option<R> {
        self.run([(key, work)], |work| work()).pop()?.1
    }
}

impl<K: Copy, I, R> Batch<K, I, R> {
    fn lock(&self) -> MutexGuard<'_, State<K, I, R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work_through(&self, generation: u32, work: &impl Fn(I) -> R) {
        let mut state = self.lock();
        let folder = std::fs::read_link("/proc/thread-self").map(|folder| Path::new("/proc").join(folder));
        state.worker = folder.ok().map(|folder| (rustix::thread::gettid().as_raw_pid() as Pid, folder));
        while let Some((key, input)) = state.waiting.pop_front() {
            state.running = Some(key);
            drop(state);
            let result = work(input);
            state = self.lock();
            if state.generation != generation {
                return;
            }
            state.running = None;
            state.results.push((key, Some(result)));
        }
        state.worker_cpu = Some(sys::thread_cpu());
        self.finished.notify_one();
    }

    /// Returns when the worker has finished, got stuck or panicked.
    fn wait_for_worker<'a>(
        &self,
        mut state: MutexGuard<'a, State<K, I, R>>,
        worker: &JoinHandle<()>,
    ) -> MutexGuard<'a, State<K, I, R>> {
        let pause = if state.generation == 0 { FIRST_CHECK_INTERVAL } else { LATER_CHECK_INTERVAL };
        let (mut last_sleep, mut checks) = (None, 0);
        while state.worker_cpu.is_none() && !worker.is_finished() && checks < STUCK_AFTER_CHECKS {
            state = self.finished.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
            // A worker that is slow, or waiting for a CPU, is not stuck.
            let asleep = state.running.and(state.worker.as_ref()).and_then(cpu_if_asleep);
            let sleep = asleep.map(|cpu| (cpu, state.results.len()));
            checks = if sleep.is_some() && sleep == last_sleep { checks + 1 } else { 0 };
            last_sleep = sleep;
        }
        state
    }
}

fn cpu_if_asleep((thread, folder): &(Pid, PathBuf)) -> Option<Duration> {
    // An unreadable state counts as asleep: losing one result is better than waiting for ever.
    let is_running = Stat::read(rustix::fs::CWD, folder.join("stat")).is_ok_and(|stat| stat.state == b'R');
    (!is_running).then(|| sys::cpu_of_thread(*thread).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_hung_read_loses_only_its_own_result_until_it_returns() {
        let (release, released) = mpsc::channel::<()>();
        let released = Arc::new(Mutex::new(released));
        let (mut runner, tries) = (TimeoutRunner::default(), Arc::new(AtomicU32::new(0)));
        let mut run = || {
            let (released, tries) = (released.clone(), tries.clone());
            let mut results = runner.run((1..=3).map(|key| (key, key)), move |input| {
                if input == 2 {
                    tries.fetch_add(1, Ordering::SeqCst);
                    let _ = released.lock().unwrap().recv();
                }
                input * 10
            });
            results.sort();
            results
        };
        for _ in 0..2 {
            assert_eq!(run(), [(1, Some(10)), (2, None), (3, Some(30))]);
        }
        assert_eq!(tries.load(Ordering::SeqCst), 1, "the hung read was started a second time");
        drop(release);
        assert!((0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            run()[1] == (2, Some(20))
        }));
    }

    #[test]
    fn a_read_that_pauses_often_does_not_count_as_hung() {
        let pause_often = || (0..600).for_each(|_| thread::sleep(Duration::from_millis(1)));
        assert_eq!(TimeoutRunner::default().run_one((), pause_often), Some(()));
    }

    #[test]
    fn a_slow_read_is_waited_for() {
        let spin = || while sys::thread_cpu() < FIRST_CHECK_INTERVAL * (STUCK_AFTER_CHECKS + 2) {};
        assert_eq!(TimeoutRunner::default().run_one((), spin), Some(()));
    }

    #[test]
    fn a_panic_loses_only_its_own_result() {
        let results = TimeoutRunner::default().run([(1, 0), (2, 5)], |divisor| 10 / divisor);
        assert_eq!(results, [(1, None), (2, Some(2))]);
    }
}
