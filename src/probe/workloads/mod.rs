//! Groups processes into workloads, each with its name and its memory.

pub mod cgroups;
mod forms;
#[cfg(test)]
mod fuzzed;
mod membership;
mod names;
mod owner;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cgroups::{Cgroups, Hierarchy};
pub use forms::is_container_id;
use membership::Membership;
use names::NameFiles;
pub use owner::Owner;

use super::processes::ProcessTracker;
use super::timeout_runner::{self, TimeoutRunner};
use super::tmpfs::root_path;
use super::users::Users;
use super::{Depth, mount_table, namespaces, sys};
use crate::model::{HashMap, Node, Process, Uid, Workload, WorkloadId, WorkloadKind};

/// The lookup of a missing name is retried at doubling intervals, up to this.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// The processes are grouped again this often even if none has changed, so that the names in use do not expire.
const MAX_GROUPING_AGE: Duration = Duration::from_secs(20);
/// The CPU time that one refresh may spend on the names of one user's rootless containers. The user chooses
/// how many there are, and how large their files are.
const LOOKUP_CPU_PER_USER: Duration = Duration::from_millis(50);

pub struct Workloads {
    /// In order of id.
    pub list: Vec<Workload>,
    /// How many workloads should have a memory cgroup, but have none that can be read.
    pub without_memory: u64,
    pub users: Users,
    /// The uptime at which the processes were last given their workloads.
    pub grouped_at: Duration,
    groups: BTreeMap<Arc<WorkloadId>, Members>,
    /// Each with the uptime of the last refresh that used it. A path is parsed only when it first appears.
    memberships: HashMap<WorkloadKey, (Arc<Membership>, Duration)>,
    names: HashMap<Owner, CachedName>,
    files: NameFiles,
    spent_on_lookups: HashMap<Uid, Duration>,
    cgroups: Cgroups,
    oom_kills: Option<u64>,
    own_pid_namespace: Option<u32>,
    now: Duration,
    runner: TimeoutRunner<u64>,
}

struct CachedName {
    id: Arc<WorkloadId>,
    first_tried: Duration,
    /// `None` once the name is complete.
    retry_at: Option<Duration>,
    used_at: Duration,
}

/// Processes that agree in these fields are in the same workload.
#[derive(Clone, PartialEq, Eq, Hash)]
struct WorkloadKey {
    cgroup: Arc<str>,
    freezer_cgroup: Option<Arc<str>>,
    uid: Uid,
    pid_namespace: Option<u32>,
}

#[derive(Default)]
pub struct Members {
    processes: u32,
    /// The oldest process, as (is root's, start time, uid). Root's processes count only if there are no others.
    oldest: Option<(bool, u64, Uid)>,
    /// The top cgroup of each owner.
    own_cgroups: Vec<Arc<str>>,
    /// The cgroups that the processes are in.
    cgroups: Vec<Arc<str>>,
    /// The workload should have a memory cgroup of its own.
    expects_memory: bool,
}

impl Workloads {
    pub fn new(docker_roots: Vec<PathBuf>) -> Self {
        let host = mount_table::host_process();
        let mut cgroups = Cgroups::default();
        cgroups.hierarchy = Hierarchy::find(host);
        Self {
            list: Vec::new(),
            without_memory: 0,
            users: Users::default(),
            grouped_at: Duration::ZERO,
            groups: BTreeMap::new(),
            memberships: HashMap::default(),
            names: HashMap::default(),
            files: NameFiles { root: root_path(host).into(), docker_roots },
            spent_on_lookups: HashMap::default(),
            cgroups,
            oom_kills: None,
            own_pid_namespace: namespaces::own_pid_namespace(),
            now: Duration::ZERO,
            runner: TimeoutRunner::default(),
        }
    }

    pub fn set_docker_roots(&mut self, roots: Vec<PathBuf>) {
        self.files.docker_roots = roots;
    }

    /// Gives every process its workload, and reads each workload's memory.
    pub fn refresh(&mut self, processes: &mut ProcessTracker, node: &Node, depth: Depth) {
        self.now = sys::now().uptime;
        self.spent_on_lookups.clear();
        let lacks_name =
            |named: &CachedName| named.used_at >= self.grouped_at && named.retry_at.is_some_and(|at| self.now > at);
        if std::mem::take(&mut processes.needs_grouping)
            || depth == Depth::Thorough
            || self.now >= self.grouped_at + MAX_GROUPING_AGE
            || self.names.values().any(lacks_name)
        {
            self.group(processes);
        }
        // After an OOM kill, read every cgroup now. A counter that rose seconds later would look like a second kill.
        let killed = std::mem::replace(&mut self.oom_kills, node.oom_kills) != node.oom_kills;
        self.cgroups.begin_pass(self.now, killed || depth == Depth::Thorough);
        self.without_memory = 0;
        let groups = std::mem::take(&mut self.groups);
        self.list = groups.iter().map(|(id, members)| self.with_memory(id.clone(), members, node)).collect();
        self.groups = groups;
    }

