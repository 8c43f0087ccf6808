//! Which of the agent's incidents belong to the failure in a log.

use std::time::Duration;

use super::{Hit, Log, Measured};
use crate::incidents::{Incident, Source};
use crate::model::{Cause, Uid, WallTime};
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

impl Measured {
    /// `incidents` are oldest first. `shm` is the id of this process's /dev/shm.
    pub fn add_incidents(&mut self, incidents: &[Incident], log: &Log, origin: LogOrigin, shm: Option<&str>) {
        let pids = log.pids();
        for incident in incidents.iter().rev() {
            let earlier_by = origin.last_written.since(incident.time);
            if incident.time.since(origin.last_written) > NOTICED_WITHIN || earlier_by > WORTH_A_MENTION {
                continue;
            }
            let in_this_shm = incident.mount.is_some() && incident.mount.as_deref() == shm;
            let of_the_owner = incident.party.uid == Some(origin.owner);
            let same_pid = incident.party.pid().is_some_and(|pid| pids.contains(&pid));
            let of_the_node = matches!(incident.cause, Cause::NodeMemory | Cause::SystemFdLimit);
            // A full mount refuses everybody, and a worker's name is in its receiver's error too.
            let may_be_its = in_this_shm || of_the_owner && (pids.is_empty() || !is_a_kill(incident.cause));
            let fits = same_pid || may_be_its && earlier_by <= SAME_FAILURE;
            let description =
                format!("The agent recorded at {}: {}.", text_of(incident.time, earlier_by), incident.summary());
            let hit = Hit { cause: incident.cause, description };
            let explains = log.points_at(incident.cause) || same_pid && !log.has_error();
            if fits && explains && incident.source != Source::Inferred {
                self.hits.push(hit);
            } else if same_pid || in_this_shm || of_the_owner || of_the_node || origin.owner == 0 {
                self.nearby_hits.push(hit);
            }
        }
    }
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
    use super::*;
    use crate::diagnosis::{Certainty, diagnose, read};
    use crate::forecast::Party;
    use crate::model::ProcessId;

    const KILLED: &str = "RuntimeError: DataLoader worker (pid 4161) is killed by signal: Killed.";
    const EXITED: &str = "RuntimeError: DataLoader worker (pid(s) 4161) exited unexpectedly";
    const VAGUE: &str = "unable to open shared memory object </torch_4161_5310> in read-write mode";

    fn incident(cause: Cause, pid: u32, uid: Uid, seconds_earlier: i64) -> Incident {
        let party = Party { uid: Some(uid), process: Some(ProcessId { pid, start_ticks: 1 }), ..Party::default() };
        Incident::new(WallTime::new(1_000_000 - seconds_earlier, 0), cause, party, Source::Hook)
    }

    fn first(text: &str, incident: Incident) -> (Cause, Certainty) {
        let (log, mut measured) = (read(text.as_bytes()).0, Measured::default());
        let origin = LogOrigin { owner: 1000, last_written: WallTime::new(1_000_000, 0) };
        measured.add_incidents(&[incident], &log, origin, Some("/dev/shm"));
        let finding = &diagnose(&log, &measured).findings[0];
        (finding.cause, finding.certainty)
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
