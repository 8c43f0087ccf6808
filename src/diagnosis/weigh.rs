//! What the measurements say for or against one cause.
//!
//! A watched job's peaks can rule a cause out. The machine as it is now cannot, by its limits
//! alone: the job may have run under other limits, or elsewhere.

use nix::sys::signal::Signal;

use super::log::{LogMatch, Role};
use super::measured::{bytes_of, number_of};
use super::{Measured, ProcessUsage, ShmFile};
use crate::model::{Cause, Usage};
use crate::producers::torch_name::is_generated;
use crate::text;

/// A usage ratio that counts as the limit reached.
pub const FULL: f64 = 0.95;
/// Enough beside an error that points the same way, since samples miss the last moments.
pub const NEARLY_FULL: f64 = 0.8;
/// More descriptors, mappings or files than a job gains between two samples.
const OUT_OF_REACH: u64 = 20_000;
/// More descriptors than a process opens without one sample showing the climb.
const UNSEEN_FDS: u64 = 4096;
/// Less room than this can be filled and freed between two samples; the second only with bad luck.
const UNSEEN_BYTES: [u64; 2] = [32 << 20, 1 << 30];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lean {
    #[default]
    Neutral,
    Doubts,
    RulesOut,
    Supports,
    Confirms,
}

#[derive(Default)]
pub struct Weight {
    pub lean: Lean,
    pub evidence: Vec<String>,
    /// The part of the evidence that speaks against the cause.
    pub against: Vec<String>,
}

struct CauseScorer<'a> {
    measured: &'a Measured,
    sightings: &'a [&'a LogMatch],
    weight: Weight,
}

pub fn weigh(cause: Cause, sightings: &[&LogMatch], measured: &Measured) -> Weight {
    let mut scales = CauseScorer { measured, sightings, weight: Weight::default() };
    for hit in measured.hits.iter().filter(|hit| hit.cause == cause).take(1) {
        scales.add(Lean::Confirms, hit.description.clone());
    }
    if scales.weight.lean != Lean::Confirms {
        for hit in measured.nearby_hits.iter().filter(|hit| hit.cause == cause).take(1) {
            scales.add(Lean::Supports, hit.description.clone());
        }
    }
    match cause {
        Cause::ShmFull => scales.shm_bytes(),
        Cause::ShmInodes => scales.shm_inodes(),
        Cause::FdLimit => scales.descriptors(),
        Cause::MapCount => scales.mappings(),
        Cause::AddressSpace => scales.address_space(),
        Cause::MemoryLimit => scales.memory(),
        Cause::NodeMemory => scales.node_memory(),
        Cause::SystemFdLimit => scales.system_descriptors(),
        Cause::StaleName => scales.stale_name(),
        Cause::RemovedExternally => scales.removed(),
        Cause::Permission => scales.permission(),
        Cause::ShmMissing => scales.missing(),
        Cause::NotSharedMemory => scales.other_mapped_file(),
        _ => {}
    }
    scales.weight
}

/// Whether a bus error is all that points at a cause.
pub fn is_bus_error(sightings: &[&LogMatch], measured: &Measured) -> bool {
    let mut telling = sightings.iter().filter(|sighting| sighting.role < Role::Symptom).peekable();
    match telling.peek() {
        Some(_) => telling.all(|sighting| sighting.message.bus_error),
        None => measured.job.is_some_and(|job| job.ending.by_signal(Signal::SIGBUS)),
    }
}

/// What a /dev/shm that the watched job left all but untouched says of its having been full.
pub fn lean_of_idle_shm(measured: &Measured) -> Lean {
    let is_idle = |usage: &Usage| usage.ratio() < 0.5 && measured.own_shm_bytes().is_some_and(|own| own < 1 << 20);
    match measured.shm_bytes.filter(is_idle).map(Usage::free) {
        Some(free) if free >= UNSEEN_BYTES[1] => Lean::RulesOut,
        Some(free) if free >= UNSEEN_BYTES[0] => Lean::Doubts,
        _ => Lean::Neutral,
    }
}

impl<'a> CauseScorer<'a> {
    fn add(&mut self, lean: Lean, evidence: String) {
        self.weight.lean = self.weight.lean.max(lean);
        if matches!(lean, Lean::Doubts | Lean::RulesOut) {
            self.weight.against.push(evidence.clone());
        }
        self.weight.evidence.push(evidence);
    }

    fn watched(&self) -> bool {
        self.measured.job.is_some()
    }

