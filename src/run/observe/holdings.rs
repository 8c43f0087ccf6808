//! Counts the tensors and the bytes that one process holds in shared memory.

use std::io;

use crate::diagnosis::TensorCounts;
use crate::model::{Device, HashMap, Pid};
use crate::probe::proc::{ProcessFolder, maps};
use crate::probe::sys;

fn count_tensor(tensors: &mut TensorCounts, path: &[u8], own_pid: Pid) {
    if let Some(creator) = path.strip_prefix(b"/dev/shm/torch_").and_then(sys::leading_number) {
        tensors.add(creator != u64::from(own_pid));
    }
}

/// The segments that the job holds in one mount. Each segment counts once.
pub struct HeldSegments {
    device: Device,
    bytes_by_inode: HashMap<u64, u64>,
    /// The largest apparent size, which is the size that the job asked for.
    pub largest_bytes: u64,
}

impl HeldSegments {
    pub fn new(device: Device) -> Self {
        Self { device, bytes_by_inode: HashMap::default(), largest_bytes: 0 }
    }

    /// The first size given for a segment is kept, so add exact sizes before the estimates from mappings.
    pub fn add(&mut self, device: Device, inode: u64, size_bytes: u64, allocated_bytes: u64) {
        if device == self.device {
            self.bytes_by_inode.entry(inode).or_insert(allocated_bytes);
            self.largest_bytes = self.largest_bytes.max(size_bytes);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_by_inode.values().sum()
    }
}

pub fn read_descriptors(
    process: &ProcessFolder,
    own_pid: Pid,
    mut held: Option<&mut HeldSegments>,
) -> io::Result<TensorCounts> {
    let mut tensors = TensorCounts::default();
    process.each_shm_descriptor(|path, status| {
        count_tensor(&mut tensors, path, own_pid);
        if let Some(held) = &mut held {
            let facts = status.facts();
            held.add(status.device(), status.id().inode, facts.size_bytes, facts.allocated_bytes);
        }
    })?;
    Ok(tensors)
}

/// Returns the number of all the process's mappings, and the tensors among them.
pub fn read_mappings(
    process: &ProcessFolder,
    own_pid: Pid,
    mut held: Option<&mut HeldSegments>,
) -> io::Result<(u64, TensorCounts)> {
    let mut tensors = TensorCounts::default();
    let count = maps::read(process, |mapping| {
        count_tensor(&mut tensors, mapping.path, own_pid);
        if let Some(held) = &mut held {
            // Only root may read the size of an unlinked file that is only mapped. Use the mapping's length.
            held.add(mapping.device, mapping.inode, mapping.length(), mapping.length());
        }
    })?;
    Ok((count, tensors))
}
