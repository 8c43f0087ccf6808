//! Finds which of the node's processes are visible to shmwarden.

use std::path::Path;
use std::time::Duration;

use procfs::process::{MountInfo, MountOptFields};
use rustix::fs::CWD;
use rustix::thread::CapabilitySet;

use super::namespaces::{is_in_user_namespace, is_whole_node, proc_is_own};
use super::proc::Stat;
use super::tmpfs::OpenTmpfs;
use super::{mount_table, sys};
use crate::model::{Device, MountPath, ProcessId, View};

/// Process start times are rounded down to a multiple of this, and file birth times lag the clock by up to this.
const TICK: Duration = Duration::from_millis(10);

pub fn read() -> View {
    let table = mount_table::read(None, &["proc", "tmpfs"]);
    let topmost = |path: &str| table.iter().rposition(|mount| mount.mount_point == Path::new(path));
    let (proc, shm) = (topmost("/proc"), topmost("/dev/shm"));
    let own_proc = proc_is_own();
    View {
        whole_node: is_whole_node(),
        private_shm: shm.filter(|_| own_proc).and_then(|at| private_shm(&table[at], shm > proc)),
        // Without the mount table, assume that /proc hides processes.
        processes_hidden: proc.is_none_or(|at| hides_processes(&table[at])),
        unread_processes: Vec::new(),
        uid: rustix::process::geteuid().as_raw(),
    }
}

fn private_shm(entry: &MountInfo, mounted_after_proc: bool) -> Option<Device> {
    let propagates = |field: &MountOptFields| !matches!(field, MountOptFields::Unbindable);
    let shm = OpenTmpfs::open(&MountPath { pid: None, path: entry.mount_point.clone() }).ok()??;
    let init = ProcessId { pid: 1, start_ticks: Stat::read(CWD, c"/proc/1/stat").ok()?.start_ticks };
    let born = sys::now().uptime_at(shm.born?);
    let whole = entry.root == "/" && !shm.behind_link;
    (whole && !entry.opt_fields.iter().any(propagates) && is_younger(born, init.started(), mounted_after_proc))
        .then_some(shm.device)
}

/// Whether the mount is younger than the namespace's init. Within one tick the times are ambiguous, so the
/// order of the mount table decides: this namespace's /proc was mounted after init started, and inherited
/// mounts come before /proc.
fn is_younger(born: Duration, init_started: Duration, mounted_after_proc: bool) -> bool {
    born >= init_started + TICK || (mounted_after_proc && born + TICK >= init_started)
}

fn hides_processes(proc: &MountInfo) -> bool {
    let option = |name| proc.super_options.get(name).and_then(Option::as_deref);
    let may_trace =
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    let in_exempt_group = || {
        let groups = nix::unistd::getgroups().unwrap_or_default().into_iter().chain([nix::unistd::getegid()]);
        groups.map(|group| group.to_string()).any(|group| group == option("gid").unwrap_or("0"))
    };
    match option("hidepid") {
        None | Some("0" | "off") => false,
        Some(_) if is_in_user_namespace() => true,
        Some("4" | "ptraceable") => !may_trace,
        Some(_) => !may_trace && !in_exempt_group(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_made_just_before_its_namespace_is_not_private() {
        let younger =
            |born, after_proc| is_younger(Duration::from_millis(born), Duration::from_millis(1000), after_proc);
        assert!(younger(1010, false) && younger(996, true));
        assert!(!younger(1005, false), "inherited, with the start time rounded down");
        assert!(!younger(900, true), "an older mount, bound into the container");
    }
}