    /// A full resource confirms only an error that points at it; without one it may be chance.
    fn lean_of_usage(&self, usage: Usage) -> Lean {
        let pointed_at = self.sightings.iter().any(|sighting| sighting.role < Role::Symptom);
        match usage.ratio() {
            FULL.. if pointed_at => Lean::Confirms,
            NEARLY_FULL.. if pointed_at && self.watched() => Lean::Confirms,
            NEARLY_FULL.. if !self.sightings.is_empty() => Lean::Supports,
            _ => Lean::Neutral,
        }
    }

    fn lean_of_count(&self, usage: Usage) -> Lean {
        match self.lean_of_usage(usage) {
            Lean::Neutral if self.watched() && usage.ratio() < 0.5 && usage.free() > OUT_OF_REACH => Lean::RulesOut,
            lean => lean,
        }
    }

    fn is_proved_by_text(&self, cause: Cause) -> bool {
        self.sightings.iter().any(|sighting| sighting.message.proves(cause))
    }

    fn names(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.sightings.iter().flat_map(|sighting| &sighting.names)
    }

    fn named_files(&self) -> impl Iterator<Item = &'a ShmFile> + use<'a> {
        let measured = self.measured;
        self.names().filter_map(|name| measured.file(name))
    }

    /// The counter in a name, if it stopped just short of `limit`, as it does in a process that
    /// kept all that it made. `others` is how much of the limit the process may have spent otherwise.
    fn counter_just_under(&self, limit: u64, others: u64) -> Option<u64> {
        let near = limit.saturating_sub(others.min(limit / 4))..=limit;
        self.sightings.iter().filter_map(|sighting| sighting.counter).find(|counter| near.contains(counter))
    }

    fn shm_bytes(&mut self) {
        let Some(usage) = self.measured.shm_bytes else { return };
        let bus_error = self.measured.job.is_some_and(|job| job.ending.by_signal(Signal::SIGBUS));
        let lean = if bus_error && usage.ratio() >= NEARLY_FULL { Lean::Confirms } else { self.lean_of_usage(usage) };
        if self.watched() {
            let roomy = lean == Lean::Neutral && usage.free() > 8 << 30 && usage.ratio() < 0.25;
            let idle = if is_bus_error(self.sightings, self.measured) { lean_of_idle_shm(self.measured) } else { lean };
            self.add(
                idle.max(if roomy { Lean::Doubts } else { lean }),
                format!("/dev/shm peaked at {}.", bytes_of(usage)),
            );
        } else {
            self.add(lean, format!("/dev/shm here now holds {}.", bytes_of(usage)));
        }
        if let Some(others) = self.measured.shm_bytes_of_others.filter(|&others| others > usage.limit / 4) {
            self.add(Lean::Neutral, format!("{} of that was not this job's.", text::bytes(others)));
        }
        let started = self.measured.job.map(|job| job.started);
        let left_by_job = self.measured.files.iter().filter(|file| started.is_some_and(|started| file.born >= started));
        let unfilled = |file: &ShmFile| file.size_bytes.saturating_sub(file.allocated_bytes);
        // The room has come back since, but a file that the error names still shows the refusal.
        let refused = self.named_files().find(|file| unfilled(file) > 0 && self.is_proved_by_text(Cause::ShmFull));
        let too_large = || self.named_files().chain(left_by_job).find(|file| unfilled(file) > usage.free());
        if let Some(file) = refused.or_else(too_large) {
            let (name, size) = (&file.name, text::bytes(file.size_bytes));
            self.add(
                Lean::Confirms,
                format!("The job left /dev/shm/{name}: {size} asked for, more than there was room for."),
            );
        } else if let Some(asked) = self.asked_bytes().filter(|&asked| asked > usage.limit) {
            let lean = if self.watched() { Lean::Confirms } else { Lean::Supports };
            self.add(lean, format!("The job asked for {} at once, more than all of /dev/shm.", text::bytes(asked)));
        }
    }

    fn other_mapped_file(&mut self) {
        let Some(usage) = self.measured.shm_bytes.filter(|_| is_bus_error(self.sightings, self.measured)) else {
            return;
        };
        let lean = match lean_of_idle_shm(self.measured) {
            Lean::RulesOut => Lean::Supports,
            Lean::Doubts => Lean::Neutral,
            _ => return,
        };
        self.add(lean, format!("The job got SIGBUS, yet /dev/shm was never seen above {}.", bytes_of(usage)));
    }

    fn asked_bytes(&self) -> Option<u64> {
        self.sightings.iter().filter_map(|sighting| sighting.bytes).chain(self.measured.largest_segment_bytes).max()
    }

