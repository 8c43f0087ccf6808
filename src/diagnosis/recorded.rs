//! Which of the agent's incidents belong to the failure in a log.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Hit, Log, Measured};
use crate::config::Glob;
use crate::incidents::{Incident, Source};
use crate::model::{Cause, Mount, Pid, Process, Snapshot, Uid, WallTime, WorkloadId, WorkloadKind};
use crate::text;

/// The agent notices at its next reading, which may come after the job's last words.
const NOTICED_WITHIN: Duration = Duration::from_secs(10);
/// A job that has met a limit stops writing within this time, unless it limps on.
const SAME_FAILURE: Duration = Duration::from_secs(300);
const WORTH_A_MENTION: Duration = Duration::from_secs(24 * 3600);

/// What is known of a log besides its text. For a pasted one, that is who pastes it, and when.
#[derive(Clone, Copy, Debug)]
pub struct LogOrigin {
    pub owner: Uid,
    pub last_written: WallTime,
}

/// Where the job of a log is taken to have run: in the workload that the user names, or else where
/// shmwarden runs. Containers have equal pids and uids, so those mean nothing across them.
#[derive(Clone, Copy)]
pub struct JobLocation<'a> {
    pub named: Option<&'a Glob>,
    pub snapshot: &'a Snapshot,
    /// shmwarden's own process, and its /dev/shm.
    pub own: Option<&'a Process>,
    pub shm: Option<&'a Mount>,
}

impl JobLocation<'_> {
    fn has_process_of(&self, incident: &Incident) -> bool {
        let Some(workload) = incident.resource_user.workload.as_deref() else { return false };
        if let Some(name) = self.named {
            return name.matches_workload(workload);
        }
        let same_workload = self.own.is_some_and(|own| *own.workload == *workload);
        let Some(namespace) = incident.resource_user.pid_namespace else {
            return same_workload || self.snapshot.view.whole_node && !is_container(workload);
        };
        // A container that was restarted has a new namespace.
        same_workload && is_container(workload)
            || self.own.is_some_and(|own| own.pid_namespace == Some(namespace)) && !self.started_after(incident.time)
    }

    fn has_mount_of(&self, incident: &Incident) -> bool {
        self.shm.is_some_and(|shm| match incident.mount_device {
            Some(device) => {
                let is_newer = shm.born.map_or_else(|| self.started_after(incident.time), |born| born > incident.time);
                device == shm.device && !is_newer
            }
            // Seen from inside, every container's mount has the id of the host's.
            None => {
                incident.mount.as_ref() == Some(&shm.id)
                    && (self.snapshot.view.whole_node || self.has_process_of(incident))
            }
        })
    }

    /// The kernel gives an ended container's namespace and device numbers to the next one.
    fn started_after(&self, time: WallTime) -> bool {
        let first = self.snapshot.process_with_pid(1);
        first.is_some_and(|first| first.id.started() > self.snapshot.time.uptime_at(time))
    }
}

fn is_container(workload: &WorkloadId) -> bool {
    matches!(workload.kind, WorkloadKind::Pod | WorkloadKind::Container)
}

impl Measured {
    /// `incidents` are oldest first.
    pub fn add_incidents(&mut self, incidents: &[Incident], log: &Log, origin: LogOrigin, location: JobLocation) {
        let (kernel_pids, job_pids) = (pids_in(log, true), pids_in(log, false));
        let mut with_equal_pid = Vec::new();
        for incident in incidents.iter().rev() {
            let (resource_user, earlier_by) = (&incident.resource_user, origin.last_written.since(incident.time));
            if incident.time.since(origin.last_written) > NOTICED_WITHIN || earlier_by > WORTH_A_MENTION {
                continue;
            }
            let (is_here, in_this_shm) = (location.has_process_of(incident), location.has_mount_of(incident));
            let of_the_owner = resource_user.uid == Some(origin.owner);
            let of_the_node = matches!(incident.cause, Cause::NodeMemory | Cause::SystemFdLimit);
            let equal_pid = resource_user.own_pid.or(resource_user.pid()).is_some_and(|pid| job_pids.contains(&pid));
            let same_process = equal_pid && is_here && (of_the_owner || origin.owner == 0 || location.named.is_some())
                || resource_user.pid().is_some_and(|pid| kernel_pids.contains(&pid));
            // A full mount refuses everybody, and a worker's name is in its receiver's error too.
            let names_no_victim = job_pids.is_empty() && kernel_pids.is_empty() || !is_a_kill(incident.cause);
            let may_be_its = in_this_shm || is_here && (of_the_owner || location.named.is_some()) && names_no_victim;
            let fits = same_process || may_be_its && earlier_by <= SAME_FAILURE;
            let explains = log.points_at(incident.cause) || same_process && !log.has_error();
            let description =
                format!("The agent recorded at {}: {}.", text_of(incident.time, earlier_by), incident.summary());
            let mut hit = Hit { cause: incident.cause, description };
            if fits && explains && incident.source != Source::Inferred {
                self.hits.push(hit);
            } else if equal_pid || same_process {
                if !is_here && location.named.is_none() {
                    hit.description += " If the log is of that workload, name it with --workload.";
                }
                with_equal_pid.push(hit);
            } else if in_this_shm || of_the_owner || of_the_node || origin.owner == 0 {
                self.nearby_hits.push(hit);
            }
        }
        self.nearby_hits.splice(..0, with_equal_pid);
    }
}

