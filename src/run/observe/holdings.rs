//! What one process has in shared memory: how many tensors, and how many bytes.

use std::io;

use crate::model::{Device, HashMap, Pid};
use crate::probe::proc::{ProcessFolder, maps};
use crate::probe::sys;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tensors {
    pub all: u64,
    /// Those that another process made.
    pub received: u64,
}

impl Tensors {
    fn count(&mut self, path: &[u8], own_pid: Pid) {
        if let Some(creator) = path.strip_prefix(b"/dev/shm/torch_").and_then(sys::leading_number) {
            self.all += 1;
            self.received += u64::from(creator != u64::from(own_pid));
        }
    }
}

/// The segments that the job has in one mount, each once.
pub struct Held {
    device: Device,
    bytes_by_inode: HashMap<u64, u64>,
    /// Apparent size, which is what was asked for.
    pub largest_bytes: u64,
}

impl Held {
    pub fn new(device: Device) -> Self {
        Self { device, bytes_by_inode: HashMap::default(), largest_bytes: 0 }
    }

    /// The first word on a segment stands, so exact sources are read before mappings.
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

pub fn read_descriptors(process: &ProcessFolder, own_pid: Pid, mut held: Option<&mut Held>) -> io::Result<Tensors> {
    let mut tensors = Tensors::default();
    process.each_shm_descriptor(|path, status| {
        tensors.count(path, own_pid);
        if let Some(held) = &mut held {
            let facts = status.facts();
            held.add(status.device(), status.id().inode, facts.size_bytes, facts.allocated_bytes);
        }
    })?;
    Ok(tensors)
}

/// Also returns the number of all its mappings.
pub fn read_mappings(process: &ProcessFolder, own_pid: Pid, mut held: Option<&mut Held>) -> io::Result<(u64, Tensors)> {
    let mut tensors = Tensors::default();
    let count = maps::read(process, |mapping| {
        tensors.count(mapping.path, own_pid);
        if let Some(held) = &mut held {
            // Only root may ask for the size of what is mapped and unlinked. Its length is near enough.
            held.add(mapping.device, mapping.inode, mapping.length(), mapping.length());
        }
    })?;
    Ok((count, tensors))
}
