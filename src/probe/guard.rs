//! Runs reads that can block for ever, so that one of them costs its own result and no other.
//!
//! Reading a process waits for locks that it may hold while it hangs on a dead file server, and
//! such a wait cannot be interrupted. So the reads run on a worker thread. A worker that gets stuck
//! is left behind, a new one takes the remaining jobs, and that key is not tried again until the
//! old worker has returned.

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

/// A worker is stuck after this many looks in a row find it asleep in the same job.
const LOOKS: u32 = 3;
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// Once one job has hung, many are likely to, and each would hold up the scan.
const LATER_LOOK: Duration = Duration::from_millis(10);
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

struct Batch<K, J, R> {
    state: Mutex<State<K, J, R>>,
    finished: Condvar,
}

struct State<K, J, R> {
    waiting: VecDeque<(K, J)>,
    running: Option<K>,
    results: Vec<(K, Option<R>)>,
    /// Raised to dismiss a stuck worker.
    shift: u32,
    /// Its thread id, and its folder in /proc, which may number it otherwise.
    worker: Option<(Pid, PathBuf)>,
    worker_cpu: Option<Duration>,
}

impl<K: Copy + Eq + Hash + Send + 'static> TimeoutRunner<K> {
    /// Does the jobs in order. The result is `None` for one that hung or could not be started.
    pub fn run<J: Send + 'static, R: Send + 'static>(
        &mut self,
        jobs: impl IntoIterator<Item = (K, J)>,
        work: impl Fn(J) -> R + Send + Sync + 'static,
    ) -> Vec<(K, Option<R>)> {
        self.stuck.retain(|_, worker| !worker.is_finished());
        let (skipped, waiting): (VecDeque<_>, _) = jobs.into_iter().partition(|(key, _)| self.stuck.contains_key(key));
        let results = skipped.into_iter().map(|(key, _)| (key, None)).collect();
        let state = State { waiting, running: None, results, shift: 0, worker: None, worker_cpu: None };
        let batch = Arc::new(Batch { state: Mutex::new(state), finished: Condvar::new() });
        let work = Arc::new(work);

        let mut state = batch.lock();
        while !state.waiting.is_empty() && self.stuck.len() < MAX_STUCK_WORKERS {
            let (worker_batch, work, shift) = (batch.clone(), work.clone(), state.shift);
            let builder = thread::Builder::new().name("read".into());
            let Ok(worker) = builder.spawn(move || worker_batch.work_through(shift, &*work)) else { break };
            state = batch.wait_for_worker(state, &worker);
            WORKERS_CPU.set(WORKERS_CPU.get() + state.worker_cpu.take().unwrap_or_default());
            if let Some(key) = state.running.take() {
                state.shift += 1;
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

impl<K: Copy, J, R> Batch<K, J, R> {
    fn lock(&self) -> MutexGuard<'_, State<K, J, R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work_through(&self, shift: u32, work: &impl Fn(J) -> R) {
        let mut state = self.lock();
        let folder = std::fs::read_link("/proc/thread-self").map(|folder| Path::new("/proc").join(folder));
        state.worker = folder.ok().map(|folder| (rustix::thread::gettid().as_raw_pid() as Pid, folder));
        while let Some((key, job)) = state.waiting.pop_front() {
            state.running = Some(key);
            drop(state);
            let result = work(job);
            state = self.lock();
            if state.shift != shift {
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
        mut state: MutexGuard<'a, State<K, J, R>>,
        worker: &JoinHandle<()>,
    ) -> MutexGuard<'a, State<K, J, R>> {
        let pause = if state.shift == 0 { FIRST_LOOK } else { LATER_LOOK };
        let (mut last_sleep, mut looks) = (None, 0);
        while state.worker_cpu.is_none() && !worker.is_finished() && looks < LOOKS {
            state = self.finished.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
            // A worker that is slow, or waiting for a CPU, is not stuck.
            let asleep = state.running.and(state.worker.as_ref()).and_then(cpu_if_asleep);
            let sleep = asleep.map(|cpu| (cpu, state.results.len()));
            looks = if sleep.is_some() && sleep == last_sleep { looks + 1 } else { 0 };
            last_sleep = sleep;
        }
        state
    }
}

fn cpu_if_asleep((thread, folder): &(Pid, PathBuf)) -> Option<Duration> {
    // With no way to tell, giving up on one job is better than waiting for ever.
    let is_running = Stat::read(rustix::fs::CWD, folder.join("stat")).is_ok_and(|stat| stat.state == b'R');
    (!is_running).then(|| sys::cpu_of_thread(*thread).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_hung_job_costs_only_its_own_result_until_it_returns() {
        let (release, released) = mpsc::channel::<()>();
        let released = Arc::new(Mutex::new(released));
        let (mut guard, tries) = (TimeoutRunner::default(), Arc::new(AtomicU32::new(0)));
        let mut run = || {
            let (released, tries) = (released.clone(), tries.clone());
            let mut results = guard.run((1..=3).map(|key| (key, key)), move |job| {
                if job == 2 {
                    tries.fetch_add(1, Ordering::SeqCst);
                    let _ = released.lock().unwrap().recv();
                }
                job * 10
            });
            results.sort();
            results
        };
        for _ in 0..2 {
            assert_eq!(run(), [(1, Some(10)), (2, None), (3, Some(30))]);
        }
        assert_eq!(tries.load(Ordering::SeqCst), 1, "a second worker was sent after the first");
        drop(release);
        assert!((0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            run()[1] == (2, Some(20))
        }));
    }

    #[test]
    fn a_job_that_pauses_often_is_not_taken_for_a_hung_one() {
        let pause_often = || (0..600).for_each(|_| thread::sleep(Duration::from_millis(1)));
        assert_eq!(TimeoutRunner::default().run_one((), pause_often), Some(()));
    }

    #[test]
    fn a_slow_job_is_waited_for() {
        let spin = || while sys::thread_cpu() < FIRST_LOOK * (LOOKS + 2) {};
        assert_eq!(TimeoutRunner::default().run_one((), spin), Some(()));
    }

    #[test]
    fn a_panic_costs_only_its_own_result() {
        let results = TimeoutRunner::default().run([(1, 0), (2, 5)], |divisor| 10 / divisor);
        assert_eq!(results, [(1, None), (2, Some(2))]);
    }
}
