//! Counts the tensors and the bytes that one process holds in shared memory.

use std::io;

use crate::diagnosis::TensorCounts;
use crate::model::{Device, HashMap, HashSet, Pid, Segment};
use crate::probe::proc::{ProcessFolder, maps};
use crate::probe::sys;

/// Returns whether `path` is a tensor that another process created.
fn count_tensor(tensors: &mut TensorCounts, path: &[u8], own_pid: Pid) -> bool {
    let numbers = path.strip_prefix(b"/dev/shm/torch_").or_else(|| path.strip_prefix(b"/memfd:torch_"));
    let creator = numbers.and_then(sys::leading_number);
    creator.map(|creator| creator != u64::from(own_pid)).inspect(|&is_received| tensors.add(is_received)) == Some(true)
}

#[derive(Default)]
pub struct ReceivedTensors {
    pub inodes: HashSet<u64>,
    pub bytes: u64,
    largest_bytes: u64,
    /// Each batch has a largest tensor, so this is about the number of batches.
    pub with_largest_size: u64,
}

impl ReceivedTensors {
    fn add(&mut self, inode: u64, bytes: u64) {
        if bytes > self.largest_bytes {
            (self.largest_bytes, self.with_largest_size) = (bytes, 0);
        }
        self.with_largest_size += u64::from(bytes == self.largest_bytes);
        self.inodes.insert(inode);
        self.bytes += bytes;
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

    pub fn contains(&self, inode: u64) -> bool {
        self.bytes_by_inode.contains_key(&inode)
    }

    /// Replaces any estimate from a mapping.
    pub fn add_file(&mut self, file: &Segment) {
        self.bytes_by_inode.remove(&file.id.inode);
        self.add(file.id.device, file.id.inode, file.facts.map_or(0, |facts| facts.size_bytes), file.known_bytes());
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
) -> io::Result<(u64, TensorCounts, ReceivedTensors)> {
    let (mut tensors, mut received) = (TensorCounts::default(), ReceivedTensors::default());
    let count = maps::read(process, |mapping| {
        if count_tensor(&mut tensors, mapping.path, own_pid) {
            received.add(mapping.inode, mapping.length());
        }
        if let Some(held) = &mut held {
            // Only root may read the size of an unlinked file that is only mapped. Use the mapping's length.
            held.add(mapping.device, mapping.inode, mapping.length(), mapping.length());
        }
    })?;
    Ok((count, tensors, received))
}
