//! Finds every tmpfs that serves as shared memory, names it and reads its totals.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::processes::ProcessTracker;
use super::timeout_runner::TimeoutRunner;
use super::tmpfs::OpenTmpfs;
use super::workloads::{Owner, Workloads, is_container_id};
use super::{Depth, mount_table, sys};
use crate::model::{Device, Mount, MountOrigin, MountPath, ShmMount, Usage, WorkloadId, WorkloadKind};

const DEV_SHM: &str = "/dev/shm";
/// The host's mount table is read less often than the limits, since a mount in use is found through its processes.
const HOST_TABLE_INTERVAL: Duration = Duration::from_secs(5);
/// A mount's id can change for this long, since a runtime may write a workload's name after starting it.
const RENAME_PERIOD: Duration = Duration::from_secs(120);
/// A mount is opened through a process's root. That process may be exiting, so up to this many paths are tried.
const MAX_LOCATIONS: usize = 4;

#[derive(Default)]
pub struct Mounts {
    watched: BTreeMap<Device, Watched>,
    host: HostMounts,
    table_due: Duration,
    /// Oldest first.
    users: BTreeMap<Device, Vec<User>>,
    /// The grouping of processes that `users` is from.
    grouped_at: Duration,
    pub unreadable: u64,
    /// The uptime at which a mount last appeared.
    pub last_added: Duration,
    runner: TimeoutRunner<Option<Device>>,
}

#[derive(Default)]
struct HostMounts {
    /// The mounts that are watched even if no process has them as /dev/shm.
    mounts: Vec<HostMount>,
    /// Every tmpfs in the host's mount table. Empty if the table could not be read.
    devices: Vec<Device>,
}

struct Watched {
    mount: Mount,
    since: Duration,
}

#[derive(Clone, Debug, PartialEq)]
struct HostMount {
    device: Device,
    location: MountPath,
    origin: MountOrigin,
    /// The pod or container that a runtime made the mount for. `None` for the host's, MPS's and configured mounts.
    owner: Option<Owner>,
    /// The part of the mount's id after the workload's name.
    label: String,
}

#[derive(Default)]
struct Candidate<'a> {
    host_mount: Option<&'a HostMount>,
    users: &'a [User],
}

/// The start time, a thread and the workload of a process that has a mount as /dev/shm.
type User = (u64, u32, Arc<WorkloadId>);

impl Mounts {
    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.watched.values().map(|watched| &watched.mount)
    }

    pub fn refresh(
        &mut self,
        processes: &ProcessTracker,
        workloads: &mut Workloads,
        configured: &[PathBuf],
        depth: Depth,
    ) {
        let now = sys::now().uptime;
        if depth == Depth::Thorough || now >= self.table_due {
            let configured = configured.to_vec();
            if let Some(host) = self.runner.run_one(None, move || HostMounts::read(&configured)) {
                self.host = host;
            }
            self.table_due = now + HOST_TABLE_INTERVAL;
        }

        if std::mem::replace(&mut self.grouped_at, workloads.grouped_at) != workloads.grouped_at {
            self.users = users_by_mount(processes);
        }

        let mut candidates: BTreeMap<Device, Candidate> = BTreeMap::new();
        for host_mount in &self.host.mounts {
            candidates.entry(host_mount.device).or_default().host_mount.get_or_insert(host_mount);
        }
        for (&device, users) in &self.users {
            candidates.entry(device).or_default().users = users;
        }
        let reads = candidates.iter().map(|(&device, candidate)| (Some(device), (device, candidate.locations())));
        let results = self.runner.run(reads, |(device, locations)| open_first(device, locations));

        let mut earlier = std::mem::take(&mut self.watched);
        let mut unnamed = Vec::new();
        self.unreadable = 0;
        for (device, result) in results {
            let Some(device) = device else { continue };
            let mut mount = match result {
                Some(Ok(Some(mount))) => mount,
                Some(Ok(None)) => continue,
                Some(Err(_)) | None => {
                    self.unreadable += 1;
                    continue;
                }
            };
            let candidate = &candidates[&device];
            mount.borrowed = candidate.host_mount.is_none() && self.host.may_have(device);
            // Device numbers are reused at once, so the birth time distinguishes a new mount from the old one.
            let before = earlier.remove(&device).filter(|before| before.mount.born == mount.born);
            // Pods keep a mount that the host has unmounted, as the MPS daemon's pod does each time it starts.
            let earlier_origin = before.as_ref().filter(|_| !mount.borrowed).map(|before| &before.mount.origin);
            let origin = candidate.host_mount.map(|host_mount| &host_mount.origin).or(earlier_origin);
            mount.origin = origin.cloned().unwrap_or_default();
            let since = before.as_ref().map_or(now, |before| before.since);
            self.last_added = self.last_added.max(since);
            mount.workload = match &before {
                Some(before) if now > since + RENAME_PERIOD => before.mount.workload.clone(),
                _ if mount.origin == MountOrigin::Mps => None,
                _ => candidate.workload(workloads),
            };
            match before.filter(|before| before.mount.workload == mount.workload) {
                Some(before) => mount.id = before.mount.id,
                None => unnamed.push((device, candidate.id(mount.workload.as_deref()))),
            }
            self.watched.insert(device, Watched { mount, since });
        }
        for (device, id) in unnamed {
            let taken = self.watched.values().any(|watched| *watched.mount.id == id);
            let id = if taken { format!("{id}@{device}") } else { id };
            self.watched.entry(device).and_modify(|watched| watched.mount.id = id.into());
        }
    }
}

