//! Reads and parses a process's `mountinfo`.

use procfs::process::MountInfo;

use super::sys;
use super::tmpfs::root_path;
use crate::model::{Device, Pid};
use crate::text;

/// The process whose root is the host's: pid 1, if its root can be opened. So an agent in a pod that shares
/// the host's PID namespace needs no volumes.
pub fn host_process() -> Option<Pid> {
    sys::open_folder(rustix::fs::CWD, format!("{}/.", root_path(Some(1)))).ok().map(|_| 1)
}

/// A process's mounts of these types, in the kernel's order. `None` reads shmwarden's own.
pub fn read(process: Option<Pid>, types: &[&str]) -> Vec<MountInfo> {
    let folder = process.map_or("self".into(), |pid| pid.to_string());
    parse(&std::fs::read(format!("/proc/{folder}/mountinfo")).unwrap_or_default(), types)
}

/// Parses each line separately, so that one mount with a strange name cannot spoil the table.
pub fn parse(table: &[u8], types: &[&str]) -> Vec<MountInfo> {
    let wanted = |line: &&str| {
        line.split_once(" - ").is_some_and(|(_, rest)| types.contains(&rest.split(' ').next().unwrap_or("")))
    };
    let unescaped = |mut mount: MountInfo| {
        mount.mount_point = unescape(&mount.mount_point.to_string_lossy()).into();
        mount.root = unescape(&mount.root);
        mount
    };
    text::from_bytes(table)
        .lines()
        .filter(wanted)
        .filter_map(|line| MountInfo::from_line(line).ok())
        .map(unescaped)
        .collect()
}

pub fn device_of(mount: &MountInfo) -> Option<Device> {
    let (major, minor) = mount.majmin.split_once(':')?;
    Some(Device::new(major.parse().ok()?, minor.parse().ok()?))
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}
