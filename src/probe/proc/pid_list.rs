//! Lists the pids of the live processes.

use std::io;
use std::time::Duration;

use rustix::fs::CWD;

use super::numbered_entries;
use crate::model::Pid;
use crate::probe::sys;

/// /proc is listed at least this often. A process restored from a checkpoint does not change the latest pid.
const MAX_LIST_AGE: Duration = Duration::from_secs(10);
/// If more pids than this were assigned since the last read, /proc is listed instead of trying each pid.
const MAX_PIDS_TRIED: Pid = 1024;

/// Every process that /proc lists, in order of pid.
pub fn pids() -> io::Result<Vec<Pid>> {
    numbered_entries(sys::open_folder(CWD, c"/proc")?)
}

/// The pid last assigned in this namespace. One read of it shows whether any process has started.
pub fn latest_pid() -> Option<Pid> {
    let buffer = &mut [0; 128];
    let last_word = sys::words(sys::read_once(CWD, c"/proc/loadavg", buffer).ok()?).last()?;
    Some(sys::leading_number(last_word)? as Pid)
}

/// Avoids most listings of /proc by trying only the pids assigned since the last read. The list may include
/// processes that have ended. /proc must belong to shmwarden's own PID namespace.
#[derive(Default)]
pub struct PidList {
    pids: Vec<Pid>,
    listed_at: Duration,
    /// The latest pid at each of the last two reads. A pid is assigned before its process is visible, so
    /// each pid is tried twice.
    latest: [Option<Pid>; 2],
}

impl PidList {
    pub fn read(&mut self, now: Duration) -> io::Result<Vec<Pid>> {
        let latest = latest_pid();
        let new = self.latest[0].zip(latest).filter(|&(old, new)| (old..old + MAX_PIDS_TRIED).contains(&new));
        match new.filter(|_| now < self.listed_at + MAX_LIST_AGE) {
            Some((old, new)) => {
                self.pids.extend((old + 1..=new).filter(|&pid| is_process(pid)));
                self.pids.sort();
                self.pids.dedup();
            }
            None => (self.pids, self.listed_at) = (pids()?, now),
        }
        self.latest = [self.latest[1], latest];
        Ok(self.pids.clone())
    }
}

/// False for a thread. Only a main thread's id has a process CPU clock, but the kernel also accepts the caller's own id.
pub fn is_process(pid: Pid) -> bool {
    sys::process_cpu(pid).is_some()
        && (pid != rustix::thread::gettid().as_raw_pid() as Pid || pid == std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_calling_thread_is_not_a_process() {
        let ids = || [std::process::id(), rustix::thread::gettid().as_raw_pid() as Pid];
        assert_eq!(std::thread::spawn(move || ids().map(is_process)).join().unwrap(), [true, false]);
    }
}