fn users_by_mount(processes: &ProcessTracker) -> BTreeMap<Device, Vec<User>> {
    let mut users: BTreeMap<_, Vec<User>> = BTreeMap::new();
    for tracked in &processes.tracked {
        if let ShmMount::On(device) = tracked.process.shm {
            users.entry(device).or_default().push((
                tracked.id.start_ticks,
                tracked.thread,
                tracked.process.workload.clone(),
            ));
        }
    }
    users.values_mut().for_each(|users| users.sort_unstable_by_key(|&(started, thread, _)| (started, thread)));
    users
}

pub type BytesAndInodes = (Option<Usage>, Option<Usage>);

impl Candidate<'_> {
    fn locations(&self) -> Vec<MountPath> {
        let through_users =
            self.users.iter().map(|&(_, thread, _)| MountPath { pid: Some(thread), path: DEV_SHM.into() });
        self.host_mount
            .map(|host_mount| host_mount.location.clone())
            .into_iter()
            .chain(through_users)
            .take(MAX_LOCATIONS)
            .collect()
    }

    fn workload(&self, workloads: &mut Workloads) -> Option<Arc<WorkloadId>> {
        let users = self.users.iter().map(|(_, _, workload)| workload);
        // A launcher such as `unshare` stays outside the PID namespace that it starts, but shares its mounts.
        let mut past_launchers = users.clone().skip_while(|workload| workload.kind == WorkloadKind::User);
        let of_oldest_user = past_launchers.next().or(users.clone().next()).cloned();
        let workload = match self.host_mount.map(|host_mount| &host_mount.owner) {
            None => of_oldest_user?,
            Some(None) => return None,
            Some(Some(owner @ Owner::Pod { .. })) => workloads.name(owner),
            Some(Some(owner)) => of_oldest_user.unwrap_or_else(|| workloads.name(owner)),
        };
        // A pod's mounts belong to all of its containers.
        Some(match workload.kind {
            WorkloadKind::Pod => Arc::new(WorkloadId { container: String::new(), ..(*workload).clone() }),
            _ => workload,
        })
    }

    fn id(&self, workload: Option<&WorkloadId>) -> String {
        let label = self.host_mount.map_or(DEV_SHM, |host_mount| &host_mount.label);
        workload.map_or_else(|| label.into(), |workload| format!("{}:{label}", workload.name))
    }
}

