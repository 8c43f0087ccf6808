//! Which processes there are.

use std::io;
use std::time::Duration;

use rustix::fs::CWD;

use super::numbered_entries;
use crate::model::Pid;
use crate::probe::sys;

/// A restored process chooses its own pid, and so starts without a trace in the latest one.
const MAX_AGE: Duration = Duration::from_secs(10);
const MAX_PIDS_TRIED: Pid = 1024;

/// Every process that /proc lists, in order of pid.
pub fn pids() -> io::Result<Vec<Pid>> {
    numbered_entries(sys::open_folder(CWD, c"/proc")?)
}

/// The pid last given out in this namespace, which tells in one read whether anything has started.
pub fn latest_pid() -> Option<Pid> {
    let buffer = &mut [0; 128];
    let last_word = sys::words(sys::read_once(CWD, c"/proc/loadavg", buffer).ok()?).last()?;
    Some(sys::leading_number(last_word)? as Pid)
}

/// Spares most listings of /proc by trying only the pids that were given out since. It may name
/// processes that have ended. /proc must be of this process's own PID namespace.
#[derive(Default)]
pub struct PidList {
    pids: Vec<Pid>,
    listed_at: Duration,
    /// The latest pid at each of the last two reads. A process has its pid before it can be found.
    latest: [Option<Pid>; 2],
}

impl PidList {
    pub fn read(&mut self, now: Duration) -> io::Result<Vec<Pid>> {
        let latest = latest_pid();
        let new = self.latest[0].zip(latest).filter(|&(old, new)| (old..old + MAX_PIDS_TRIED).contains(&new));
        match new.filter(|_| now < self.listed_at + MAX_AGE) {
            Some((old, new)) => {
                // The id of a further thread has no process's clock.
                self.pids.extend((old + 1..=new).filter(|&pid| sys::process_cpu(pid).is_some()));
                self.pids.sort();
                self.pids.dedup();
            }
            None => (self.pids, self.listed_at) = (pids()?, now),
        }
        self.latest = [self.latest[1], latest];
        Ok(self.pids.clone())
    }
}
