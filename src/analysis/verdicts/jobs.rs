//! Finds a producer's custodians, and each custodian's job: the processes that it serves.

use std::time::Duration;

use crate::model::{Descriptors, HashMap, HashSet, Pid, Process, ProcessId, Snapshot, Termination};
use crate::producers::{Catalogue, Custodians, PYTHON_LIBRARIES, TORCH_LIBRARY};

/// A process whose mappings cannot be read counts as PyTorch if it has at least this much code. PyTorch's libraries are
/// several times larger.
const MIN_TORCH_CODE_BYTES: u64 = 32 << 20;

/// The kind of a custodian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// `torch_shm_manager`.
    Manager,
    /// Python's resource tracker.
    Tracker,
    /// A Python child process that has outlived its parent and its tracker. It may still open a lock by name.
    Untracked,
    /// A program that the producer's entry names.
    Program,
}

pub struct Job<'a> {
    pub custodian: &'a Process,
    pub role: Role,
    /// The custodian, and every process that is or may be connected to it.
    pub members: Vec<&'a Process>,
    /// The members' descendants. A child may close its descriptors and connect again later.
    pub descendants: Vec<&'a Process>,
    /// No member has lost its parent. A child that has lost its parent reads a pipe with no writer.
    pub has_no_dead_parent: bool,
    /// The tracker's pipes.
    pub pipes: Vec<u64>,
    pub idle_since: Option<Duration>,
}

impl Job<'_> {
    /// Whether the process with these descriptors is, or may be, connected to the custodian.
    pub fn has_client(&self, client: &Descriptors) -> bool {
        match self.role {
            Role::Manager => client.servers.as_ref().is_none_or(|servers| servers.contains(&self.custodian.id)),
            _ => client.write_pipes.iter().any(|pipe| self.pipes.contains(pipe)),
        }
    }
}

pub fn descriptors_of(id: ProcessId, snapshot: &Snapshot) -> Option<&Descriptors> {
    snapshot.inventory.connections.get(&id)?.descriptors.as_deref()
}

pub fn find<'a>(custodians: &Custodians, snapshot: &'a Snapshot, catalogue: &Catalogue) -> Vec<Job<'a>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::default();
    snapshot.processes.iter().for_each(|process| children.entry(process.parent).or_default().push(&**process));
    let finder = JobFinder { snapshot, catalogue, custodians, children };
    match custodians {
        Custodians::None => Vec::new(),
        Custodians::TorchManager => finder.managers(),
        Custodians::PythonTracker { .. } => finder.trackers(),
        Custodians::Programs { .. } => finder.programs(),
    }
}

struct JobFinder<'a, 'c> {
    snapshot: &'a Snapshot,
    catalogue: &'c Catalogue,
    custodians: &'c Custodians,
    children: HashMap<Pid, Vec<&'a Process>>,
}

