//! Runs the BPF iterators and parses their output.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use aya::maps::{Array, Map, MapData};

use super::Unavailable;
use super::object::Object;
use super::records::{Hold, Record, Task, WalkEnd, process_id};
use super::sys::{self, Attachment};
use crate::model::{Device, FileFacts, HashMap, Pid, ProcessId, SegmentId};
use crate::probe::lock_pacing::{BPF_GAP_PER_BURST, LockPacer};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/iterators.o");

/// The kernel fills at most eight pages for each read.
const PAGES_PER_READ: usize = 8;
/// A read of mappings holds the process's mmap lock until it has this much output: about 40 segments.
const BYTES_UNDER_LOCK: usize = 4096;
/// Room for the processes that started since the last read.
const SPARE_TASKS: usize = 64;

/// Only the program that lists the processes is required. A method whose program is missing returns an error, and its
/// caller then reads /proc.
pub struct Iterators {
    processes: OwnedFd,
    /// The link of `processes` to every thread.
    all_tasks: OwnedFd,
    last_task_count: AtomicUsize,
    /// Whether the kernel can limit an iterator to one thread, as Linux 6.1 can.
    can_select_thread: bool,
    descriptors: Option<OwnedFd>,
    mappings: Option<OwnedFd>,
    unix_sockets: Option<OwnedFd>,
    lockless_walk: Option<OwnedFd>,
    /// What is not read through BPF, and why.
    shortfall: Option<String>,
    /// The position at which the next run of `lockless_walk` resumes. The mutex also guards that BPF program's static
    /// variables. A walk never blocks, so the mutex is held only briefly.
    walk_start: Mutex<Array<MapData, [u64; 2]>>,
}

/// A segment as one descriptor or mapping shows it.
pub struct DescribedSegment<'a> {
    pub id: SegmentId,
    pub facts: FileFacts,
    /// The path from the root of the file system, without the first slash.
    pub path: &'a [u8],
}

impl Iterators {
    pub(super) fn load() -> Result<Self, Unavailable> {
        let mut object = Object::new(OBJECT)?;
        let refused = |error| Unavailable::refused(&error);
        let processes = object.load("processes", Attachment::Iterator, "bpf_iter_task").map_err(refused)?;
        // No process has this pid.
        let can_select_thread = first_process(&processes, i32::MAX as Pid).map_err(refused)?.is_none();
        let mut shortfall = (!can_select_thread)
            .then(|| "segments are read through /proc, since BPF needs Linux 6.1 for that".to_string());
        let mut load_for_one_thread = |name, function| {
            let loaded = can_select_thread.then(|| object.load(name, Attachment::Iterator, function))?;
            // Linux 6.1 lacks what the lockless walk needs. The other iterators then read the same data.
            if let Err(error) = &loaded
                && error.kind() != ErrorKind::Unsupported
            {
                shortfall.get_or_insert_with(|| format!("the kernel refused the {name} iterator: {error}"));
            }
            loaded.ok()
        };
        Ok(Self {
            all_tasks: sys::link(processes.as_fd(), None).map_err(refused)?,
            processes,
            last_task_count: AtomicUsize::new(0),
            can_select_thread,
            descriptors: load_for_one_thread("descriptors", "bpf_iter_task_file"),
            mappings: load_for_one_thread("mappings", "bpf_iter_task_vma"),
            unix_sockets: load_for_one_thread("unix_sockets", "bpf_iter_task_file"),
            lockless_walk: load_for_one_thread("lockless_walk", "bpf_iter_task"),
            shortfall,
            walk_start: Mutex::new(
                Map::Array(object.take_map("resume")).try_into().map_err(|error| Unavailable::refused(&error))?,
            ),
        })
    }

