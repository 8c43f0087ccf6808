//! Simulates random PyTorch jobs, and checks that no tensor that is still needed becomes an orphan.
//!
//! The model follows PyTorch's source, and knows facts that the verdicts cannot see. A process starts a manager if it
//! has none. It connects to the manager of each tensor that it receives, and registers its own tensors with the manager
//! that it connected to last. Processes change their uid and mount, containers repeat each other's pids, and many
//! events happen between two scans.

use fastrand::Rng;

use super::*;
use crate::analysis::verdicts::simulated_node::OTHER_DEVICE;
use crate::model::{HashMap, Pid, Process};

struct Message {
    inode: u64,
    receiver: Pid,
}

struct Simulation {
    node: SimulatedNode,
    random: Rng,
    /// Every process but the managers, with the managers that it is connected to.
    clients: std::collections::BTreeMap<Pid, Vec<Pid>>,
    manager_of: HashMap<u64, Pid>,
    queued: Vec<Message>,
    /// The last pid given out in each container. They all start at 1.
    last_own_pid: HashMap<u32, Pid>,
    serial: u32,
}

impl Simulation {
    fn spawn(&mut self, command: &str, parent: &Process) -> Pid {
        let pid = self.node.start(command);
        let in_container = parent.pid_namespace.filter(|&namespace| namespace != 1);
        let own_pid =
            in_container.map_or(pid, |one| *self.last_own_pid.entry(one).and_modify(|last| *last += 1).or_insert(1));
        let child = self.node.process(pid);
        *child = Process { id: child.id, command: command.into(), parent: parent.id.pid, own_pid, ..parent.clone() };
        pid
    }

    fn start_job(&mut self) {
        self.serial += 1;
        let namespace = if self.random.bool() { 1 + self.serial } else { 1 };
        let launcher = Process {
            pid_namespace: Some(namespace),
            workload: Arc::new(WorkloadId::new(crate::model::WorkloadKind::Unit, format!("job-{}", self.serial))),
            uid: self.random.choice([0, 1000, 1000, 2000]).unwrap(),
            shm: ShmMount::On(self.random.choice([DEVICE, DEVICE, DEVICE, OTHER_DEVICE]).unwrap()),
            ..Process::default()
        };
        let main = self.spawn("python", &launcher);
        self.clients.insert(main, Vec::new());
    }

    fn connect(&mut self, client: Pid, manager: Pid) {
        if !self.clients[&client].contains(&manager) {
            self.clients.get_mut(&client).unwrap().push(manager);
            self.node.connect(client, manager);
        }
        self.node.wake(manager);
    }

    fn is_alive(&self, pid: Pid) -> bool {
        self.node.processes.contains_key(&pid)
    }

    fn create(&mut self, creator: Pid) -> Option<u64> {
        let process = self.node.process(creator).clone();
        let manager = self.clients[&creator].last().copied().unwrap_or_else(|| self.spawn(MANAGER, &process));
        self.is_alive(manager).then_some(())?;
        self.connect(creator, manager);
        self.serial += 1;
        let inode = self.node.create(creator, &format!("torch_{}_{}", process.own_pid, self.serial)).inode;
        self.manager_of.insert(inode, manager);
        Some(inode)
    }

    fn send(&mut self, sender: Pid, inode: u64) {
        let receivers = self.clients.keys().copied().filter(|&pid| self.can_open(pid, inode));
        let receivers: Vec<_> = receivers.collect();
        self.queued.extend(self.random.choice(receivers).map(|receiver| Message { inode, receiver }));
        self.file(inode).holders.retain(|&holder| holder != sender);
    }

    fn receive(&mut self, receiver: Pid) {
        let Some(at) = self.queued.iter().position(|message| message.receiver == receiver) else { return };
        let message = self.queued.remove(at);
        if self.is_deliverable(&message) {
            self.connect(receiver, self.manager_of[&message.inode]);
            self.file(message.inode).holders.push(receiver);
        }
    }

    fn fork(&mut self, parent: Pid) -> Pid {
        let process = self.node.process(parent).clone();
        let child = self.spawn("python", &process);
        self.clients.insert(child, Vec::new());
        for manager in self.clients[&parent].clone() {
            self.clients.get_mut(&child).unwrap().push(manager);
            if self.is_alive(manager) {
                self.node.connect(child, manager);
            }
        }
        let inherited = self.node.files.iter_mut().filter(|file| file.holders.contains(&parent));
        inherited.for_each(|file| file.holders.push(child));
        child
    }

    fn exit(&mut self, pid: Pid) {
        self.clients.remove(&pid);
        self.node.exit(pid);
    }

    /// Kills the job with its managers, as killing a cgroup does.
    fn kill_job_of(&mut self, member: Pid) {
        let workload = self.node.process(member).workload.clone();
        let members = self.node.processes.values().filter(|process| process.workload == workload);
        members.map(|process| process.id.pid).collect::<Vec<_>>().into_iter().for_each(|pid| self.exit(pid));
    }

    fn file(&mut self, inode: u64) -> &mut simulated_node::File {
        self.node.files.iter_mut().find(|file| file.inode == inode).unwrap()
    }

    fn can_open(&self, pid: Pid, inode: u64) -> bool {
        let file = self.node.files.iter().find(|file| file.inode == inode);
        let process = self.node.processes.get(&pid);
        file.zip(process)
            .is_some_and(|(file, one)| one.shm == ShmMount::On(file.device) && [0, file.facts.uid].contains(&one.uid))
    }