impl<'a> JobFinder<'a, '_> {
    fn managers(&self) -> Vec<Job<'a>> {
        let may_be_client = |process: &&Process| {
            let code_bytes =
                || self.snapshot.inventory.connections.get(&process.id).map_or(0, |connections| connections.code_bytes);
            // A connection survives an exec, so it counts even without PyTorch's library. A connection to an unreadable
            // manager is only a guess, and does not count.
            let servers = descriptors_of(process.id, self.snapshot).and_then(|open| open.servers.as_ref());
            servers.into_iter().flatten().any(|&server| descriptors_of(server, self.snapshot).is_some())
                || self.maps(process, &[TORCH_LIBRARY]).unwrap_or_else(|| code_bytes() >= MIN_TORCH_CODE_BYTES)
        };
        let (managers, others): (Vec<_>, Vec<_>) =
            self.processes().partition(|process| self.custodians.has_title_of(process));
        let clients: Vec<_> = others.into_iter().filter(may_be_client).collect();
        managers.into_iter().map(|manager| self.job(manager, Role::Manager, Vec::new(), &clients)).collect()
    }

    fn trackers(&self) -> Vec<Job<'a>> {
        let is_python = |process: &&Process| {
            self.maps(process, PYTHON_LIBRARIES).unwrap_or_else(|| process.command.starts_with("python"))
        };
        let pythons: Vec<_> = self.processes().filter(is_python).collect();
        let pipes_of = |process: &Process, end: fn(&Descriptors) -> &Vec<u64>| {
            descriptors_of(process.id, self.snapshot).map(end).cloned().unwrap_or_default()
        };
        let read_pipes = |process: &Process| pipes_of(process, |descriptors| &descriptors.read_pipes);
        let trackers = self.processes().filter(|process| self.is_tracker(process));
        let mut jobs: Vec<_> =
            trackers.map(|tracker| self.job(tracker, Role::Tracker, read_pipes(tracker), &pythons)).collect();

        let write_pipes = |process: &Process| pipes_of(process, |descriptors| &descriptors.write_pipes);
        let with_reader: HashSet<_> = pythons.iter().flat_map(|process| read_pipes(process)).collect();
        let with_writer: HashSet<_> = pythons.iter().flat_map(|process| write_pipes(process)).collect();
        let has_dead_parent = |process: &Process| read_pipes(process).iter().any(|pipe| !with_writer.contains(pipe));
        for job in &mut jobs {
            let is_read = |member: &Process| descriptors_of(member.id, self.snapshot).is_some();
            job.has_no_dead_parent = job.members.iter().all(|member| is_read(member) && !has_dead_parent(member));
        }
        for &process in pythons.iter().filter(|process| has_dead_parent(process)) {
            // An untracked child has a pipe to its parent or fork server, and a readerless pipe to its dead tracker.
            let pipes: Vec<_> = write_pipes(process).into_iter().filter(|pipe| !with_reader.contains(pipe)).collect();
            if write_pipes(process).len() >= 2 && !pipes.is_empty() {
                jobs.push(self.job(process, Role::Untracked, pipes, &[]));
            }
        }
        jobs
    }

    /// A process can change its command line, so a tracker is also recognised by its behaviour. It reads a pipe, and it
    /// first blocks and then ignores SIGINT and SIGTERM.
    fn is_tracker(&self, process: &Process) -> bool {
        let by_behaviour = self.snapshot.inventory.connections.get(&process.id).is_some_and(|connections| {
            match (connections.termination, &connections.descriptors) {
                (Termination::Accepted, _) => false,
                (termination, None) => termination == Termination::Ignored,
                (_, Some(open)) => !open.read_pipes.is_empty() && self.maps(process, PYTHON_LIBRARIES) != Some(false),
            }
        });
        by_behaviour || self.custodians.has_title_of(process)
    }

    /// The clients of these programs cannot be identified, so the job is every process that may be in the same PID
    /// namespace.
    fn programs(&self) -> Vec<Job<'a>> {
        let job = |custodian: &'a Process| {
            let is_in_other_namespace =
                |other: &Process| other.pid_namespace.zip(custodian.pid_namespace).is_some_and(|(a, b)| a != b);
            let members = self.processes().filter(|other| !is_in_other_namespace(other)).collect();
            Job { members, idle_since: None, ..self.job(custodian, Role::Program, Vec::new(), &[]) }
        };
        self.processes().filter(|process| self.custodians.has_title_of(process)).map(job).collect()
    }

    fn job(&self, custodian: &'a Process, role: Role, pipes: Vec<u64>, clients: &[&'a Process]) -> Job<'a> {
        let connections = self.snapshot.inventory.connections.get(&custodian.id);
        let (members, descendants, idle_since) =
            (Vec::new(), Vec::new(), connections.and_then(|connections| connections.idle_since));
        let mut job = Job { custodian, role, members, descendants, has_no_dead_parent: false, pipes, idle_since };
        let may_be_member =
            |client: &&Process| descriptors_of(client.id, self.snapshot).is_none_or(|open| job.has_client(open));
        job.members = clients.iter().copied().filter(may_be_member).chain([custodian]).collect();
        job.descendants = self.descendants_of(&job.members);
        job
    }

    fn descendants_of(&self, ancestors: &[&'a Process]) -> Vec<&'a Process> {
        let mut seen: HashSet<_> = ancestors.iter().map(|process| process.id.pid).collect();
        let (mut parents, mut found) = (ancestors.to_vec(), Vec::new());
        while let Some(parent) = parents.pop() {
            for &child in self.children.get(&parent.id.pid).into_iter().flatten() {
                if seen.insert(child.id.pid) {
                    parents.push(child);
                    found.push(child);
                }
            }
        }
        found
    }

    fn processes(&self) -> impl Iterator<Item = &'a Process> + use<'a> {
        self.snapshot.processes.iter().map(|process| &**process)
    }

    /// Whether the process maps one of the libraries. `None` if its mappings were not read.
    fn maps(&self, process: &Process, libraries: &[&str]) -> Option<bool> {
        Some(self.snapshot.inventory.holder(process.id)?.libraries & self.catalogue.library_bits(libraries)? != 0)
    }
}
