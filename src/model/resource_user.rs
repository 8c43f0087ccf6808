//! The process, workload or user that a limit or an incident is attributed to.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Pid, Process, ProcessId, Snapshot, Uid, WorkloadId, WorkloadKind};

/// Who uses a resource, as far as is known. For files without a holder, only the owner is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "JsonFields", into = "JsonFields")]
pub struct ResourceUser {
    pub workload: Option<Arc<WorkloadId>>,
    pub uid: Option<Uid>,
    pub user: Option<Arc<str>>,
    pub process: Option<ProcessId>,
    /// The pid that the process's own logs show, and the namespace that it is valid in.
    pub own_pid: Option<Pid>,
    pub pid_namespace: Option<u32>,
    pub command: Option<Arc<str>>,
}

impl ResourceUser {
    pub fn of_user(uid: Uid, snapshot: &Snapshot) -> Self {
        Self { uid: Some(uid), user: Some(snapshot.user(uid)), ..Self::default() }
    }

    pub fn of_workload(workload: &Arc<WorkloadId>, uid: Uid, snapshot: &Snapshot) -> Self {
        Self { workload: Some(workload.clone()), ..Self::of_user(uid, snapshot) }
    }

    pub fn of_process(process: &Process, snapshot: &Snapshot) -> Self {
        Self {
            process: Some(process.id),
            own_pid: Some(process.own_pid),
            pid_namespace: process.pid_namespace,
            command: Some(process.command.clone()),
            ..Self::of_workload(&process.workload, process.uid, snapshot)
        }
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.map(|process| process.pid)
    }

    /// Whether the user `viewer` may be told who this is.
    pub fn is_visible_to(&self, viewer: Uid) -> bool {
        viewer == 0 || self.uid == Some(viewer)
    }
}

/// For use in a sentence: `python (pid 4312, pod vision/train-7)`. Names are not escaped.
impl fmt::Display for ResourceUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.pid().zip(self.command.as_ref()), &self.workload, &self.user) {
            (Some((pid, command)), Some(workload), _) => write!(f, "{command} (pid {pid}, {workload})"),
            (Some((pid, command)), None, _) => write!(f, "{command} (pid {pid})"),
            (None, Some(workload), _) => write!(f, "{workload}"),
            (None, None, Some(user)) => write!(f, "files of user {user}"),
            (None, None, None) => f.write_str("an unknown process"),
        }
    }
}

/// A [`ResourceUser`] in JSON. The fields are named like the metrics' labels.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct JsonFields {
    workload: Option<String>,
    workload_kind: Option<WorkloadKind>,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pod: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    container: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    hpc_job: String,
    uid: Option<Uid>,
    user: Option<Arc<str>>,
    pid: Option<Pid>,
    start_ticks: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    own_pid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid_namespace: Option<u32>,
    command: Option<Arc<str>>,
}

impl From<ResourceUser> for JsonFields {
    fn from(resource_user: ResourceUser) -> Self {
        let known = resource_user.workload.is_some();
        let WorkloadId { kind, name, namespace, pod, container, hpc_job } =
            resource_user.workload.map(Arc::unwrap_or_clone).unwrap_or_default();
        Self {
            workload: known.then_some(name),
            workload_kind: known.then_some(kind),
            namespace,
            pod,
            container,
            hpc_job,
            uid: resource_user.uid,
            user: resource_user.user,
            pid: resource_user.process.map(|process| process.pid),
            start_ticks: resource_user.process.map(|process| process.start_ticks),
            own_pid: resource_user.own_pid,
            pid_namespace: resource_user.pid_namespace,
            command: resource_user.command,
        }
    }
}

impl From<JsonFields> for ResourceUser {
    fn from(fields: JsonFields) -> Self {
        let JsonFields { namespace, pod, container, hpc_job, uid, user, own_pid, pid_namespace, command, .. } = fields;
        let kind = fields.workload_kind.unwrap_or_default();
        Self {
            workload: fields
                .workload
                .map(|name| Arc::new(WorkloadId { kind, name, namespace, pod, container, hpc_job })),
            process: fields.pid.map(|pid| ProcessId { pid, start_ticks: fields.start_ticks.unwrap_or(0) }),
            uid,
            user,
            own_pid,
            pid_namespace,
            command,
        }
    }
}
