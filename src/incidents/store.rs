//! The latest incidents, in memory, with a thread that copies them to disk. Whatever is wrong with
//! the disk, adding and reading never wait for it.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Incident, files};
use crate::text;

pub const KEEP: usize = 1000;
const WAIT_FOR_DISK: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    incidents: VecDeque<Arc<Incident>>,
    /// Both count from the agent's start.
    added: u64,
    saved: u64,
    /// Loading or writing.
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
    /// After a failure, writing is tried again every `retry`.
    pub fn open(folder: PathBuf, retry: Duration) -> Self {
        let store = Self(Arc::default());
        store.lock().busy = true;
        let writer = store.clone();
        let thread = std::thread::Builder::new().name("incidents".into());
        if let Err(error) = thread.spawn(move || writer.keep_saving(&folder, retry)) {
            tracing::warn!("incidents will not survive a restart: cannot start a thread: {error}");
        }
        store.settle();
        store
    }

    pub fn add(&self, incident: Incident) {
        let mut state = self.lock();
        if state.incidents.len() >= KEEP {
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

    /// Gives the disk a moment to catch up, at the start and before an exit.
    pub fn settle(&self) {
        let behind = |state: &mut State| state.busy || state.saved < state.added;
        drop(self.0.changed.wait_timeout_while(self.lock(), WAIT_FOR_DISK, behind));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_saving(&self, folder: &Path, retry: Duration) {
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
                Err(error) if !failing => tracing::warn!("{error}; incidents are kept in memory until that works"),
                _ => {}
            }
            failing = outcome.is_err();
            if failing {
                self.lock().errors += 1;
                std::thread::sleep(retry);
            }
        }
    }

    fn load(&self, folder: &Path) {
        let loaded = files::load(folder, KEEP);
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
        let room = KEEP - state.incidents.len();
        for incident in loaded.incidents.into_iter().rev().take(room) {
            state.incidents.push_front(Arc::new(incident));
        }
    }
}