    fn group(&mut self, processes: &mut ProcessTracker) {
        self.names.retain(|_, named| self.now < named.used_at + MAX_RETRY_INTERVAL);
        processes.tracked.iter().for_each(|tracked| self.learn_job_number(&tracked.process));

        let mut groups: HashMap<WorkloadKey, (Arc<WorkloadId>, Members)> = HashMap::default();
        for tracked in &mut processes.tracked {
            let process = &tracked.process;
            let key = WorkloadKey {
                cgroup: process.cgroup.clone(),
                freezer_cgroup: process.freezer_cgroup.clone(),
                uid: process.uid,
                pid_namespace: process.pid_namespace,
            };
            let (id, members) = groups.entry(key).or_insert_with_key(|key| self.identify(key));
            members.add(1, Some((process.uid == 0, process.id.start_ticks, process.uid)));
            if process.workload != *id {
                Arc::make_mut(&mut tracked.process).workload = id.clone();
            }
        }
        self.memberships.retain(|_, (_, used_at)| *used_at == self.now);
        self.users.learn(groups.keys().map(|key| key.uid));

        let mut workloads: BTreeMap<Arc<WorkloadId>, Members> = BTreeMap::new();
        for (id, group) in groups.into_values() {
            let members = workloads.entry(id).or_default();
            members.add(group.processes, group.oldest);
            members.own_cgroups.extend(group.own_cgroups);
            members.cgroups.extend(group.cgroups);
            members.expects_memory |= group.expects_memory;
        }
        (self.groups, self.grouped_at) = (workloads, self.now);
    }

    fn identify(&mut self, key: &WorkloadKey) -> (Arc<WorkloadId>, Members) {
        let WorkloadKey { cgroup, freezer_cgroup, uid, pid_namespace } = key;
        let (hierarchy, own_pid_namespace) = (self.cgroups.hierarchy.as_ref(), self.own_pid_namespace);
        let (membership, used_at) = self.memberships.entry(key.clone()).or_insert_with(|| {
            let path = hierarchy.map_or_else(|| cgroup.to_string(), |hierarchy| hierarchy.absolute(cgroup));
            let nested = pid_namespace.filter(|&namespace| Some(namespace) != own_pid_namespace);
            (Membership::new(&path, freezer_cgroup.as_deref(), *uid, nested).into(), Duration::ZERO)
        });
        *used_at = self.now;
        let membership = membership.clone();
        self.workload_of(&membership)
    }

    /// The workload of a process. `path` is the process's memory cgroup, as the host sees it.
    pub fn of_cgroup(
        &mut self,
        path: &str,
        freezer_path: Option<&str>,
        uid: Uid,
        pid_namespace: Option<u32>,
    ) -> (Arc<WorkloadId>, Members) {
        let nested = pid_namespace.filter(|&namespace| Some(namespace) != self.own_pid_namespace);
        self.workload_of(&Membership::new(path, freezer_path, uid, nested))
    }

    fn workload_of(&mut self, membership: &Membership) -> (Arc<WorkloadId>, Members) {
        let mut id = self.name(&membership.owner);
        if let Some(job) = membership.job.as_ref().filter(|_| id.hpc_job.is_empty()) {
            Arc::make_mut(&mut id).hpc_job = self.name(job).hpc_job.clone();
        }
        let members = Members {
            own_cgroups: Vec::from_iter(membership.own_cgroup.clone()),
            cgroups: vec![membership.cgroup.clone()],
            expects_memory: id.kind != WorkloadKind::User && !membership.by_freezer,
            ..Members::default()
        };
        (id, members)
    }

    fn with_memory(&mut self, id: Arc<WorkloadId>, members: &Members, node: &Node) -> Workload {
        let own = members.own_cgroups.iter().filter_map(|path| self.cgroups.memory(path));
        // A pod's sandbox and its monitors have no container name, so several cgroups can have one workload id.
        let memory = own.max_by_key(|memory| (memory.unreclaimable_bytes, memory.path.clone()));
        self.without_memory += u64::from(members.expects_memory && memory.is_none());
        let limited = members.cgroups.iter().flat_map(|path| self.cgroups.limiting_cgroups(path));
        let tightest = limited.min_by_key(|memory| (memory.usage(node).map(|usage| usage.free()), memory.path.clone()));
        Workload {
            id,
            uid: members.oldest.map_or(0, |(_, _, uid)| uid),
            processes: members.processes,
            memory,
            tightest,
        }
    }

