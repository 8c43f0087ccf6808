//! Groups processes into workloads, each with its name and its memory.

pub mod cgroups;
#[cfg(test)]
mod fuzzed;
mod names;
mod owner;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cgroups::{Cgroups, Hierarchy};
use names::NameFiles;
pub use owner::{Owner, is_container_id};

use super::processes::ProcessTracker;
use super::timeout_runner::{self, TimeoutRunner};
use super::tmpfs::root_path;
use super::users::Users;
use super::{Depth, mount_table, namespaces, sys};
use crate::model::{HashMap, Node, Process, Uid, Workload, WorkloadId, WorkloadKind};

/// The lookup of a missing name is retried at doubling intervals, up to this.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// The CPU time that one refresh may spend on the names of one user's rootless containers. The user chooses
/// how many there are, and how large their files are.
const LOOKUP_CPU_PER_USER: Duration = Duration::from_millis(50);

pub struct Workloads {
    /// In order of id.
    pub list: Vec<Workload>,
    /// How many workloads, other than users, have no readable memory cgroup.
    pub without_memory: u64,
    pub users: Users,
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

/// Processes with the same cgroup, uid and PID namespace are in the same workload.
#[derive(PartialEq, Eq, Hash)]
struct WorkloadKey(Arc<str>, Uid, Option<u32>);

#[derive(Default)]
pub struct Members {
    processes: u32,
    /// The oldest process, as (is root's, start time, uid). Root's processes count only if there are no others.
    oldest: Option<(bool, u64, Uid)>,
    /// The top cgroup of each owner.
    own_cgroups: Vec<String>,
    /// The cgroups that the processes are in.
    cgroups: Vec<String>,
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
        self.names.retain(|_, named| self.now < named.used_at + MAX_RETRY_INTERVAL);
        self.spent_on_lookups.clear();
        self.learn_slurm_jobs(processes);

        let mut groups: HashMap<WorkloadKey, (Arc<WorkloadId>, Members)> = HashMap::default();
        for tracked in processes.tracked.values_mut() {
            let process = &tracked.process;
            let key = WorkloadKey(process.cgroup.clone(), process.uid, process.pid_namespace);
            let (id, members) = groups.entry(key).or_insert_with(|| self.identify(process));
            members.add(1, Some((process.uid == 0, process.id.start_ticks, process.uid)));
            if process.workload != *id {
                Arc::make_mut(&mut tracked.process).workload = id.clone();
            }
        }
        self.users.learn(groups.keys().map(|key| key.1));

        let mut workloads: BTreeMap<Arc<WorkloadId>, Members> = BTreeMap::new();
        for (id, group) in groups.into_values() {
            let members = workloads.entry(id).or_default();
            members.add(group.processes, group.oldest);
            members.own_cgroups.extend(group.own_cgroups);
            members.cgroups.extend(group.cgroups);
        }
        // After an OOM kill, read every cgroup now. A counter that rose seconds later would look like a second kill.
        let killed = std::mem::replace(&mut self.oom_kills, node.oom_kills) != node.oom_kills;
        self.cgroups.begin_pass(self.now, killed || depth == Depth::Thorough);
        self.list = workloads.into_iter().map(|(id, members)| self.with_memory(id, members, node)).collect();
        let needs_cgroup = |workload: &&Workload| workload.id.kind != WorkloadKind::User;
        self.without_memory =
            self.list.iter().filter(needs_cgroup).filter(|workload| workload.memory.is_none()).count() as u64;
    }

    fn identify(&mut self, process: &Process) -> (Arc<WorkloadId>, Members) {
        let hierarchy = self.cgroups.hierarchy.as_ref();
        let path =
            hierarchy.map_or_else(|| process.cgroup.to_string(), |hierarchy| hierarchy.absolute(&process.cgroup));
        self.of_cgroup(&path, process.uid, process.pid_namespace)
    }

    /// The workload of a process. `path` is the process's cgroup, as the host sees it.
    pub fn of_cgroup(&mut self, path: &str, uid: Uid, pid_namespace: Option<u32>) -> (Arc<WorkloadId>, Members) {
        let placement = owner::place(path);
        let nested = pid_namespace.filter(|&namespace| Some(namespace) != self.own_pid_namespace);
        let (owner, own_cgroup) = match (placement.owner, nested) {
            (Some(owner), _) => (owner, placement.root),
            (None, Some(namespace)) => (Owner::Named(WorkloadKind::Container, format!("pidns-{namespace}")), path),
            (None, None) if path != "/" => (Owner::Named(WorkloadKind::Cgroup, path.into()), path),
            (None, None) => (Owner::User(uid), "/"),
        };
        let mut id = self.name(&owner);
        if let Some(job) = placement.job.filter(|_| id.hpc_job.is_empty()) {
            Arc::make_mut(&mut id).hpc_job = job;
        }
        let own_cgroups = Vec::from_iter((own_cgroup != "/").then(|| own_cgroup.to_owned()));
        (id, Members { own_cgroups, cgroups: vec![path.into()], ..Members::default() })
    }

    fn with_memory(&mut self, id: Arc<WorkloadId>, members: Members, node: &Node) -> Workload {
        let own = members.own_cgroups.iter().filter_map(|path| self.cgroups.memory(path));
        // A pod's sandbox and its monitors have no container name, so several cgroups can have one workload id.
        let memory = own.max_by_key(|memory| (memory.unreclaimable_bytes, memory.path.clone()));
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

    /// Finds the numbers of Slurm jobs whose cgroup has only an id, in slurmstepd's title: `slurmstepd: [81234.0]`.
    fn learn_slurm_jobs(&mut self, processes: &ProcessTracker) {
        let step_daemons = processes.tracked.values().map(|tracked| &tracked.process);
        for process in step_daemons.filter(|process| process.uid == 0 && &*process.command == "slurmstepd") {
            let job = process.command_line.split_once('[').and_then(|(_, rest)| sys::leading_number(rest.as_bytes()));
            if let (Some(job), Some(owner @ Owner::SlurmId(_))) = (job, owner::place(&process.cgroup).owner) {
                let id = Arc::new(workload_id(WorkloadKind::Slurm, &job.to_string()));
                self.names.insert(owner, CachedName { id, first_tried: self.now, retry_at: None, used_at: self.now });
            }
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
            Owner::SlurmId(id) => (workload_id(WorkloadKind::Slurm, &id), true),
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
    match kind {
        WorkloadKind::Slurm | WorkloadKind::Pbs | WorkloadKind::Lsf => {
            WorkloadId { hpc_job: name.into(), ..WorkloadId::new(kind, format!("{}-{name}", kind.as_str())) }
        }
        WorkloadKind::Container => WorkloadId { container: name.into(), ..WorkloadId::new(kind, name) },
        _ => WorkloadId::new(kind, name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_users_containers_of_one_name_are_two_workloads() {
        let root = tempfile::tempdir().unwrap();
        let mut workloads = Workloads::new(vec!["/docker".into()]);
        workloads.files.root = root.path().into();
        let [rootless, roots, another] = [("a", Some(1000)), ("b", None), ("c", Some(2000))].map(|(digit, user)| {
            let folder = root.path().join("docker/containers").join(digit.repeat(64));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("config.v2.json"), r#"{"Name": "/web"}"#).unwrap();
            Owner::Container { id: digit.repeat(64), user }
        });
        let names = [&rootless, &roots, &another, &rootless].map(|owner| workloads.name(owner).name.clone());
        assert_eq!(names, ["web", "web", "web@2000", "web@1000"]);
    }
}