/// The kernel's own messages have the host's pids, and a job's have those of its PID namespace.
fn pids_in(log: &Log, by_kernel: bool) -> BTreeSet<Pid> {
    let sightings = log.sightings.iter().filter(|sighting| sighting.message.id.starts_with("oom-kill-") == by_kernel);
    sightings.flat_map(|sighting| sighting.pids.iter().copied()).collect()
}

fn is_a_kill(cause: Cause) -> bool {
    matches!(cause, Cause::MemoryLimit | Cause::NodeMemory)
}

fn text_of(time: WallTime, earlier_by: Duration) -> String {
    match earlier_by > SAME_FAILURE {
        true => format!("{}, {} before the log ends", time.rfc3339(), text::duration(earlier_by)),
        false => time.rfc3339(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::diagnosis::{Certainty, diagnose, read};
    use crate::model::ResourceUser;
    use crate::model::{Device, Moment, ProcessId};

    const NOW: i64 = 1_000_000;
    const HOST: u32 = 1;
    const KILLED: &str = "RuntimeError: DataLoader worker (pid 4161) is killed by signal: Killed.";
    const EXITED: &str = "RuntimeError: DataLoader worker (pid(s) 4161) exited unexpectedly";
    const VAGUE: &str = "unable to open shared memory object </torch_4161_5310> in read-write mode";

    fn workload(namespace: u32) -> Arc<WorkloadId> {
        let kind = if namespace == HOST { WorkloadKind::Unit } else { WorkloadKind::Container };
        WorkloadId::new(kind, format!("w{namespace}")).into()
    }

    fn incident(cause: Cause, pid: u32, uid: Uid, seconds_earlier: i64) -> Incident {
        let resource_user = ResourceUser {
            workload: Some(workload(HOST)),
            uid: Some(uid),
            process: Some(ProcessId { pid, start_ticks: 1 }),
            own_pid: Some(pid),
            pid_namespace: Some(HOST),
            ..ResourceUser::default()
        };
        Incident::new(WallTime::new(NOW - seconds_earlier, 0), cause, resource_user, Source::Hook)
    }

    fn kill_in(namespace: u32, pid: Pid, own_pid: Pid, seconds_earlier: i64) -> Incident {
        let mut kill = incident(Cause::MemoryLimit, pid, 1000, seconds_earlier);
        let resource_user = &mut kill.resource_user;
        (resource_user.workload, resource_user.own_pid, resource_user.pid_namespace) =
            (Some(workload(namespace)), Some(own_pid), Some(namespace));
        kill
    }

    /// As `explain` finds it in a PID namespace that is two hours old.
    fn first_in(namespace: u32, text: &str, incident: Incident) -> (Cause, Certainty) {
        let (log, mut measured) = (read(text.as_bytes()).0, Measured::default());
        let time = Moment { wall: WallTime::new(NOW, 0), uptime: Duration::from_secs(100_000) };
        let id = ProcessId { pid: 1, start_ticks: (100_000 - 7200) * 100 };
        let own = Process { id, pid_namespace: Some(namespace), ..Process::default() };
        let mut snapshot = Snapshot { time, processes: vec![own.clone().into()], ..Snapshot::default() };
        snapshot.view.whole_node = namespace == HOST;
        let shm = Mount { id: "/dev/shm".into(), device: Device(namespace), ..Mount::default() };
        let location = JobLocation { named: None, snapshot: &snapshot, own: Some(&own), shm: Some(&shm) };
        measured.add_incidents(&[incident], &log, LogOrigin { owner: 1000, last_written: time.wall }, location);
        let finding = &diagnose(&log, &measured).findings[0];
        (finding.cause, finding.certainty)
    }

    fn first(text: &str, incident: Incident) -> (Cause, Certainty) {
        first_in(HOST, text, incident)
    }

    #[test]
    fn a_pid_counts_only_in_its_own_namespace() {
        let confirms = |namespace, text, kill| first_in(namespace, text, kill).1 == Certainty::Confirmed;
        assert!(confirms(2, KILLED, kill_in(2, 90_000, 4161, 3600)));
        assert!(!confirms(2, KILLED, kill_in(2, 4161, 7, 2)), "that is its pid on the host");
        assert!(!confirms(2, KILLED, kill_in(3, 90_000, 4161, 2)), "another container");
        assert!(!confirms(2, KILLED, kill_in(HOST, 4161, 4161, 2)), "a process of the host");
        assert!(!confirms(2, KILLED, kill_in(2, 90_000, 4161, 8000)), "an earlier container with that number");
        assert!(!confirms(HOST, KILLED, kill_in(2, 4161, 7, 2)));
        assert!(!confirms(HOST, KILLED, incident(Cause::MemoryLimit, 4161, 1001, 2)), "another user");

        let of_the_kernel = "Memory cgroup out of memory: Killed process 90000 (python)";
        assert!(confirms(HOST, of_the_kernel, kill_in(2, 90_000, 4161, 2)));
        assert!(!confirms(2, of_the_kernel, kill_in(2, 5, 90_000, 2)));
    }

    #[test]
    fn a_record_without_a_namespace_confirms_only_outside_containers() {
        for (explained_in, killed_in, certainty) in
            [(HOST, HOST, Certainty::Confirmed), (2, HOST, Certainty::Likely), (HOST, 2, Certainty::Likely)]
        {
            let mut kill = kill_in(killed_in, 4161, 7, 2);
            (kill.resource_user.own_pid, kill.resource_user.pid_namespace) = (None, None);
            assert_eq!(first_in(explained_in, KILLED, kill).1, certainty);
        }
    }

    #[test]
    fn only_the_kill_of_the_named_process_confirms() {
        let node = |pid, earlier| incident(Cause::NodeMemory, pid, 1000, earlier);
        assert_eq!(first(KILLED, node(4161, 3600)), (Cause::NodeMemory, Certainty::Confirmed));
        assert_eq!(first(EXITED, node(4161, 2)), (Cause::NodeMemory, Certainty::Confirmed));
        for other in [node(77, 2), node(4161, -60), node(4161, 200_000)] {
            assert_eq!(first(KILLED, other), (Cause::MemoryLimit, Certainty::Likely));
        }
    }

    #[test]
    fn a_limit_hit_counts_by_its_user_its_mount_and_its_time() {
        let fds = |uid, earlier| incident(Cause::FdLimit, 77, uid, earlier);
        assert_eq!(first(VAGUE, fds(1000, 2)), (Cause::FdLimit, Certainty::Confirmed));
        assert_eq!(first(VAGUE, fds(1000, 3600)), (Cause::FdLimit, Certainty::Likely));
        assert_eq!(first(VAGUE, Incident { source: Source::Inferred, ..fds(1000, 2) }).1, Certainty::Likely);
        assert_eq!(first(VAGUE, fds(1001, 2)), (Cause::FdLimit, Certainty::Possible));

        let full = |mount: &str| Incident { mount: Some(mount.into()), ..incident(Cause::ShmInodes, 77, 1001, 2) };
        assert_eq!(first(VAGUE, full("/dev/shm")), (Cause::ShmInodes, Certainty::Confirmed));
        assert_eq!(first(VAGUE, full("web:/dev/shm")), (Cause::FdLimit, Certainty::Possible));
    }

    #[test]
    fn an_incident_that_the_text_does_not_allow_is_not_blamed() {
        let gpu = first("CUDA out of memory", incident(Cause::FdLimit, 77, 1000, 2));
        assert_eq!(gpu, (Cause::NotSharedMemory, Certainty::Likely));
    }
}