    /// Takes the number of a Slurm job whose cgroup has only a SLUID from slurmstepd's title: `slurmstepd: [81234.0]`.
    /// Any process can set that title, but only slurmstepd runs in a step's `slurm` cgroup.
    fn learn_job_number(&mut self, process: &Process) {
        if process.cgroup.ends_with("/slurm")
            && let Some(title) = process.command_line.strip_prefix("slurmstepd: [")
            && let Some(number) = sys::leading_number(title.as_bytes())
            && let Some(owner @ Owner::Sluid(_)) = placement::place(&process.cgroup).owner
        {
            let id = Arc::new(workload_id(WorkloadKind::Slurm, &number.to_string()));
            self.names.insert(owner, CachedName { id, first_tried: self.now, retry_at: None, used_at: self.now });
        }
    }

    /// The owner's name. Until the name is found, it is made from the owner's id.
    pub fn name(&mut self, owner: &Owner) -> Arc<WorkloadId> {
        let now = self.now;
        let mut first_tried = now;
        if let Some(named) = self.names.get_mut(owner) {
            (named.used_at, first_tried) = (now, named.first_tried);
            if named.retry_at.is_none_or(|retry_at| now <= retry_at) {
                return named.id.clone();
            }
        }
        let (mut id, complete) = self.look_up(owner);
        self.disambiguate(owner, &mut id);
        let retry_at = (!complete).then(|| now + (now - first_tried).min(MAX_RETRY_INTERVAL));
        let id = Arc::new(id);
        self.names.insert(owner.clone(), CachedName { id: id.clone(), first_tried, retry_at, used_at: now });
        id
    }

    /// Appends `@UID` to a rootless container's name if another user has a container of that name.
    fn disambiguate(&mut self, owner: &Owner, id: &mut WorkloadId) {
        let Owner::Container { user, .. } = owner else { return };
        let clashes = |other: &Owner, named: &CachedName| {
            matches!(other, Owner::Container { user: theirs, .. } if theirs != user) && named.id.name == id.name
        };
        match user {
            None => self.names.retain(|other, named| !clashes(other, named)),
            Some(uid) if self.names.iter().any(|(other, named)| clashes(other, named)) => id.name += &format!("@{uid}"),
            Some(_) => {}
        }
    }

    /// The best name available now, and whether it is complete.
    fn look_up(&mut self, owner: &Owner) -> (WorkloadId, bool) {
        let files = self.files.clone();
        match owner.clone() {
            Owner::Named(kind, name) => (workload_id(kind, &name), true),
            Owner::Sluid(id) => (workload_id(WorkloadKind::Slurm, &id), true),
            Owner::User(uid) => {
                let name = self.users.name(uid);
                (workload_id(WorkloadKind::User, name.as_deref().unwrap_or(&uid.to_string())), name.is_some())
            }
            Owner::Container { id, user } => {
                let short_id = id[..12].to_owned();
                let name = match user {
                    Some(uid) => self.for_user(uid, move || files.container(&id, user)),
                    None => self.runner.run_one(u64::MAX, move || files.container(&id, user)).flatten(),
                };
                (workload_id(WorkloadKind::Container, name.as_ref().unwrap_or(&short_id)), name.is_some())
            }
            Owner::Pod { uid, container } => {
                let (unnamed, wants_container) = (workload_id(WorkloadKind::Pod, &uid), container.is_some());
                let pod = self.runner.run_one(u64::MAX, move || files.pod(&uid, container.as_deref())).flatten();
                let complete = pod.as_ref().is_some_and(|pod| !wants_container || !pod.container.is_empty());
                (pod.unwrap_or(unnamed), complete)
            }
        }
    }

    /// Runs a lookup within its user's budget, so that one user's hung mount or huge files delay no other user.
    fn for_user(&mut self, uid: Uid, look_up: impl FnOnce() -> Option<String> + Send + 'static) -> Option<String> {
        let (spent, before) = (self.spent_on_lookups.entry(uid).or_default(), timeout_runner::cpu_spent());
        if *spent >= LOOKUP_CPU_PER_USER {
            return None;
        }
        let name = self.runner.run_one(uid.into(), look_up).flatten();
        *spent += timeout_runner::cpu_spent() - before;
        name
    }
}

impl Members {
    fn add(&mut self, processes: u32, oldest: Option<(bool, u64, Uid)>) {
        self.processes += processes;
        self.oldest = self.oldest.into_iter().chain(oldest).min();
    }
}

fn workload_id(kind: WorkloadKind, name: &str) -> WorkloadId {
    let with_scheduler = || WorkloadId::new(kind, format!("{}-{name}", kind.as_str()));
    match kind {
        _ if kind.has_job_number() => WorkloadId { hpc_job: name.into(), ..with_scheduler() },
        WorkloadKind::Htcondor => with_scheduler(),
        WorkloadKind::Container => WorkloadId { container: name.into(), ..WorkloadId::new(kind, name) },
        _ => WorkloadId::new(kind, name),
    }
}