    fn shm_inodes(&mut self) {
        let Some(usage) = self.measured.shm_inodes else { return };
        // A job's peak may be from halfway up, and holds segments that the counter counts too.
        let room = self.measured.shm_inodes_at_start.map_or(usage.free(), |used| usage.limit.saturating_sub(used));
        let counter = self.counter_just_under(room, 8).filter(|_| usage.free() > 0);
        let made = self.sightings.iter().find_map(|sighting| sighting.counter).unwrap_or(0);
        let lean = match self.lean_of_count(usage) {
            Lean::Neutral | Lean::Supports if counter.is_some() => Lean::Confirms,
            Lean::Neutral if usage.free() > OUT_OF_REACH + made && usage.ratio() < 0.5 => Lean::Doubts,
            lean => lean,
        };
        let when = if self.watched() { "peaked at" } else { "here now has" };
        self.add(lean, format!("/dev/shm {when} {} files.", number_of(usage)));
        if let Some(counter) = counter {
            self.add(lean, format!("The counter in the name is {}, which uses up the rest.", text::number(counter)));
        }
    }

    fn descriptors(&mut self) {
        let (process, limit) = (self.measured.fds.as_ref(), self.measured.fd_limit());
        self.per_process(process, limit, "open files", "ulimit -n", 64);
        let only_an_errno = !self.sightings.is_empty() && self.sightings.iter().all(|one| one.message.is_bare_errno());
        let usage = limit.map(|limit| Usage { used: process.map_or(0, |process| process.usage.used), limit });
        let far_off = usage.is_some_and(|usage| usage.free() > UNSEEN_FDS && usage.ratio() < 0.05);
        if self.watched() && only_an_errno && self.weight.lean < Lean::Supports {
            // Never ruled out: a process too brief to be seen may have had a lower limit.
            self.weight.lean = Lean::Neutral;
            if far_off {
                self.add(Lean::Doubts, "No process of the job was seen anywhere near that limit.".into());
            }
        }
    }

    fn mappings(&mut self) {
        let (process, limit) = (self.measured.mappings.as_ref(), self.measured.mapping_limit());
        self.per_process(process, limit, "memory mappings", "vm.max_map_count", 5000);
    }

    fn per_process(
        &mut self,
        process: Option<&ProcessUsage>,
        limit: Option<u64>,
        noun: &str,
        setting: &str,
        others: u64,
    ) {
        let Some(limit) = limit else { return };
        match process {
            Some(process) => {
                let had = if self.watched() { "was seen with" } else { "has" };
                let usage = number_of(process.usage);
                self.add(self.lean_of_count(process.usage), format!("{process} {had} {usage} {noun} ({setting})."));
                self.weight.evidence.extend(tensors_of(process));
            }
            None => self.add(Lean::Neutral, format!("The limit here is {} {noun} ({setting}).", text::number(limit))),
        }
        if self.weight.lean != Lean::Confirms
            && let Some(counter) = self.counter_just_under(limit, others)
        {
            let counter = text::number(counter);
            self.add(
                Lean::Confirms,
                format!("The counter in the name says that the process had shared {counter} tensors."),
            );
        }
    }

    fn address_space(&mut self) {
        let asked = self.sightings.iter().find_map(|sighting| sighting.bytes).unwrap_or(0);
        if let Some(process) = &self.measured.address_space {
            let wanted = Usage { used: process.usage.used.saturating_add(asked), ..process.usage };
            let usage = bytes_of(process.usage);
            // A request of unknown size meets this limit before it meets the memory's.
            let is_tighter = self.measured.memory_ceiling().is_some_and(|memory| wanted.limit < memory);
            let least = if asked == 0 && is_tighter { Lean::Supports } else { Lean::Neutral };
            self.add(
                self.lean_of_usage(wanted).max(least),
                format!("{process} was seen with {usage} of address space (ulimit -v)."),
            );
        } else if let Some(limit) = self.measured.limits.address_space {
            let lean = if asked > limit / 2 { Lean::Confirms } else { Lean::Supports };
            self.add(lean, format!("Address space here is limited to {} (ulimit -v).", text::bytes(limit)));
        } else if self.watched() {
            self.add(Lean::Doubts, "The job was not seen to have a limit on address space (ulimit -v).".into());
        }
    }

    fn memory(&mut self) {
        let Some(usage) = self.measured.memory else { return };
        if self.watched() {
            // Only the kernel's count of OOM kills confirms: anyone can send SIGKILL.
            self.add(self.lean_of_usage(usage).min(Lean::Supports), format!("Memory peaked at {}.", bytes_of(usage)));
        } else {
            self.add(Lean::Neutral, format!("Memory here is now at {}.", bytes_of(usage)));
        }
        if let Some(shared) = self.measured.memory_shared_bytes.filter(|&shared| shared > usage.limit / 10) {
            self.add(Lean::Neutral, format!("{} of that is shared memory, which counts too.", text::bytes(shared)));
        }
    }

