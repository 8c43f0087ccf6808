//! Finds the kernel's internal mounts, which hold memfd, System V and shared anonymous memory.

use rustix::fs::{MemfdFlags, memfd_create};

use crate::model::Device;
use crate::probe::sys::FileStatus;

/// The huge page sizes of all architectures, as powers of two.
const HUGE_PAGE_SHIFTS: std::ops::RangeInclusive<u32> = 16..=34;
const MFD_HUGE_SHIFT: u32 = 26;

#[derive(Clone)]
pub struct InternalDevices {
    pub tmpfs: Option<Device>,
    /// One for each size of huge page.
    pub huge: Vec<Device>,
}

impl InternalDevices {
    pub fn find() -> Self {
        let device_of = |flags| {
            let memfd = memfd_create(c"shmwarden", MemfdFlags::CLOEXEC | flags).ok()?;
            Some(FileStatus::of_open(memfd).ok()?.device())
        };
        let huge =
            HUGE_PAGE_SHIFTS.map(|shift| MemfdFlags::HUGETLB | MemfdFlags::from_bits_retain(shift << MFD_HUGE_SHIFT));
        Self { tmpfs: device_of(MemfdFlags::empty()), huge: huge.filter_map(device_of).collect() }
    }

    pub fn contains(&self, device: Device) -> bool {
        self.tmpfs == Some(device) || self.huge.contains(&device)
    }
}
