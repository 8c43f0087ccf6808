//! Table tests: each row gives a log and some evidence, and the expected conclusion.

mod errors_page;
mod fixes;
mod health_check;
mod log_kinds;
mod ranking;
mod scoring;

use std::time::Duration;

use super::{Evidence, JobFacts, JobStatus, Log, ProcessUsage, TensorCounts, read_log};
use crate::model::{Device, HostFacts, Place, ProcessLimits, SharedUsage, ShmFile, Usage};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

const ANCDATA: &str = "RuntimeError: received 0 items of ancdata";
const BUS_ERROR: &str = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.";
const KILLED: &str = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.";
/// PyTorch 1.10 prints this for several causes.
const CANNOT_OPEN: &str = "RuntimeError: unable to open shared memory object </torch_7_16> in read-write mode";

/// Changes the evidence of one row.
type Change = fn(&mut Evidence);

fn log(text: &str) -> Log {
    read_log(text.as_bytes()).0
}

fn usage(used: u64, limit: u64) -> Option<Usage> {
    Some(Usage { used, limit })
}

/// A host with ample limits and an empty /dev/shm of 16 GiB, after `change`.
fn on_host(change: Change) -> Evidence {
    let host = HostFacts {
        place: Place::Shell,
        limits: ProcessLimits {
            fds: Some(65_536),
            fds_hard: Some(65_536),
            mappings: Some(65_530),
            address_space: None,
        },
        usage: SharedUsage {
            shm_bytes: usage(0, 16 * GIB),
            shm_inodes: usage(1, 1_000_000),
            node_memory: usage(GIB, 64 * GIB),
            ..SharedUsage::default()
        },
        shm_device: Some(Device(1)),
        ..HostFacts::default()
    };
    let mut evidence = Evidence { host, ..Evidence::default() };
    change(&mut evidence);
    evidence
}

/// Adds a watched job to the evidence. The job's peaks start as the host's usage.
fn watch(evidence: &mut Evidence, status: JobStatus) -> &mut JobFacts {
    let peaks = evidence.host.usage;
    evidence.job.insert(JobFacts { status, peaks, shm_bytes_of_others: Some(0), ..JobFacts::default() })
}

fn failed(evidence: &mut Evidence) -> &mut JobFacts {
    watch(evidence, JobStatus::Exited(1))
}

fn process(used: u64, limit: u64, all: u64, received: u64) -> Option<ProcessUsage> {
    let tensors = Some(TensorCounts { all, received });
    Some(ProcessUsage { usage: Usage { used, limit }, tensors, ..ProcessUsage::default() })
}

/// Adds the file that [`CANNOT_OPEN`] names, a minute old.
fn add_named_file(evidence: &mut Evidence) {
    let file = ShmFile { name: "torch_7_16".into(), age: Duration::from_secs(60), ..ShmFile::default() };
    evidence.files.present.push(file);
}
