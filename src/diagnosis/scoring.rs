//! Scores one cause against the evidence.
//!
//! A watched job's peaks can rule a cause out. The host's current limits cannot, because the job may
//! have run under other limits or on another host. The thresholds here are estimates.

use nix::sys::signal::Signal;

use super::evidence::{Evidence, MatchedIncident, ProcessUsage, bytes_text, count_text};
use super::incident_matching::SAME_FAILURE_WITHIN;
use super::log::{Log, LogMatch, Role};
use super::{advice, own_removals};
use crate::model::{Cause, ShmFile, Usage};
use crate::producers::torch_name::is_generated;
use crate::text;

/// At this usage ratio, a limit counts as reached.
pub const FULL: f64 = 0.95;
/// With an error that points to the same limit, this ratio is enough: samples miss the last moments.
pub const NEARLY_FULL: f64 = 0.8;
/// A sampled peak of descriptors, mappings or files must be at least this far below its limit to rule a cause out.
const MAX_UNSEEN_COUNT: u64 = 20_000;
/// If the log has only a bare errno, a peak this many descriptors below the limit counts against `fd_limit`.
const MAX_UNSEEN_FDS: u64 = 4096;
/// A job can easily fill and free this much of /dev/shm between two samples.
const USUAL_UNSEEN_BYTES: u64 = 32 << 20;
/// A job fills and frees up to this much between two samples only rarely.
const MAX_UNSEEN_BYTES: u64 = 1 << 30;
/// If every sample showed this much free, /dev/shm was probably never full, even if the job used it heavily.
const AMPLE_FREE_BYTES: u64 = 8 << 30;
/// A job that used less of /dev/shm than this kept only locks and the like there.
const IDLE_SHM_BYTES: u64 = 1 << 20;
// How much of each limit a PyTorch process may spend on things other than tensors.
const OTHER_INODES: u64 = 8;
const OTHER_FDS: u64 = 64;
const OTHER_MAPPINGS: u64 = 5000;

/// What a fact says about a cause. Several facts combine to the greatest score, so `Supports` overrides `RulesOut`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Score {
    #[default]
    Neutral,
    Doubts,
    RulesOut,
    Supports,
    Confirms,
}

#[derive(Default)]
pub struct Assessment {
    pub score: Score,
    /// Sentences for the report.
    pub facts: Vec<String>,
    /// The `facts` that count against the cause.
    pub facts_against: Vec<String>,
}

struct CauseScorer<'a> {
    evidence: &'a Evidence,
    matches: &'a [&'a LogMatch],
    assessment: Assessment,
}

/// `matches` are the messages in the log that point to `cause`.
pub fn assess(cause: Cause, matches: &[&LogMatch], log: &Log, evidence: &Evidence) -> Assessment {
    let mut scorer = CauseScorer { evidence, matches, assessment: Assessment::default() };
    scorer.recorded_events(cause);
    match cause {
        Cause::ShmFull => scorer.shm_full(),
        Cause::ShmInodes => scorer.shm_inodes(),
        Cause::ShmQuota => scorer.shm_quota(),
        Cause::MemoryLimit | Cause::NodeMemory | Cause::Killed if was_killed_by_a_process(matches, evidence) => {
            scorer.without_oom_kill(cause)
        }
        Cause::FdLimit => scorer.fd_limit(),
        Cause::MapCount => scorer.map_count(),
        Cause::AddressSpace => scorer.address_space(),
        Cause::MemoryLimit => scorer.memory_limit(),
        Cause::NodeMemory => scorer.node_memory(),
        Cause::SystemFdLimit => scorer.system_fd_limit(),
        Cause::StaleName => scorer.stale_name(),
        Cause::RemovedExternally => scorer.removed_externally(),
        Cause::Permission => scorer.permission(),
        Cause::ShmMissing => scorer.shm_missing(),
        Cause::NotSharedMemory => scorer.not_shared_memory(),
        _ => {}
    }
    if cause == Cause::MemoryLimit && log.hints.contains("no_oom_kill") {
        scorer.assessment.score = scorer.assessment.score.max(Score::Doubts);
        scorer.add(Score::Neutral, "The container's status shows no OOM kill.".into());
    }
    scorer.assessment
}

