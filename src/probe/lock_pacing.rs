//! Keeps a read of a process's mappings from slowing that process.
//!
//! The read holds the mmap lock, which the process's own `mmap` and `munmap` need. So the read is done in
//! short bursts, with gaps in which the process has the lock to itself.

use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use super::{namespaces, sys};
use crate::model::Pid;

/// Shorter than the scheduler's time slice, so that a reader that has just woken is not preempted
/// while it has the lock.
const BURST: Duration = Duration::from_micros(250);
/// Even a process that is blocked throughout each burst then keeps five sixths of its speed.
pub const PROC_GAP_PER_BURST: u32 = 5;
/// BPF needs fewer bursts, so it can leave longer gaps and still finish sooner.
pub const BPF_GAP_PER_BURST: u32 = 12;

pub struct LockPacer {
    pid: Pid,
    gap_per_burst: u32,
    /// The process's CPU time at the start. `None` once the process has run, or if its clock cannot be read.
    idle_cpu: Option<Duration>,
    burst_began: Instant,
}

impl LockPacer {
    pub fn new(pid: Pid, gap_per_burst: u32) -> Self {
        let idle_cpu = namespaces::proc_is_own().then(|| sys::process_cpu(pid)).flatten();
        Self { pid, gap_per_burst, idle_cpu, burst_began: Instant::now() }
    }

    /// Reads once from a file that holds the lock only during a read.
    pub fn read(&mut self, file: &mut File, buffer: &mut [u8]) -> io::Result<usize> {
        self.pause_if_due();
        file.read(buffer)
    }

    /// Pauses at the end of a burst, unless the process has not run since the read began.
    fn pause_if_due(&mut self) {
        let burst = self.burst_began.elapsed();
        if burst < BURST {
            return;
        }
        self.idle_cpu.take_if(|idle_cpu| sys::process_cpu(self.pid) != Some(*idle_cpu));
        if self.idle_cpu.is_none() {
            // Cap the gap: a much longer burst was mostly a wait for the CPU.
            std::thread::sleep(burst.min(BURST * 4) * self.gap_per_burst);
        }
        self.burst_began = Instant::now();
    }
}
