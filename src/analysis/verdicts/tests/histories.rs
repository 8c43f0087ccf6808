//! Random lives of PyTorch jobs, against what the verdicts say at each step.
//!
//! The model knows what the verdicts cannot: a tensor is still needed while somebody holds it, or
//! while it is queued and the manager that it was registered with lives.

use fastrand::Rng;

use super::*;
use crate::model::Pid;

struct Job {
    workload: String,
    namespace: u32,
    /// The pid that its next process sees. Containers start at 1, so names collide across jobs.
    next_own_pid: Pid,
    manager: Pid,
    members: Vec<Pid>,
}

struct World {
    scene: Scene,
    random: Rng,
    jobs: Vec<Job>,
    /// The inode of each queued tensor, with its manager.
    queued: Vec<(u64, Pid)>,
    serial: u32,
}

impl World {
    fn spawn(&mut self, job: usize, command: &str, parent: Pid) -> Pid {
        let job = &mut self.jobs[job];
        let pid = self.scene.start_in(&job.workload, command);
        let process = self.scene.process(pid);
        (process.parent, process.pid_namespace) = (parent, Some(job.namespace));
        if job.namespace != 1 {
            process.own_pid = job.next_own_pid;
            job.next_own_pid += 1;
        }
        pid
    }

    fn start_job(&mut self) {
        self.serial += 1;
        let (workload, namespace) = match self.random.bool() {
            true => (format!("container-{}", self.serial), 1 + self.serial),
            false => (format!("unit-{}", self.random.u8(..2)), 1),
        };
        self.jobs.push(Job { workload, namespace, next_own_pid: 1, manager: 0, members: Vec::new() });
        let job = self.jobs.len() - 1;
        let main = self.spawn(job, "python", 1);
        self.jobs[job].manager = self.spawn(job, MANAGER, main);
        self.jobs[job].members.push(main);
    }

    fn kill_job(&mut self, job: usize) {
        let job = self.jobs.swap_remove(job);
        job.members.into_iter().chain([job.manager]).for_each(|pid| self.scene.exit(pid));
        self.queued.retain(|&(_, manager)| manager != job.manager);
    }

    fn act(&mut self) {
        if self.jobs.is_empty() || self.random.u8(..12) == 0 {
            return self.start_job();
        }
        let job = self.random.usize(..self.jobs.len());
        let manager = self.jobs[job].manager;
        let Some(&actor) = self.random.choice(&self.jobs[job].members) else { return self.kill_job(job) };
        match self.random.u8(..13) {
            0..3 => {
                self.serial += 1;
                let name = format!("torch_{}_{}", self.scene.process(actor).own_pid, self.serial);
                self.scene.create(actor, &name);
            }
            3..6 => {
                if let Some(file) = self.scene.files.iter_mut().find(|file| file.holders.contains(&actor)) {
                    file.holders.retain(|&holder| holder != actor);
                    self.queued.push((file.inode, manager));
                }
            }
            6 => {
                if let Some(at) = self.queued.iter().position(|&(_, its_manager)| its_manager == manager) {
                    let (inode, _) = self.queued.remove(at);
                    self.scene
                        .files
                        .iter_mut()
                        .find(|file| file.inode == inode)
                        .expect("a queued tensor was lost")
                        .holders
                        .push(actor);
                }
            }
            7 | 8 => {
                let child = self.spawn(job, "python", actor);
                self.jobs[job].members.push(child);
                self.scene
                    .files
                    .iter_mut()
                    .filter(|file| file.holders.contains(&actor))
                    .for_each(|file| file.holders.push(child));
            }
            9 => {
                self.jobs[job].members.retain(|&member| member != actor);
                self.scene.exit(actor);
            }
            10 => self.kill_job(job),
            _ => self.scene.pass(self.random.u64(..6)),
        }
    }

    /// Removes the orphans and returns how many there were.
    fn collect(&mut self, seed: u64) -> usize {
        let orphans: Vec<_> =
            self.scene.analyse().ledger.verdicts.orphans.iter().map(|orphan| orphan.object.id.inode).collect();
        for file in self.scene.files.extract_if(.., |file| orphans.contains(&file.inode)) {
            let needed = !file.holders.is_empty() || self.queued.iter().any(|&(inode, _)| inode == file.inode);
            assert!(!needed, "seed {seed}: {} was still needed", file.name);
        }
        orphans.len()
    }
}

#[test]
fn nothing_needed_is_an_orphan_and_in_the_end_all_garbage_is() {
    let (mut removed_beside_live_jobs, mut kept_while_queued) = (0, 0);
    for seed in 0..300 {
        // An agent sees every step. A command looks now and then, and remembers nothing.
        let is_agent = seed % 2 == 0;
        let scene = if is_agent { agent() } else { Scene::new() };
        let mut world = World { scene, random: Rng::with_seed(seed), jobs: Vec::new(), queued: Vec::new(), serial: 0 };
        for _ in 0..120 {
            world.act();
            if is_agent && world.random.u8(..20) == 0 {
                world.scene.step_clock(world.random.i64(-5000..5000));
            } else if !is_agent {
                world.scene.forget();
            }
            if is_agent || world.random.u8(..5) == 0 {
                let removed = world.collect(seed);
                removed_beside_live_jobs += if world.jobs.is_empty() { 0 } else { removed };
                kept_while_queued += world.queued.len();
            }
        }
        while !world.jobs.is_empty() {
            world.kill_job(0);
        }
        world.collect(seed);
        assert!(world.scene.files.is_empty(), "seed {seed}: garbage is left");
    }
    assert!(
        removed_beside_live_jobs > 500 && kept_while_queued > 500,
        "{removed_beside_live_jobs}, {kept_while_queued}"
    );
}