    /// A sentence that says which iterators this kernel cannot run, if any.
    pub fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    /// Every process of this PID namespace, in order of pid.
    pub fn tasks(&self) -> io::Result<Vec<Task>> {
        let mut tasks = Vec::<Task>::with_capacity(self.last_task_count.load(Ordering::Relaxed) + SPARE_TASKS);
        let mut threads_cpu = HashMap::<Pid, u64>::default();
        let whole = each_record(sys::iterate(self.all_tasks.as_fd())?, |record| {
            match record {
                Record::Process(task) => tasks.push(task),
                Record::Thread(thread) => match tasks.last_mut().filter(|task| task.pid == thread.pid) {
                    Some(task) => task.cpu_ns += thread.cpu_ns,
                    None => *threads_cpu.entry(thread.pid).or_default() += thread.cpu_ns,
                },
                _ => return false,
            }
            true
        })?;
        if !whole {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        tasks.iter_mut().for_each(|task| task.cpu_ns += threads_cpu.remove(&task.pid).unwrap_or(0));
        // A thread that calls `exec` swaps ids with the main thread, so the iterator can miss the process.
        tasks.extend(threads_cpu.into_keys().map(Task::with_pid_only));
        // A process that exited during the read has pid 0.
        tasks.retain(|task| task.pid != 0);
        // The kernel lists them in this order, unless one of those races happened.
        if !tasks.is_sorted_by(|a, b| a.pid < b.pid) {
            tasks.sort_by_key(|task| task.pid);
            tasks.dedup_by_key(|task| task.pid);
        }
        self.last_task_count.store(tasks.len(), Ordering::Relaxed);
        Ok(tasks)
    }

    /// One process, with the CPU time of its main thread only.
    pub fn task(&self, pid: Pid) -> io::Result<Option<Task>> {
        if self.can_select_thread { first_process(&self.processes, pid) } else { Err(ErrorKind::Unsupported.into()) }
    }

    /// Maps the inode of each of a thread's Unix sockets to its peer's inode, or to 0.
    pub fn unix_peers(&self, thread: Pid) -> io::Result<HashMap<u64, u64>> {
        let mut peers = HashMap::default();
        each_record(run(self.unix_sockets.as_ref(), thread)?, |record| match record {
            Record::UnixSocket(socket) => peers.insert(socket.inode, socket.peer_inode).is_none(),
            _ => false,
        })?;
        Ok(peers)
    }

    /// Calls `held` for each descriptor or mapping of a segment. Its last argument is true if the segment is unlinked.
    /// Mappings of a segment that is also open may instead be passed to `mapped_again`, as a count for a device. Calls
    /// `other_file` with the names of other files that the BPF program reports. Does not take the process's mmap lock.
    /// Returns the number of mappings.
    ///
    /// On `None` the caller must discard what the callbacks received: the mappings changed meanwhile, the process or
    /// its main thread has exited, or Linux is older than 6.4.
    pub fn lockless_walk(
        &self,
        id: ProcessId,
        mut held: impl FnMut(Hold, SegmentId, bool),
        mut mapped_again: impl FnMut(Device, u32),
        mut other_file: impl FnMut(&[u8]),
    ) -> io::Result<Option<u64>> {
        let Some(program) = &self.lockless_walk else { return Ok(None) };
        let link = sys::link(program.as_fd(), Some(id.pid))?;
        let mut from = self.walk_start.lock().map_err(|_| ErrorKind::Other)?;
        let (mut mappings, mut first_state, mut next) = (0, None, [0; 2]);
        loop {
            from.set(0, next, 0).map_err(io::Error::other)?;
            let mut end = None;
            each_record(sys::iterate(link.as_fd())?, |record| {
                match record {
                    Record::Held { how, id, unlinked } => held(how, id, unlinked),
                    Record::MappedAgain { device, count } => mapped_again(device, count),
                    Record::OtherFile { name, .. } => other_file(name),
                    Record::WalkEnd(ended) => end = Some(ended),
                    _ => {}
                }
                true
            })?;
            let is_unchanged = |end: &WalkEnd| {
                process_id(id.pid, end.state.start_ns) == id && *first_state.get_or_insert(end.state) == end.state
            };
            let Some(end) = end.filter(is_unchanged) else { return Ok(None) };
            mappings += u64::from(end.mappings_seen);
            match end.outcome {
                WalkEnd::MORE if { end.next } > next => next = end.next,
                WalkEnd::DONE if mappings == u64::from(end.state.mappings) => return Ok(Some(mappings)),
                _ => return Ok(None),
            }
        }
    }

    /// Visits the segment of each of the main thread's descriptors, or of each mapping, with its name and
    /// size. Reading mappings takes the process's mmap lock, in short bursts.
    pub fn describe(
        &self,
        pid: Pid,
        how: Hold,
        mut segment: impl FnMut(DescribedSegment),
        mut other_file: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let program = if how == Hold::Descriptor { &self.descriptors } else { &self.mappings };
        // A segment's record is followed by one record for each parent folder, innermost first. So its path is
        // complete only when a record of another kind arrives.
        let (mut pending, mut path) = (None, Vec::new());
        let mut last_position = None;
        let pacer = (how == Hold::Mapping).then(|| LockPacer::new(pid, BPF_GAP_PER_BURST));
        each_record_paced(run(program.as_ref(), pid)?, pacer, |record| {
            if let Record::Folder(name) = record {
                path.splice(..0, name.iter().chain(b"/").copied());
                return false;
            }
            if let Some((id, facts)) = pending.take() {
                segment(DescribedSegment { id, facts, path: &path });
            }
            let mut is_new =
                |position| (last_position < Some(position)).then(|| last_position = Some(position)).is_some();
            match record {
                Record::Segment { position, id, facts, name } if is_new(position) => {
                    pending = Some((id, facts));
                    name.clone_into(&mut path);
                }
                Record::OtherFile { position, name } if is_new(position) => other_file(name),
                _ => return false,
            }
            true
        })?;
        if let Some((id, facts)) = pending {
            segment(DescribedSegment { id, facts, path: &path });
        }
        Ok(())
    }
}

/// Opens the output of a program for one thread.
fn run(program: Option<&OwnedFd>, thread: Pid) -> io::Result<File> {
    let link = sys::link(program.ok_or(ErrorKind::Unsupported)?.as_fd(), Some(thread))?;
    sys::iterate(link.as_fd())
}

fn first_process(processes: &OwnedFd, pid: Pid) -> io::Result<Option<Task>> {
    let mut found = None;
    each_record(run(Some(processes), pid)?, |record| match record {
        Record::Process(task) if found.is_none() => found.replace(task).is_none(),
        _ => false,
    })?;
    Ok(found)
}

fn each_record(output: File, visit: impl FnMut(Record) -> bool) -> io::Result<bool> {
    each_record_paced(output, None, visit)
}

/// Visits each record, and returns whether the end record was read.
///
/// `visit` returns whether the record was new. An iterator over one task restarts partway if it is read
/// past its end, or if its end record did not fit. So the loop also ends at a short read, if no record
/// has been new since the previous short read.
fn each_record_paced(
    mut output: File,
    mut pacer: Option<LockPacer>,
    mut visit: impl FnMut(Record) -> bool,
) -> io::Result<bool> {
    thread_local! {
        static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; PAGES_PER_READ * rustix::param::page_size()].into();
    }
    BUFFER.with_borrow_mut(|buffer| {
        let (mut filled, mut anything_new) = (0, false);
        loop {
            let wanted = if pacer.is_some() { BYTES_UNDER_LOCK } else { buffer.len() - filled };
            let free = buffer.get_mut(filled..filled + wanted).ok_or(ErrorKind::InvalidData)?;
            let length =
                match pacer.as_mut().map(|pacer| pacer.read(&mut output, free)).unwrap_or_else(|| output.read(free)) {
                    // The kernel pauses after a million objects without output.
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                    length => length?,
                };
            let mut unparsed = &buffer[..filled + length];
            let mut rest = unparsed.len();
            while let Some(record) = Record::read(&mut unparsed) {
                rest = unparsed.len();
                match record {
                    Record::End => return Ok(true),
                    record => anything_new |= visit(record),
                }
            }
            // A full read may end inside a record. The next read returns the rest.
            buffer.copy_within(filled + length - rest..filled + length, 0);
            filled = rest;
            if (length < wanted || length == 0) && !std::mem::take(&mut anything_new) {
                return if rest == 0 { Ok(false) } else { Err(ErrorKind::InvalidData.into()) };
            }
        }
    })
}