    /// A message needs a live manager, and both the receiver and a process of the manager's job must be able to open
    /// the file. As in `docs/safety.md`, that job is the manager and its clients.
    fn is_deliverable(&self, &Message { inode, receiver }: &Message) -> bool {
        let manager = self.manager_of[&inode];
        let clients = self.clients.iter().filter(|(_, managers)| managers.contains(&manager)).map(|(&pid, _)| pid);
        self.is_alive(manager)
            && self.can_open(receiver, inode)
            && clients.chain([manager]).any(|pid| self.can_open(pid, inode))
    }

    /// Performs one random action. Returns whether the agent is sure to scan before the next.
    fn act(&mut self) -> bool {
        let actors: Vec<_> = self.clients.keys().copied().collect();
        let Some(actor) = self.random.choice(actors).filter(|_| self.random.u8(..14) != 0) else {
            // Importing PyTorch takes over a second, so the agent always scans before a new job creates a tensor.
            self.start_job();
            return true;
        };
        match self.random.u8(..20) {
            0..3 => drop(self.create(actor)),
            3..6 => {
                let held = self.node.files.iter().find(|file| file.holders.contains(&actor)).map(|file| file.inode);
                held.into_iter().for_each(|inode| self.send(actor, inode));
            }
            6..9 => self.receive(actor),
            9 => drop(self.fork(actor)),
            10 | 11 => {
                // Between two scans, the actor or a new child receives a message, may change its uid, sends a tensor
                // and exits.
                let worker = if self.random.bool() { self.fork(actor) } else { actor };
                self.queued
                    .iter_mut()
                    .filter(|one| one.receiver == actor)
                    .take(1)
                    .for_each(|one| one.receiver = worker);
                self.receive(worker);
                if self.random.u8(..3) == 0 {
                    self.node.process(worker).uid = 2000;
                }
                self.create(worker).into_iter().for_each(|inode| self.send(worker, inode));
                self.exit(worker);
            }
            12 => self.node.process(actor).uid = self.random.choice([1000, 2000]).unwrap(),
            13 => self.node.process(actor).shm = ShmMount::On(self.random.choice([DEVICE, OTHER_DEVICE]).unwrap()),
            14 => self.exit(actor),
            15 => self.kill_job_of(actor),
            _ => {
                self.node.advance(self.random.u64(1..6));
                return true;
            }
        }
        false
    }

    /// Removes the orphans. Returns how many there were, or the name of one that was still needed.
    fn collect(&mut self) -> Result<usize, String> {
        let orphans: Vec<_> =
            self.node.analyse().inventory.verdicts.orphans.iter().map(|orphan| orphan.object.id.inode).collect();
        for &inode in &orphans {
            let is_queued = self.queued.iter().any(|message| message.inode == inode && self.is_deliverable(message));
            if is_queued || !self.file(inode).holders.is_empty() {
                return Err(self.file(inode).name.clone());
            }
        }
        self.node.files.retain(|file| !orphans.contains(&file.inode));
        Ok(orphans.len())
    }
}

#[derive(Debug, Default)]
struct Coverage {
    removed_while_managers_ran: usize,
    kept_while_queued: usize,
    with_several_managers: usize,
}

fn simulate(seed: u64, coverage: &mut Coverage) -> Result<(), String> {
    // An agent scans often. A command scans occasionally, and has no history.
    let is_agent = !seed.is_multiple_of(4);
    let (node, random) = (if is_agent { agent() } else { SimulatedNode::new() }, Rng::with_seed(seed));
    let (clients, manager_of, queued, last_own_pid, serial) = Default::default();
    let mut simulation = Simulation { node, random, clients, manager_of, queued, last_own_pid, serial };
    for _ in 0..120 {
        let is_sure_to_scan = simulation.act();
        if is_agent && simulation.random.u8(..60) == 0 {
            simulation.node.step_clock(simulation.random.i64(-5000..5000));
        } else if !is_agent {
            simulation.node.forget_history();
        }
        if (is_agent && is_sure_to_scan) || simulation.random.u8(..4) == 0 {
            let removed = simulation.collect()?;
            let has_manager = simulation.node.processes.len() > simulation.clients.len();
            coverage.removed_while_managers_ran += if has_manager { removed } else { 0 };
            coverage.kept_while_queued +=
                simulation.queued.iter().filter(|message| simulation.is_deliverable(message)).count();
            coverage.with_several_managers += simulation.clients.values().filter(|managers| managers.len() > 1).count();
        }
    }
    while let Some(&pid) = simulation.node.processes.keys().next() {
        simulation.kill_job_of(pid);
    }
    simulation.collect()?;
    assert!(simulation.node.files.is_empty(), "seed {seed}: garbage is left");
    Ok(())
}

#[test]
fn a_needed_tensor_is_never_an_orphan_and_all_garbage_is_finally_removed() {
    let mut coverage = Coverage::default();
    let lost: Vec<_> = (0..1000).filter_map(|seed| Some((seed, simulate(seed, &mut coverage).err()?))).collect();
    assert!(lost.is_empty(), "{} seeds lost a tensor that was still needed, such as {:?}", lost.len(), lost[0]);
    assert!(
        coverage.removed_while_managers_ran.min(coverage.kept_while_queued).min(coverage.with_several_managers) > 500,
        "{coverage:?}"
    );
}