    fn node_memory(&mut self) {
        if let Some(usage) = self.measured.node_memory.filter(|_| self.watched()) {
            let lean = if usage.ratio() < 0.5 { Lean::Doubts } else { self.lean_of_usage(usage).min(Lean::Supports) };
            self.add(lean, format!("The node's memory peaked at {}.", bytes_of(usage)));
        }
    }

    fn system_descriptors(&mut self) {
        if let Some(usage) = self.measured.system_fds {
            self.add(
                self.lean_of_usage(usage),
                format!("This node has {} files open (fs.file-max).", number_of(usage)),
            );
        }
    }

    fn stale_name(&mut self) {
        let started = self.measured.job.map(|job| job.started);
        let is_older = |file: &&ShmFile| !file.too_young && started.is_none_or(|started| file.born < started);
        if let Some(file) = self.named_files().find(is_older) {
            let (name, age) = (&file.name, text::duration(file.age));
            let before = if self.watched() { ", before the job started" } else { "" };
            self.add(Lean::Confirms, format!("/dev/shm/{name} exists, and was made {age} ago{before}."));
        } else if let Some(file) = self.named_files().next() {
            self.add(Lean::Doubts, format!("/dev/shm/{} exists, but is too young to have been in the way.", file.name));
        } else if let Some(name) = self.absent_name() {
            self.add(Lean::Doubts, format!("/dev/shm/{name} does not exist here now."));
        }
    }

    fn absent_name(&self) -> Option<&'a String> {
        self.names().find(|name| self.measured.absent_files.contains(name))
    }

    fn removed(&mut self) {
        let usual = |sighting: &&LogMatch| {
            sighting.message.causes().next().is_some_and(|(cause, _)| cause == Cause::RemovedExternally)
        };
        let text_says_so = self.sightings.iter().any(usual);
        if let Some(file) = self.named_files().next() {
            self.add(
                Lean::Doubts,
                format!("/dev/shm/{} is still here, so nothing removed it from this /dev/shm.", file.name),
            );
        } else if let Some(name) = self.absent_name().filter(|_| text_says_so && self.measured.shm_bytes.is_some()) {
            if self.measured.vanished_files.contains(name) {
                self.add(Lean::Confirms, format!("/dev/shm/{name} was there while the job ran, and then was not."));
            } else if is_generated(name) {
                let lean = if self.watched() { Lean::Confirms } else { Lean::Neutral };
                self.add(lean, format!("/dev/shm is mounted here, and {name} is not in it."));
            } else {
                self.add(Lean::Doubts, format!("/dev/shm/{name} is not here, but nothing shows that it ever was."));
            }
        }
        if let Some(source) = &self.measured.remove_ipc {
            let evidence =
                format!("logind deletes a user's files in /dev/shm at their last logout: RemoveIPC is on ({source}).");
            self.add(Lean::Neutral, evidence);
        }
    }

    fn permission(&mut self) {
        if let Some((file, owner)) = self.named_files().find_map(|file| Some((file, file.closed_by.as_ref()?))) {
            self.add(Lean::Confirms, format!("/dev/shm/{} exists, with {owner}.", file.name));
        } else if let Some(why) = &self.measured.shm_closed_by {
            self.add(Lean::Confirms, format!("This user cannot create files in /dev/shm: {why}."));
        } else if self.measured.shm_bytes.is_some() {
            self.add(Lean::Doubts, "This user can create files in /dev/shm here.".into());
        }
    }

    fn missing(&mut self) {
        if self.measured.shm_is_missing {
            self.add(Lean::Confirms, "There is no /dev/shm here.".into());
        } else if self.measured.shm_bytes.is_some() {
            self.add(if self.watched() { Lean::RulesOut } else { Lean::Doubts }, "/dev/shm is mounted here.".into());
        }
    }
}

/// What a process's descriptors or mappings are, if a fair part of them are tensors.
pub fn tensors_of(process: &ProcessUsage) -> Option<String> {
    let tensors = process.tensors.filter(|&tensors| tensors > (process.usage.used / 4).min(OUT_OF_REACH))?;
    let origin = match process.received_tensors {
        Some(received) if received > tensors / 2 => "received from other processes and still referenced",
        Some(_) => "that it moved to shared memory itself",
        None => "in shared memory",
    };
    Some(format!("{} of them are PyTorch tensors {origin}.", text::number(tensors.min(process.usage.used))))
}
