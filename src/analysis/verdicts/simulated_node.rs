//! A simulated node for tests, with two mounts. New processes have the first as their /dev/shm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{KernelAnswer, ObjectHistory, Verdict};
use crate::analysis::policy::Policy;
use crate::analysis::{Analyser, Analysis};
use crate::config::Config;
use crate::model::*;
use crate::producers::{PYTHON_LIBRARIES, TORCH_LIBRARY};

pub const DEVICE: Device = Device(30);

pub const OTHER_DEVICE: Device = Device(31);

pub struct File {
    pub device: Device,
    pub name: String,
    pub inode: u64,
    pub facts: FileFacts,
    pub holders: Vec<Pid>,
    /// The file is open where /proc does not show it, such as in flight on a socket.
    pub hidden_holder: bool,
}

pub struct SimulatedNode {
    pub max_candidates: usize,
    pub time: Moment,
    pub view: View,
    pub mount: Mount,
    pub files: Vec<File>,
    pub processes: BTreeMap<Pid, Process>,
    pub without_torch: Vec<Pid>,
    pub connections: BTreeMap<Pid, Connections>,
    pub analyser: Analyser,
    /// The connections of every process, as last seen.
    seen_connections: HashMap<ProcessId, Connections>,
    exited: Vec<Exit>,
    /// Processes that were alive at some analysis.
    seen: HashSet<ProcessId>,
    watched_since: Duration,
    last_number: u32,
}

impl SimulatedNode {
    /// A node as a command sees it, with a minimum age of zero.
    pub fn new() -> Self {
        Self::with("[gc]\nmin_age = 0", ObjectHistory::default())
    }

    pub fn with(config: &str, history: ObjectHistory) -> Self {
        let config = Config::parse(config).unwrap();
        let time = Moment { wall: WallTime::new(1_700_000_000, 0), uptime: Duration::from_secs(100_000) };
        Self {
            max_candidates: usize::MAX,
            time,
            view: View { whole_node: true, ..View::default() },
            mount: Mount { id: "/dev/shm".into(), device: DEVICE, ..Mount::default() },
            files: Vec::new(),
            processes: BTreeMap::new(),
            without_torch: Vec::new(),
            connections: BTreeMap::new(),
            seen_connections: HashMap::default(),
            analyser: Analyser {
                catalogue: config.catalogue().into(),
                policy: Policy::new(&config.gc).into(),
                history: history.into(),
            },
            exited: Vec::new(),
            seen: HashSet::default(),
            watched_since: time.uptime,
            last_number: 100,
        }
    }

    pub fn advance(&mut self, seconds: u64) {
        self.time.uptime += Duration::from_secs(seconds);
        self.step_clock(seconds as i64);
    }

    pub fn step_clock(&mut self, seconds: i64) {
        self.time.wall.0 += seconds * 1_000_000_000;
    }

    /// The next analysis runs as a new command does when there is no agent.
    pub fn forget_history(&mut self) {
        self.analyser.history = Arc::default();
        self.seen_connections.clear();
        self.connections.values_mut().for_each(|connections| connections.idle_since = None);
        self.exited.clear();
        self.watched_since = Duration::MAX;
    }

    pub fn start(&mut self, command: &str) -> Pid {
        self.last_number += 1;
        let id = ProcessId { pid: self.last_number, start_ticks: self.time.uptime.as_secs() * 100 };
        let (command, shm) = (command.into(), ShmMount::On(DEVICE));
        let process = Process {
            id,
            parent: 1,
            own_pid: id.pid,
            command,
            shm,
            uid: 1000,
            pid_namespace: Some(1),
            ..Process::default()
        };
        self.processes.insert(id.pid, process);
        let descriptors = Some(Descriptors { servers: Some(Vec::new()), ..Descriptors::default() }.into());
        self.connections.insert(id.pid, Connections { descriptors, ..Connections::default() });
        id.pid
    }

    pub fn start_in(&mut self, workload: &str, command: &str) -> Pid {
        let pid = self.start(command);
        self.process(pid).workload = Arc::new(WorkloadId::new(WorkloadKind::Unit, workload));
        pid
    }

    pub fn process(&mut self, pid: Pid) -> &mut Process {
        self.processes.get_mut(&pid).unwrap()
    }

    pub fn descriptors(&mut self, pid: Pid) -> &mut Descriptors {
        Arc::make_mut(self.connections.get_mut(&pid).unwrap().descriptors.as_mut().unwrap())
    }

    pub fn connect(&mut self, client: Pid, manager: Pid) {
        let manager = self.process(manager).id;
        self.descriptors(client).servers.get_or_insert_default().push(manager);
    }

    /// Makes the next analysis find that the process has run.
    pub fn wake(&mut self, pid: Pid) {
        self.connections.get_mut(&pid).unwrap().idle_since = None;
    }