/// False for a warning, where nothing has been killed yet.
fn was_killed_by_a_process(matches: &[&LogMatch], evidence: &Evidence) -> bool {
    evidence.job.is_some_and(|job| job.had_no_oom_kill && (job.status.failed() || !matches.is_empty()))
}

/// The user's quota on /dev/shm, if the usage is near enough to it to explain an error.
pub fn reached_quota(evidence: &Evidence) -> Option<Usage> {
    evidence.usage().shm_quota.filter(|quota| quota.ratio() >= NEARLY_FULL)
}

/// Whether every error in `matches` is a bus error. If there is no error, whether SIGBUS ended the job.
pub fn is_only_bus_error(matches: &[&LogMatch], evidence: &Evidence) -> bool {
    let mut errors = matches.iter().filter(|found| found.role < Role::Symptom).peekable();
    match errors.peek() {
        Some(_) => errors.all(|found| found.message.bus_error),
        None => evidence.job_ended_by(Signal::SIGBUS),
    }
}

/// How strongly a /dev/shm that the watched job hardly used counts against `shm_full`.
pub fn score_idle_shm(evidence: &Evidence) -> Score {
    let is_idle =
        |usage: &Usage| usage.ratio() < 0.5 && evidence.own_shm_bytes().is_some_and(|own| own < IDLE_SHM_BYTES);
    match evidence.usage().shm_bytes.filter(is_idle).map(Usage::free) {
        Some(MAX_UNSEEN_BYTES..) => Score::RulesOut,
        Some(USUAL_UNSEEN_BYTES..) => Score::Doubts,
        _ => Score::Neutral,
    }
}

impl<'a> CauseScorer<'a> {
    fn add(&mut self, score: Score, fact: String) {
        self.assessment.score = self.assessment.score.max(score);
        if matches!(score, Score::Doubts | Score::RulesOut) {
            self.assessment.facts_against.push(fact.clone());
        }
        self.assessment.facts.push(fact);
    }

    /// Whether `shmwarden run` observed the job, so that the usage figures are the job's peaks.
    fn is_watched(&self) -> bool {
        self.evidence.job.is_some()
    }

    /// A full resource confirms a cause only if an error points to it. Otherwise it may be chance.
    fn score_usage(&self, usage: Usage) -> Score {
        let has_error = self.matches.iter().any(|found| found.role < Role::Symptom);
        match usage.ratio() {
            FULL.. if has_error => Score::Confirms,
            NEARLY_FULL.. if has_error && self.is_watched() => Score::Confirms,
            NEARLY_FULL.. if !self.matches.is_empty() => Score::Supports,
            _ => Score::Neutral,
        }
    }

    /// A count grows one item at a time, so a peak far below the limit rules the cause out.
    fn score_count(&self, usage: Usage) -> Score {
        let is_far_below = usage.ratio() < 0.5 && usage.free() > MAX_UNSEEN_COUNT;
        match self.score_usage(usage) {
            Score::Neutral if self.is_watched() && is_far_below => Score::RulesOut,
            score => score,
        }
    }

    fn names(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.matches.iter().flat_map(|found| &found.names)
    }

    fn named_files(&self) -> impl Iterator<Item = &'a ShmFile> + use<'a> {
        let evidence = self.evidence;
        self.names().filter_map(|name| evidence.file(name))
    }

