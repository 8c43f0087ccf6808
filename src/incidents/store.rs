//! Keeps the latest incidents in memory, with a thread that writes them to disk. Adding and reading
//! incidents never wait for the disk.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::files;
use super::record::Incident;
use crate::text;

/// The most incidents that the agent keeps, to bound its memory.
pub const MAX_KEPT_INCIDENTS: usize = 1000;
/// A hung disk delays the agent's start and exit by no more than this.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    incidents: VecDeque<Arc<Incident>>,
    /// `added` and `saved` count incidents since the agent started.
    added: u64,
    saved: u64,
    /// The thread is loading or writing.
    busy: bool,
    errors: u64,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone)]
pub struct Store(Arc<Shared>);

impl Store {
    /// Loads the stored incidents. A failed write is tried again after `retry_interval`.
    pub fn open(folder: PathBuf, retry_interval: Duration) -> Self {
        let store = Self(Arc::default());
        store.lock().busy = true;
        let writer = store.clone();
        let thread = std::thread::Builder::new().name("incidents".into());
        if let Err(error) = thread.spawn(move || writer.load_and_save(&folder, retry_interval)) {
            tracing::warn!("incidents will not survive a restart: cannot start a thread: {error}");
        }
        store.settle();
        store
    }

    pub fn add(&self, incident: Incident) {
        let mut state = self.lock();
        if state.incidents.len() >= MAX_KEPT_INCIDENTS {
            state.incidents.pop_front();
        }
        state.incidents.push_back(Arc::new(incident));
        state.added += 1;
        self.0.changed.notify_all();
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Incident>> {
        self.lock().incidents.iter().cloned().collect()
    }

    /// How often reading or writing the files has failed.
    pub fn errors(&self) -> u64 {
        self.lock().errors
    }

    /// Waits until the incidents are loaded and saved, for at most [`DISK_TIMEOUT`].
    pub fn settle(&self) {
        let behind = |state: &mut State| state.busy || state.saved < state.added;
        drop(self.0.changed.wait_timeout_while(self.lock(), DISK_TIMEOUT, behind));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn load_and_save(&self, folder: &Path, retry_interval: Duration) {
        self.load(folder);
        let mut failing = false;
        loop {
            let mut state = self.lock();
            state.busy = false;
            self.0.changed.notify_all();
            let waited = self.0.changed.wait_while(state, |state| state.saved == state.added);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let unsaved = (state.added - state.saved).min(state.incidents.len() as u64);
            (state.saved, state.busy) = (state.added - unsaved, true);
            let batch: Vec<_> = state.incidents.range(state.incidents.len() - unsaved as usize..).cloned().collect();
            drop(state);
            let outcome = files::append(folder, batch.iter().map(Arc::as_ref), || self.lock().saved += 1);
            match &outcome {
                Ok(()) if failing => tracing::info!("incidents are saved to disk again"),
                Err(error) if !failing => {
                    tracing::warn!("{error}; incidents are kept in memory until a write succeeds")
                }
                _ => {}
            }
            failing = outcome.is_err();
            if failing {
                self.lock().errors += 1;
                std::thread::sleep(retry_interval);
            }
        }
    }

    fn load(&self, folder: &Path) {
        let loaded = files::load(folder, MAX_KEPT_INCIDENTS);
        for error in &loaded.errors {
            tracing::warn!("{error}; earlier incidents are missing");
        }
        if loaded.damaged > 0 {
            tracing::warn!(
                "skipped {} among the incidents in {}",
                text::counted(loaded.damaged, "damaged line"),
                folder.display()
            );
        }
        let mut state = self.lock();
        state.errors += loaded.errors.len() as u64;
        let free_slots = MAX_KEPT_INCIDENTS - state.incidents.len();
        for incident in loaded.incidents.into_iter().rev().take(free_slots) {
            state.incidents.push_front(Arc::new(incident));
        }
    }
}
