//! Gives a running workload more room: a larger /dev/shm, or a higher soft limit on open files. This is the only code
//! that changes another program's limits. `docs/relief.md` has the rules.
//!
//! `watch` finds a limit that is about to be reached, `facts` reads the caps, and `decision` chooses the new limit.
//! [`Reliever`] then writes the audit log, and only after that calls `change`.

mod change;
mod decision;
mod facts;
mod grants;
mod privileges;
mod watch;

use std::io;

use decision::Ceiling;
pub use decision::Request;
use facts::FactReader;
use grants::Grant;
pub use privileges::Privileges;
pub use watch::Watcher;

use crate::config::{Config, Mode};
use crate::gc::{AuditLog, OpenLog};
use crate::model::{Mount, Process, ProcessId, Relief, ReliefOutcome, Resource, Snapshot, Uid, Usage, WorkloadId};
use crate::probe::proc::ProcessFolder;
use crate::probe::timeout_runner::TimeoutRunner;
use crate::{paths, probe};

pub struct Reliever {
    log: AuditLog,
    is_dry_run: bool,
    max_mount_size: u64,
    facts: FactReader,
    runner: TimeoutRunner<ProcessId>,
}

impl Reliever {
    /// `by` names the writer in the audit log. Only `Mode::Enforce` changes anything.
    pub fn new(config: &Config, mode: Mode, by: &'static str) -> Self {
        Self {
            log: AuditLog::new(paths::state_folder(), config.gc.audit_max_size.0, by),
            is_dry_run: mode != Mode::Enforce,
            max_mount_size: config.relief.max_mount_size.0,
            facts: FactReader::default(),
            runner: TimeoutRunner::default(),
        }
    }

    /// Raises a mount's size or its inodes. `None` if the mount is gone or does not answer, or `request` wants nothing
    /// for the usage as it is now.
    pub fn grow_mount(
        &mut self,
        mount: &Mount,
        resource: Resource,
        snapshot: &Snapshot,
        request: impl FnOnce(Option<Usage>) -> Option<Request>,
    ) -> Option<Relief> {
        // The lock keeps the agent and `grow` from granting the same memory.
        let (log, folder) = ((!self.is_dry_run).then(|| self.log.open()), paths::state_folder());
        let mut grants = grants::read(&folder);
        grants.iter_mut().for_each(|grants| grants.retain(|grant| !grant.is_for(mount.device, resource)));
        let others = grants.as_deref().unwrap_or_default();
        let (open, facts) = self.facts.read((mount, resource), snapshot, others, self.max_mount_size)?;
        let subject = Relief {
            mount: Some(mount.id.to_string()),
            device: Some(mount.device.to_string()),
            ..blank(resource, mount.workload.as_deref(), owner_of(mount, snapshot), snapshot)
        };
        let relief = decide(subject, request(facts.usage)?, facts.usage, &decision::mount_ceiling(&facts));
        Some(self.carry_out(relief, log, |old, limit| {
            let in_file = |error| io::Error::other(format!("{}: {error}", folder.join(grants::FILE_NAME).display()));
            let mut grants = grants.map_err(in_file)?;
            grants.push(Grant::new(mount, resource, limit, probe::now().wall));
            grants::write(&folder, &grants).map_err(in_file)?;
            change::resize(&open, resource, old, limit).inspect_err(|_| {
                // An earlier grant still holds.
                grants.last_mut().into_iter().for_each(|grant| grant.limit = old);
                let _ = grants::write(&folder, &grants);
            })
        }))
    }