    pub fn exit(&mut self, pid: Pid) {
        self.files.iter_mut().for_each(|file| file.holders.retain(|&holder| holder != pid));
        let process = self.processes.remove(&pid).filter(|process| self.seen.contains(&process.id));
        self.exited.extend(process.map(|process| Exit { process: process.into(), noticed: self.time.uptime }));
    }

    /// Creates a file that `pid` holds.
    pub fn create(&mut self, pid: Pid, name: &str) -> &mut File {
        let Process { uid, shm: ShmMount::On(device), .. } = *self.process(pid) else { panic!("it has no /dev/shm") };
        let file = self.leave(name);
        (file.device, file.facts.uid, file.holders) = (device, uid, vec![pid]);
        file
    }

    /// Creates a file that no process holds.
    pub fn leave(&mut self, name: &str) -> &mut File {
        self.last_number += 1;
        let now = self.time.wall;
        let facts = FileFacts {
            size_bytes: 4096,
            allocated_bytes: 4096,
            uid: 1000,
            mode: 0o600,
            links: 1,
            born: now,
            touched: now,
        };
        self.files.push(File {
            device: DEVICE,
            name: name.into(),
            inode: self.last_number.into(),
            facts,
            holders: Vec::new(),
            hidden_holder: false,
        });
        self.files.last_mut().unwrap()
    }

    pub fn analyse(&mut self) -> Analysis {
        self.seen.extend(self.processes.values().map(|process| process.id));
        let now = self.time.uptime;
        for (pid, process) in &self.processes {
            let connections = self.connections.get_mut(pid).unwrap();
            connections.idle_since.get_or_insert(now);
            let uids = vec![process.uid..=if process.uid == 0 { Uid::MAX } else { process.uid }];
            let read = Connections { read_at: now, valid_at: now, uids, shm: process.shm, ..connections.clone() };
            self.seen_connections.insert(process.id, read);
        }
        let bits = |libraries: &[&str]| self.analyser.catalogue.library_bits(libraries).unwrap();
        let (python, torch) = (bits(PYTHON_LIBRARIES), bits(&[TORCH_LIBRARY]));
        let holder = |process: &Process| Holder {
            id: process.id,
            workload: process.workload.clone(),
            libraries: if self.without_torch.contains(&process.id.pid) { python } else { python | torch },
            valid_at: self.time.uptime,
            ..Holder::default()
        };
        let segment = |file: &File| Segment {
            id: SegmentId::file(file.device, file.inode),
            name: Name::new(&file.name),
            facts: Some(file.facts),
            holders: self
                .processes
                .keys()
                .zip(0..)
                .filter(|(pid, _)| file.holders.contains(pid))
                .map(|(_, index)| index)
                .collect(),
            ..Segment::default()
        };
        let listing = Arc::new(Listing { read_at: now, complete: true, ..Listing::default() });
        let inventory = Inventory {
            listed: self.time,
            segments: self.files.iter().map(segment).collect(),
            holders: self.processes.values().map(holder).collect(),
            connections: self.seen_connections.clone(),
            listings: [DEVICE, OTHER_DEVICE].into_iter().map(|device| (device, listing.clone())).collect(),
            ..Inventory::default()
        };
        let is_used = self.files.iter().any(|file| file.device == OTHER_DEVICE);
        let other_mount =
            is_used.then(|| Mount { id: "other:/dev/shm".into(), device: OTHER_DEVICE, ..Mount::default() });
        let snapshot = Snapshot {
            time: self.time,
            mounts: [self.mount.clone()].into_iter().chain(other_mount).collect(),
            processes: self.processes.values().cloned().map(Arc::new).collect(),
            exited: self.exited.clone(),
            watched_since: self.watched_since,
            inventory: inventory.into(),
            view: self.view.clone(),
            ..Snapshot::default()
        };
        self.analyser.analyse(snapshot, self.max_candidates, |_, candidates| {
            let hidden = |inode| self.files.iter().any(|file| file.inode == inode && file.hidden_holder);
            let answer = |inode| if hidden(inode) { KernelAnswer::Held } else { KernelAnswer::Unheld };
            candidates.iter().map(|candidate| answer(candidate.object.id.inode).into()).collect()
        })
    }

    /// The verdict of each file, in order of creation.
    pub fn verdicts(&mut self) -> Vec<Verdict> {
        self.analyse().segments().map(|(_, judgement)| judgement.verdict()).collect()
    }

    /// The reason for the newest file's verdict.
    pub fn reason(&mut self) -> String {
        let analysis = self.analyse();
        let (segment, judgement) = analysis.segments().last().unwrap();
        analysis.reason(segment, judgement)
    }
}
