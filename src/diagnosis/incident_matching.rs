//! Decides which of the agent's incidents belong to the failure in a log.

use std::collections::BTreeSet;
use std::time::Duration;

use super::evidence::MatchedIncident;
use super::log::Log;
use crate::config::Glob;
use crate::incidents::{Incident, Source};
use crate::model::{Cause, Mount, Pid, Process, Snapshot, Uid, WallTime, WorkloadId, WorkloadKind};

/// The agent notices a limit at its next reading, which may come after the log's last write.
const MAX_NOTICE_DELAY: Duration = Duration::from_secs(10);
/// A job that has hit a limit usually stops writing within this time.
pub const SAME_FAILURE_WITHIN: Duration = Duration::from_secs(300);
/// Covers a job that hung overnight after its error. Older incidents are ignored.
const MAX_INCIDENT_AGE: Duration = Duration::from_secs(24 * 3600);

/// A log file's owner and modification time. For a pasted log, the current user and time.
#[derive(Clone, Copy, Debug)]
pub struct LogOrigin {
    pub owner: Uid,
    pub last_written: WallTime,
}

/// Where the job that wrote a log is assumed to have run: in the workload that the user names, or else
/// where shmwarden runs. Pids and uids repeat across containers, so each is unique only in its container.
#[derive(Clone, Copy)]
pub struct JobLocation<'a> {
    /// The value of `--workload`.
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
            // Seen from inside a container, the container's /dev/shm has the same id as the host's.
            None => {
                incident.mount.as_ref() == Some(&shm.id)
                    && (self.snapshot.view.whole_node || self.has_process_of(incident))
            }
        })
    }

    /// Whether this PID namespace is newer than `time`. The kernel reuses an ended container's namespace
    /// and device numbers.
    fn started_after(&self, time: WallTime) -> bool {
        let init = self.snapshot.process_with_pid(1);
        init.is_some_and(|init| init.id.started() > self.snapshot.time.uptime_at(time))
    }
}

fn is_container(workload: &WorkloadId) -> bool {
    matches!(workload.kind, WorkloadKind::Pod | WorkloadKind::Container)
}

/// `incidents` are oldest first. The result has this job's incidents first, then those with a pid from
/// the log, then the others that may be related. Each group is newest first.
pub fn match_incidents(
    incidents: &[Incident],
    log: &Log,
    origin: LogOrigin,
    location: JobLocation,
) -> Vec<MatchedIncident> {
    let (kernel_pids, job_pids) = (pids_in(log, true), pids_in(log, false));
    let (mut of_this_job, mut with_equal_pid, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for incident in incidents.iter().rev() {
        let (victim, before_log_end) = (&incident.resource_user, origin.last_written.since(incident.time));
        if incident.time.since(origin.last_written) > MAX_NOTICE_DELAY || before_log_end > MAX_INCIDENT_AGE {
            continue;
        }
        let (is_here, same_mount) = (location.has_process_of(incident), location.has_mount_of(incident));
        let same_user = victim.uid == Some(origin.owner);
        let is_node_wide = matches!(incident.cause, Cause::NodeMemory | Cause::SystemFdLimit);
        let equal_pid = victim.own_pid.or(victim.pid()).is_some_and(|pid| job_pids.contains(&pid));
        let same_process = equal_pid && is_here && (same_user || origin.owner == 0 || location.named.is_some())
            || victim.pid().is_some_and(|pid| kernel_pids.contains(&pid));
        // On a full mount every process fails. A limit of one process says nothing about the user's other processes,
        // but a container or a named workload is one job, and a receiver's error has its worker's pid.
        let is_oom_kill = matches!(incident.cause, Cause::MemoryLimit | Cause::NodeMemory);
        let pid_may_differ = !is_oom_kill || job_pids.is_empty() && kernel_pids.is_empty();
        let is_one_job = location.named.is_some() || same_user && victim.workload.as_deref().is_some_and(is_container);
        let may_be_same_job = same_mount || is_here && is_one_job && pid_may_differ;
        let is_same_job = same_process || may_be_same_job && before_log_end <= SAME_FAILURE_WITHIN;
        let explains_log = log.points_to(incident.cause) || same_process && !log.has_error();

        let is_this_job = is_same_job && explains_log && incident.source != Source::Inferred;
        let has_logged_pid = equal_pid || same_process;
        let group = match is_this_job {
            true => &mut of_this_job,
            false if has_logged_pid => &mut with_equal_pid,
            false if same_mount || same_user || is_node_wide || origin.owner == 0 => &mut others,
            false => continue,
        };
        let needs_workload_flag = !is_this_job && has_logged_pid && !is_here && location.named.is_none();
        group.push(MatchedIncident { incident: incident.clone(), is_this_job, before_log_end, needs_workload_flag });
    }
    [of_this_job, with_equal_pid, others].into_iter().flatten().collect()
}

/// The kernel's own messages have the host's pids. A job's messages have the pids of its PID namespace.
fn pids_in(log: &Log, from_kernel: bool) -> BTreeSet<Pid> {
    let matches = log.matches.iter().filter(|found| found.message.id.starts_with("oom-kill-") == from_kernel);
    matches.flat_map(|found| found.pids.iter().copied()).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::diagnosis::{Certainty, Evidence, diagnose, read_log};
    use crate::model::{Device, Moment, ProcessId, ResourceUser};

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

    /// The first finding of `explain` in a PID namespace that is two hours old.
    fn first_in(namespace: u32, text: &str, incident: Incident) -> (Cause, Certainty) {
        let log = read_log(text.as_bytes()).0;
        let time = Moment { wall: WallTime::new(NOW, 0), uptime: Duration::from_secs(100_000) };
        let id = ProcessId { pid: 1, start_ticks: (100_000 - 7200) * 100 };
        let own = Process { id, pid_namespace: Some(namespace), ..Process::default() };
        let mut snapshot = Snapshot { time, processes: vec![own.clone().into()], ..Snapshot::default() };
        snapshot.view.whole_node = namespace == HOST;
        let shm = Mount { id: "/dev/shm".into(), device: Device(namespace), ..Mount::default() };
        let location = JobLocation { named: None, snapshot: &snapshot, own: Some(&own), shm: Some(&shm) };
        let incidents =
            match_incidents(&[incident], &log, LogOrigin { owner: 1000, last_written: time.wall }, location);
        let finding = &diagnose(&log, &Evidence { incidents, ..Evidence::default() }).findings[0];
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
        assert_eq!(first(VAGUE, incident(Cause::FdLimit, 4161, 1000, 2)), (Cause::FdLimit, Certainty::Confirmed));
        assert_eq!(first(VAGUE, fds(1000, 2)), (Cause::FdLimit, Certainty::Likely), "another process of the user");
        let in_container = Incident { cause: Cause::FdLimit, ..kill_in(2, 90_000, 77, 2) };
        assert_eq!(first_in(2, VAGUE, in_container), (Cause::FdLimit, Certainty::Confirmed));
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