    /// Raises a process's soft limit on open files. `None` if the process is gone, or needs nothing now.
    pub fn raise_fds(&mut self, process: &Process, snapshot: &Snapshot, rate: f64) -> Option<Relief> {
        let id = process.id;
        let (usage, hard) = self.runner.run_one(id, move || read_fds(id))??;
        // A limit that has just been lowered may be meant to forbid new descriptors. The next snapshot tells.
        if usage.limit < process.fd_usage()?.limit {
            return None;
        }
        let request = Request::UpTo(decision::wanted_limit(usage, rate)?);
        let subject = Relief {
            pid: Some(id.pid),
            command: Some(process.command.to_string()),
            ..blank(Resource::OpenFds, Some(&process.workload), process.uid, snapshot)
        };
        let relief = decide(subject, request, Some(usage), &decision::fd_ceiling(usage, hard, snapshot.node.fds));
        let log = (!self.is_dry_run).then(|| self.log.open());
        Some(self.carry_out(relief, log, |soft, new| change::raise_fd_limit(id, soft, hard, new)))
    }

    /// Makes an allowed change between its two records. `change` gets the old and the new limit. A dry run has no `log`.
    fn carry_out(
        &self,
        relief: Relief,
        log: Option<io::Result<OpenLog>>,
        change: impl FnOnce(u64, u64) -> io::Result<()>,
    ) -> Relief {
        let (ReliefOutcome::WouldRaise, Some(old), Some(log)) = (relief.outcome, relief.old_limit, log) else {
            return relief;
        };
        let failed = |reason| Relief { outcome: ReliefOutcome::Failed, reason: Some(reason), ..relief.clone() };
        let log = match log.and_then(|log| log.record_relief_intent(&relief).map(|()| log)) {
            Ok(log) => log,
            Err(error) => return failed(format!("cannot write the audit log {}: {error}", self.log.path().display())),
        };
        let relief = match change(old, relief.new_limit) {
            Ok(()) => Relief { outcome: ReliefOutcome::Raised, ..relief },
            Err(error) => failed(error.to_string()),
        };
        if let Err(error) = log.record_relief_outcome(&relief) {
            tracing::error!("cannot write the audit log {}: {error}", self.log.path().display());
        }
        relief
    }
}

/// The open descriptors against the soft limit, and the hard limit.
fn read_fds(id: ProcessId) -> Option<(Usage, u64)> {
    let process = ProcessFolder::open_exactly(id).ok()?;
    let limits = process.limits().ok()?;
    Some((Usage { used: process.open_fds().ok()?, limit: limits.open_fds? }, limits.open_fds_hard?))
}

fn owner_of(mount: &Mount, snapshot: &Snapshot) -> Uid {
    let of_job =
        snapshot.workloads.iter().filter(|other| mount.workload.as_ref().is_some_and(|id| id.same_job(&other.id)));
    // A pod's sandbox has no container name, and its user is not the job's.
    of_job.min_by_key(|workload| workload.id.container.is_empty()).map_or(0, |workload| workload.uid)
}

fn blank(resource: Resource, workload: Option<&WorkloadId>, uid: Uid, snapshot: &Snapshot) -> Relief {
    Relief {
        time: probe::now().wall,
        outcome: ReliefOutcome::Refused,
        resource,
        mount: None,
        device: None,
        pid: None,
        command: None,
        uid,
        user: snapshot.user(uid).to_string(),
        workload: workload.map(|workload| workload.name.clone()),
        workload_id: workload.cloned(),
        used: None,
        old_limit: None,
        new_limit: 0,
        max_limit: None,
        reason: None,
    }
}

/// Fills in the figures, and the outcome `WouldRaise` or `Refused`.
fn decide(subject: Relief, request: Request, usage: Option<Usage>, ceiling: &Ceiling) -> Relief {
    let (Request::Exactly(asked) | Request::UpTo(asked)) = request;
    let (used, old_limit) = (usage.map(|usage| usage.used), usage.map(|usage| usage.limit));
    let (outcome, new_limit, reason) = match old_limit.and_then(|old| decision::new_limit(request, old, ceiling)) {
        Some(limit) => (ReliefOutcome::WouldRaise, limit, None),
        None if old_limit >= Some(asked) => {
            (ReliefOutcome::Refused, asked, Some("the new size must be above the present one".into()))
        }
        None => (ReliefOutcome::Refused, asked, Some(ceiling.cap.to_string())),
    };
    Relief { outcome, used, old_limit, new_limit, max_limit: ceiling.limit, reason, ..subject }
}