/// Opens the mount at the first location that works. `None` if each is gone or now has another mount.
fn open_first(device: Device, locations: Vec<MountPath>) -> std::io::Result<Option<Mount>> {
    let mut result = Ok(None);
    for location in locations {
        match OpenTmpfs::open(&location) {
            Ok(Some(OpenTmpfs { device: found, behind_link, born, changed, bytes, inodes, .. })) if found == device => {
                return Ok(Some(Mount {
                    device,
                    location,
                    behind_link,
                    born,
                    changed,
                    bytes,
                    inodes,
                    ..Mount::default()
                }));
            }
            Err(error) if !sys::is_gone(&error) => result = Err(error),
            _ => {}
        }
    }
    result
}

impl HostMounts {
    fn read(configured: &[PathBuf]) -> Self {
        let host = mount_table::host_process();
        let at = |through, path: &Path, origin| {
            let location = MountPath { pid: through, path: path.into() };
            let device = OpenTmpfs::open(&location).ok()??.device;
            Some(HostMount { device, location, origin, owner: None, label: path.to_string_lossy().into() })
        };
        let mut mounts = Vec::from_iter(at(host, DEV_SHM.as_ref(), MountOrigin::DevShm));
        let mut devices = Vec::new();
        for mount in mount_table::read(host, &["tmpfs"]) {
            let Some(device) = mount_table::device_of(&mount) else { continue };
            devices.push(device);
            if let Some((owner, origin, label)) = made_by_runtime(&mount.mount_point) {
                let location = MountPath { pid: host, path: mount.mount_point };
                mounts.push(HostMount { device, location, origin, owner, label });
            }
        }
        // Try the host's root first: in shmwarden's own mount namespace the path is read-only or hidden.
        for path in configured {
            mounts.extend(at(host, path, MountOrigin::Configured).or_else(|| at(None, path, MountOrigin::Configured)));
        }
        Self { mounts, devices }
    }

    fn may_have(&self, device: Device) -> bool {
        self.devices.is_empty() || self.devices.contains(&device)
    }
}

/// What a container runtime or the kubelet made this mount point for. `None` if it is not one of theirs.
pub fn runtime_origin(mount_point: &Path) -> Option<MountOrigin> {
    made_by_runtime(mount_point).map(|(_, origin, _)| origin)
}

/// Recognises the mount points where runtimes keep a tmpfs that outlives its containers.
fn made_by_runtime(mount_point: &Path) -> Option<(Option<Owner>, MountOrigin, String)> {
    let path = mount_point.to_str()?;
    let steps: Vec<&str> = path.split('/').collect();
    match steps[..] {
        [.., uid, "volumes", "kubernetes.io~empty-dir", volume] => Some((
            Some(Owner::Pod { uid: uid.into(), container: None }),
            MountOrigin::PodVolume { pod_uid: uid.into() },
            volume.into(),
        )),
        [.., id, "shm"] | [.., id, "mounts" | "userdata", "shm"] if is_container_id(id) => {
            Some((Some(Owner::Container { id: id.into(), user: None }), MountOrigin::DevShm, DEV_SHM.into()))
        }
        [.., "nvidia", "mps", "shm"] => Some((None, MountOrigin::Mps, path.into())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_memory_is_taken_from_the_host_table() {
        let id = "ab".repeat(32);
        let label = |path: String| made_by_runtime(path.as_ref()).map(|(_, _, label)| label);
        for path in [
            format!("/run/containerd/io.containerd.grpc.v1.cri/sandboxes/{id}/shm"),
            format!("/var/lib/docker/containers/{id}/mounts/shm"),
            format!("/run/containers/storage/overlay-containers/{id}/userdata/shm"),
        ] {
            assert_eq!(label(path).as_deref(), Some("/dev/shm"));
        }
        assert_eq!(
            label("/var/lib/kubelet/pods/u/volumes/kubernetes.io~empty-dir/dshm".into()).as_deref(),
            Some("dshm")
        );
        assert_eq!(label("/var/lib/kubelet/pods/u/volumes/kubernetes.io~secret/token".into()), None);
        assert_eq!(label("/run/nvidia/mps/shm".into()).as_deref(), Some("/run/nvidia/mps/shm"));
        assert_eq!(label("/run/shm".into()), None);
    }
}
