//! Watches the files that a dry run would have removed, to notice if any is used again.

use std::sync::Arc;
use std::time::Duration;

use crate::analysis::Analysis;
use crate::analysis::verdicts::{Candidate, Judgement, KernelAnswer, Reason};
use crate::model::{FileFacts, HashMap, Name, Segment, SegmentId, Uid, WallTime};
use crate::producers::{Catalogue, ProducerId};
use crate::text;

/// Another shmwarden's lease looks like a hidden holder for an instant, and the lease checker caches that answer for
/// 10 s. So a hidden holder counts only if it is seen for longer.
const MIN_HIDDEN_HOLD: Duration = Duration::from_secs(15);
/// A command has a file open while it leases the file.
const OWN_COMMAND: &str = "shmwarden";
/// Bounds the agent's memory. Further files are watched once there is room.
const MAX_FILES: usize = 200_000;

/// An object that a dry run would have removed, and that was used afterwards.
#[derive(Clone)]
pub struct UsedAgain {
    pub object: SegmentId,
    pub uid: Uid,
    pub producer: String,
    pub description: String,
}

struct WatchedFile {
    /// The file itself, or its folder. A folder's own timestamps are not watched, since a listing can move them.
    object: SegmentId,
    name: Name,
    /// The file may be renamed, and the config reloaded, before the use is seen.
    producer: (Arc<Catalogue>, ProducerId),
    born: WallTime,
    /// The newest timestamp that is not from a use. shmwarden's own reads raise it.
    touched: WallTime,
    /// The uptime at which the object would have been removed.
    found_at: Duration,
    hidden_holder_since: Option<Duration>,
}

#[derive(Default)]
pub struct DryRunWatch {
    files: HashMap<SegmentId, WatchedFile>,
}

impl DryRunWatch {
    pub fn watch(&mut self, orphan: &Candidate, analysis: &Analysis) {
        let (object, snapshot) = (orphan.object.id, &analysis.snapshot);
        for segment in orphan.object.members().iter().map(|&member| &snapshot.inventory.segments[member as usize]) {
            let Some(FileFacts { born, touched, .. }) = segment.facts.filter(|_| self.files.len() < MAX_FILES) else {
                return;
            };
            self.files.entry(segment.id).or_insert_with(|| WatchedFile {
                object,
                name: segment.name.clone(),
                producer: (analysis.inventory.catalogue.clone(), orphan.object.producer),
                born,
                touched: analysis.inventory.history.own_access(object).map_or(touched, |own| own.max(touched)),
                found_at: snapshot.time.uptime,
                hidden_holder_since: None,
            });
        }
    }

    /// Returns an entry for each watched file that has been used, and stops watching those files.
    pub fn check(&mut self, analysis: &Analysis) -> Vec<UsedAgain> {
        let mut used = Vec::new();
        if self.files.is_empty() {
            return used;
        }
        let history = &analysis.inventory.history;
        // An unlinked file is still among the segments while it is held. PyTorch's receivers leave a file that way.
        for (segment, judgement) in analysis.segments() {
            let Some(file) = self.files.get_mut(&segment.id) else { continue };
            let is_same = segment.facts.is_none_or(|facts| facts.born == file.born)
                || (segment.name == file.name && !super::has_birth_times(segment.id, analysis));
            match is_same.then(|| file.use_of(segment, judgement, analysis)) {
                Some(None) => {
                    file.touched = history.own_access(file.object).map_or(file.touched, |own| own.max(file.touched));
                    continue;
                }
                Some(Some(how)) => used.push(file.describe(how, segment, analysis)),
                None => {}
            }
            self.files.remove(&segment.id);
        }
        self.files.retain(|_, file| history.contains(file.object));
        self.files.shrink_to(self.files.len() * 2);
        used
    }
}

impl WatchedFile {
    /// How the file was used, if it was.
    fn use_of(&mut self, segment: &Segment, judgement: &Judgement, analysis: &Analysis) -> Option<&'static str> {
        let (snapshot, now) = (&analysis.snapshot, analysis.snapshot.time.uptime);
        let mut holders = snapshot.inventory.holders_of(segment).filter_map(|holder| snapshot.process(holder.id));
        if holders.any(|holder| *holder.command != *OWN_COMMAND) {
            return Some("a process holds it");
        }
        if segment.facts.is_some_and(|facts| facts.touched > self.touched) {
            return Some("it was read, written or changed");
        }
        let has_hidden_holder = judgement.reason == Reason::Kernel(KernelAnswer::Held);
        self.hidden_holder_since = has_hidden_holder.then(|| self.hidden_holder_since.unwrap_or(now));
        let is_lasting = self.hidden_holder_since.is_some_and(|since| now >= since + MIN_HIDDEN_HOLD);
        is_lasting.then(|| KernelAnswer::Held.describe())
    }

    fn describe(&self, how: &str, segment: &Segment, analysis: &Analysis) -> UsedAgain {
        let (snapshot, uid) = (&analysis.snapshot, segment.uid().unwrap_or_default());
        let (catalogue, producer) = &self.producer;
        let producer = catalogue.get(*producer).name.clone();
        let description = format!(
            "{}{} ({producer}, user {}) was used again {} after a dry run would have removed it: {how}",
            self.name.text(),
            snapshot.mount(segment.id.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default(),
            snapshot.user(uid),
            text::duration(snapshot.time.uptime.saturating_sub(self.found_at)),
        );
        UsedAgain { object: self.object, uid, producer, description }
    }
}