    fn absent_name(&self) -> Option<&'a String> {
        self.names().find(|name| self.evidence.files.absent.contains(name))
    }

    /// The counter in a PyTorch name, if it is at most `margin` below `limit`. It counts the segments that the process
    /// created. A process that keeps all its tensors fails when that count nears the limit.
    fn counter_just_under(&self, limit: u64, margin: u64) -> Option<u64> {
        let near = limit.saturating_sub(margin.min(limit / 4))..=limit;
        self.matches.iter().filter_map(|found| found.counter).find(|counter| near.contains(counter))
    }

    /// The agent's incidents, and the kernel's count of OOM kills.
    fn recorded_events(&mut self, cause: Cause) {
        let score = |is_this_job| if is_this_job { Score::Confirms } else { Score::Supports };
        if let Some(matched) = self.evidence.incidents.iter().find(|matched| matched.incident.cause == cause) {
            self.add(score(matched.is_this_job), describe_incident(matched));
        }
        if let Some(kills) = self.evidence.job.and_then(|job| job.oom_kills).filter(|kills| kills.cause == cause) {
            let victims = text::counted(kills.count, "process");
            let scope = if kills.in_job_cgroup { "in the job's cgroup" } else { "on this node" };
            self.add(score(kills.is_this_job), format!("The kernel killed {victims} {scope} for lack of memory."));
        }
    }

    fn shm_full(&mut self) {
        let (evidence, job) = (self.evidence, self.evidence.job);
        let Some(usage) = evidence.usage().shm_bytes else { return };
        let got_sigbus = evidence.job_ended_by(Signal::SIGBUS);
        let score = if got_sigbus && usage.ratio() >= NEARLY_FULL { Score::Confirms } else { self.score_usage(usage) };
        self.assessment.facts.extend(evidence.growth.tensors.map(advice::describe_kept));
        if self.is_watched() {
            if reached_quota(evidence).is_some_and(|quota| quota.free() < usage.free()) {
                return self.add(Score::RulesOut, format!("/dev/shm had room: it peaked at {}.", bytes_text(usage)));
            }
            let had_room = score == Score::Neutral && usage.free() > AMPLE_FREE_BYTES && usage.ratio() < 0.25;
            let by_room = if had_room { Score::Doubts } else { score };
            let by_idleness = if is_only_bus_error(self.matches, evidence) { score_idle_shm(evidence) } else { score };
            self.add(by_room.max(by_idleness), format!("/dev/shm peaked at {}.", bytes_text(usage)));
        } else {
            self.add(score, format!("/dev/shm here now holds {}.", bytes_text(usage)));
        }
        if let Some(others) = job.and_then(|job| job.shm_bytes_of_others).filter(|&others| others > usage.limit / 4) {
            self.add(Score::Neutral, format!("{} of that was not this job's.", text::bytes(others)));
        }

        let left_by_job = evidence.files.present.iter().filter(|file| job.is_some_and(|job| file.born >= job.started));
        let unallocated = |file: &ShmFile| file.size_bytes.saturating_sub(file.allocated_bytes);
        // The space has been freed since, but the file in the error still shows the failed allocation.
        let is_proved_by_text = self.matches.iter().any(|found| found.message.proves(Cause::ShmFull));
        let refused = self
            .named_files()
            .filter(|file| unallocated(file) > 0 && is_proved_by_text)
            .max_by_key(|file| file.size_bytes);
        let too_large = || self.named_files().chain(left_by_job).find(|file| unallocated(file) > usage.free());
        let requests = self.matches.iter().filter_map(|found| found.bytes);
        let largest_request = requests.chain(job.and_then(|job| job.largest_segment_bytes)).max();
        if let Some(file) = refused.or_else(too_large) {
            let (name, size) = (&file.name, text::bytes(file.size_bytes));
            self.add(Score::Confirms, format!("The job left /dev/shm/{name}, which needed {size} and did not fit."));
        } else if let Some(size) = largest_request.filter(|&bytes| bytes > usage.limit).map(text::bytes) {
            let score = if self.is_watched() { Score::Confirms } else { Score::Supports };
            self.add(score, format!("The job asked for {size} at once, more than all of /dev/shm."));
        }
    }

    fn shm_quota(&mut self) {
        let Some(quota) = self.evidence.usage().shm_quota else { return };
        let got_sigbus = self.evidence.job_ended_by(Signal::SIGBUS) && reached_quota(self.evidence).is_some();
        let (used, limit) = (text::bytes(quota.used), text::bytes(quota.limit));
        let verb = if self.is_watched() { "peaked at" } else { "now use" };
        let fact = format!("This user's files in /dev/shm {verb} {used}, and the user's quota is {limit}.");
        self.add(if got_sigbus { Score::Confirms } else { self.score_usage(quota) }, fact);
    }

    /// earlyoom and systemd-oomd kill for lack of memory too, and the kernel does not count their kills.
    fn without_oom_kill(&mut self, cause: Cause) {
        let usage = self.evidence.usage();
        let memory = if cause == Cause::MemoryLimit { usage.cgroup_memory } else { usage.node_memory };
        let score = match cause {
            Cause::Killed if self.evidence.job_ended_by(Signal::SIGKILL) => Score::Confirms,
            // The job may only have quoted the message, or reported a process on another node.
            Cause::Killed => Score::Supports,
            _ if memory.is_some_and(|memory| memory.ratio() >= NEARLY_FULL) => Score::Doubts,
            _ => Score::RulesOut,
        };
        self.add(score, "The kernel counted no OOM kill while the job ran.".into());
        if let Some(memory) = memory {
            self.add(Score::Neutral, format!("Memory peaked at {}.", bytes_text(memory)));
        }
    }

    fn not_shared_memory(&mut self) {
        let Some(usage) = self.evidence.usage().shm_bytes else { return };
        let score = match score_idle_shm(self.evidence) {
            _ if !is_only_bus_error(self.matches, self.evidence) => return,
            Score::RulesOut => Score::Supports,
            Score::Doubts => Score::Neutral,
            _ => return,
        };
        self.add(score, format!("The job got SIGBUS, but /dev/shm was never seen above {}.", bytes_text(usage)));
    }

    fn shm_inodes(&mut self) {
        let Some(usage) = self.evidence.usage().shm_inodes else { return };
        // The counter in a PyTorch name and the peak usage both include the job's own segments. So compare the
        // counter with the inodes that were free when the job started.
        let at_start = self.evidence.job.and_then(|job| job.shm_inodes_at_start);
        let free = at_start.map_or(usage.free(), |used| usage.limit.saturating_sub(used));
        let counter = self.counter_just_under(free, OTHER_INODES).filter(|_| usage.free() > 0);
        let created = self.matches.iter().find_map(|found| found.counter).unwrap_or(0);
        let score = match self.score_count(usage) {
            Score::Neutral | Score::Supports if counter.is_some() => Score::Confirms,
            Score::Neutral if usage.free() > MAX_UNSEEN_COUNT + created && usage.ratio() < 0.5 => Score::Doubts,
            score => score,
        };
        let verb = if self.is_watched() { "peaked at" } else { "here now has" };
        self.add(score, format!("/dev/shm {verb} {} files.", count_text(usage)));
        if let Some(counter) = counter.map(text::number) {
            self.add(score, format!("The counter in the name is {counter}, which matches the free inodes."));
        }
    }

    fn fd_limit(&mut self) {
        let (process, limit) = (self.evidence.processes.fds.as_ref(), self.evidence.fd_limit());
        self.process_limit(process, limit, "open files (ulimit -n)", OTHER_FDS);
        let only_an_errno = !self.matches.is_empty() && self.matches.iter().all(|found| found.message.is_bare_errno());
        if self.is_watched() && only_an_errno && self.assessment.score < Score::Supports {
            // Never ruled out: a process too brief to be sampled may have had a lower limit.
            self.assessment.score = Score::Neutral;
            let usage = limit.map(|limit| Usage { used: process.map_or(0, |process| process.usage.used), limit });
            if usage.is_some_and(|usage| usage.free() > MAX_UNSEEN_FDS && usage.ratio() < 0.05) {
                self.add(Score::Doubts, "No process of the job was seen near that limit.".into());
            }
        }
    }

    fn map_count(&mut self) {
        let (process, limit) = (self.evidence.processes.mappings.as_ref(), self.evidence.mapping_limit());
        self.process_limit(process, limit, "memory mappings (vm.max_map_count)", OTHER_MAPPINGS);
    }

    fn process_limit(&mut self, process: Option<&ProcessUsage>, limit: Option<u64>, unit: &str, margin: u64) {
        let Some(limit) = limit else { return };
        match process {
            Some(process) => {
                let verb = if self.is_watched() { "was seen with" } else { "has" };
                let count = count_text(process.usage);
                self.add(self.score_count(process.usage), format!("{process} {verb} {count} {unit}."));
                self.assessment.facts.extend(describe_tensors(process));
            }
            None => self.add(Score::Neutral, format!("The limit here is {} {unit}.", text::number(limit))),
        }
        if self.assessment.score != Score::Confirms
            && let Some(count) = self.counter_just_under(limit, margin).map(text::number)
        {
            let fact = format!("The counter in the name shows that the process had shared {count} tensors.");
            self.add(Score::Confirms, fact);
        }
    }

    fn address_space(&mut self) {
        let request = self.matches.iter().find_map(|found| found.bytes).unwrap_or(0);
        if let Some(process) = &self.evidence.processes.address_space {
            let wanted = Usage { used: process.usage.used.saturating_add(request), ..process.usage };
            // The log gives no size for the failed request. If ulimit -v is below the memory available to the job, the
            // request probably hit ulimit -v first.
            let is_below_memory = self.evidence.usage().memory_ceiling().is_some_and(|memory| wanted.limit < memory);
            let min_score = if request == 0 && is_below_memory { Score::Supports } else { Score::Neutral };
            let fact = format!("{process} was seen with {} of address space (ulimit -v).", bytes_text(process.usage));
            self.add(self.score_usage(wanted).max(min_score), fact);
        } else if let Some(limit) = self.evidence.host.limits.address_space {
            let score = if request > limit / 2 { Score::Confirms } else { Score::Supports };
            self.add(score, format!("Address space here is limited to {} (ulimit -v).", text::bytes(limit)));
        } else if self.is_watched() {
            self.add(Score::Doubts, "No limit on the job's address space (ulimit -v) was seen.".into());
        }
    }

    fn describe_memory_use(&mut self) {
        let (growth, rescued) = (self.evidence.growth, self.evidence.rescued_bytes().filter(|&bytes| bytes > 0));
        self.assessment.facts.extend(growth.worker_memory.map(advice::describe_worker_memory));
        if let Some(bytes) = rescued.map(text::bytes) {
            self.assessment.facts.extend(growth.tensors.map(advice::describe_kept));
            self.assessment.facts.push(format!("--rescue kept up to {bytes} of tensors in memory."));
        }
    }

    fn memory_limit(&mut self) {
        self.describe_memory_use();
        let Some(usage) = self.evidence.usage().cgroup_memory else { return };
        if let Some(job) = self.evidence.job {
            let missed_peak = job.watcher_died && usage.ratio() < NEARLY_FULL;
            let verb = if missed_peak { "was never measured above" } else { "peaked at" };
            // Only the kernel's count of OOM kills confirms, because anyone can send SIGKILL.
            self.add(self.score_usage(usage).min(Score::Supports), format!("Memory {verb} {}.", bytes_text(usage)));
        } else {
            self.add(Score::Neutral, format!("Memory here is now at {}.", bytes_text(usage)));
        }
        let shared = self.evidence.usage().cgroup_shared_bytes.filter(|&shared| shared > usage.limit / 10);
        if let Some(shared) = shared.map(text::bytes) {
            self.add(Score::Neutral, format!("{shared} of that is shared memory, which counts toward the limit."));
        }
    }

    fn node_memory(&mut self) {
        self.describe_memory_use();
        if let Some(usage) = self.evidence.usage().node_memory.filter(|_| self.is_watched()) {
            let score = if usage.ratio() < 0.5 { Score::Doubts } else { self.score_usage(usage).min(Score::Supports) };
            self.add(score, format!("The node's memory peaked at {}.", bytes_text(usage)));
        }
    }

    fn system_fd_limit(&mut self) {
        if let Some(usage) = self.evidence.usage().system_fds {
            self.add(self.score_usage(usage), format!("This node has {} files open (fs.file-max).", count_text(usage)));
        }
    }

    fn stale_name(&mut self) {
        let Evidence { job, files, .. } = self.evidence;
        let predates_job =
            |file: &&ShmFile| !files.too_new.contains(&file.name) && job.is_none_or(|job| file.born < job.started);
        if let Some(file) = self.named_files().find(predates_job) {
            let (name, age) = (&file.name, text::duration(file.age));
            let before = if self.is_watched() { ", before the job started" } else { "" };
            self.add(Score::Confirms, format!("/dev/shm/{name} exists, and was created {age} ago{before}."));
        } else if let Some(ShmFile { name, .. }) = self.named_files().next() {
            self.add(Score::Doubts, format!("/dev/shm/{name} exists, but is too new to have caused the error."));
        } else if let Some(name) = self.absent_name() {
            self.add(Score::Doubts, format!("/dev/shm/{name} does not exist here now."));
        }
    }

    fn removed_externally(&mut self) {
        if let Some(removal) = own_removals::find(self.matches, self.evidence) {
            return self.add(Score::Confirms, own_removals::describe(removal));
        }
        let log_says_so =
            self.matches.iter().any(|found| found.message.usual_cause() == Some(Cause::RemovedExternally));
        let has_shm = self.evidence.usage().shm_bytes.is_some();
        if let Some(ShmFile { name, .. }) = self.named_files().next() {
            self.add(
                Score::Doubts,
                format!("/dev/shm/{name} is still here, so nothing removed it from this /dev/shm."),
            );
        } else if let Some(name) = self.absent_name().filter(|_| log_says_so && has_shm) {
            if self.evidence.files.vanished.contains(name) {
                self.add(Score::Confirms, format!("/dev/shm/{name} existed while the job ran, and then disappeared."));
            } else if is_generated(name) {
                let score = if self.is_watched() { Score::Confirms } else { Score::Neutral };
                self.add(score, format!("/dev/shm is mounted here, but has no file {name}."));
            } else {
                self.add(Score::Doubts, format!("/dev/shm/{name} does not exist, and may never have existed."));
            }
        }
        if let Some(source) = &self.evidence.host.remove_ipc {
            let fact =
                format!("logind deletes a user's files in /dev/shm at their last logout: RemoveIPC is on ({source}).");
            self.add(Score::Neutral, fact);
        }
    }

    fn permission(&mut self) {
        if let Some((file, reason)) = self.named_files().find_map(|file| Some((file, file.denied_by.as_ref()?))) {
            self.add(Score::Confirms, format!("/dev/shm/{} exists, with {reason}.", file.name));
        } else if let Some(reason) = &self.evidence.host.shm_denied_by {
            self.add(Score::Confirms, format!("This user cannot create files in /dev/shm: {reason}."));
        } else if self.evidence.usage().shm_bytes.is_some() {
            self.add(Score::Doubts, "This user can create files in /dev/shm here.".into());
        }
    }

    fn shm_missing(&mut self) {
        if self.evidence.host.shm_is_missing {
            self.add(Score::Confirms, "There is no /dev/shm here.".into());
        } else if self.evidence.usage().shm_bytes.is_some() {
            let score = if self.is_watched() { Score::RulesOut } else { Score::Doubts };
            self.add(score, "/dev/shm is mounted here.".into());
        }
    }
}

fn describe_incident(matched: &MatchedIncident) -> String {
    let mut time = matched.incident.time.rfc3339();
    if matched.before_log_end > SAME_FAILURE_WITHIN {
        time += &format!(", {} before the log ends", text::duration(matched.before_log_end));
    }
    let hint =
        if matched.needs_workload_flag { " If the log is from that workload, name it with --workload." } else { "" };
    format!("The agent recorded at {time}: {}.{hint}", matched.incident.summary())
}

/// Says how many of a process's descriptors or mappings are tensors, if they are over a quarter of them or more than
/// `MAX_UNSEEN_COUNT`.
pub fn describe_tensors(process: &ProcessUsage) -> Option<String> {
    let tensors = process.tensors.filter(|tensors| tensors.all > (process.usage.used / 4).min(MAX_UNSEEN_COUNT))?;
    let origin = match tensors.received > tensors.all / 2 {
        true => "received from other processes and still referenced",
        false => "that the process moved to shared memory itself",
    };
    Some(format!("{} of them are PyTorch tensors {origin}.", text::number(tensors.all.min(process.usage.used))))
}
