//! Reads which segments one process holds, through the BPF iterators.

use std::io;

use super::holdings::{Holdings, Round};
use crate::model::{Kind, Name, ProcessId, Segment, SegmentId};
use crate::probe::bpf::{Described, Hold, Iterators};

impl Round {
    /// `None` where BPF cannot vouch for the result, as for a process that has lost its main thread.
    pub(super) fn read_through_bpf(&self, iterators: &Iterators, id: ProcessId) -> Option<Holdings> {
        let mut holdings = Holdings::default();
        let mut read = self.at_a_glance(iterators, id, &mut holdings);
        if read.as_ref().is_ok_and(|&whole| !whole) {
            holdings = Holdings::default();
            read = self.one_by_one(iterators, id, &mut holdings);
        }
        // Only /proc tells shared huge pages from private ones.
        let has_huge_pages = holdings.segments.iter().any(|id| self.internal.huge.contains(&id.device));
        if read.unwrap_or(false) && !has_huge_pages {
            return Some(holdings);
        }
        self.abandon(&holdings);
        None
    }

    /// Describes nothing unless it succeeds in seeing all.
    fn at_a_glance(&self, iterators: &Iterators, id: ProcessId, holdings: &mut Holdings) -> io::Result<bool> {
        let (mut libraries, mut nameless, mut open) = (0, Vec::new(), 0);
        let held = |how, segment, unlinked| {
            if self.note(how, segment, holdings) && unlinked && nameless.len() < self.most_held.saturating_mul(2) {
                nameless.push(segment);
                open += usize::from(how == Hold::Descriptor);
            }
        };
        let Some(mappings) = iterators.glance(id, held, |name| libraries |= self.libraries_in(name))? else {
            return Ok(false);
        };
        (holdings.mappings, holdings.libraries) = (mappings, libraries);
        let mut undescribed = self.unclaimed(&nameless);
        let is_open = nameless[..open].iter().any(|segment| undescribed.contains(segment));
        // Descriptors are the cheaper way, and need no lock of the process's.
        for how in is_open.then_some(Hold::Descriptor).into_iter().chain([Hold::Mapping]) {
            if !undescribed.is_empty() {
                let wanted = |found: Described| {
                    if undescribed.remove(&found.id) {
                        self.keep(&found, holdings);
                    }
                };
                iterators.describe(id.pid, how, wanted, |_| {})?;
            }
        }
        Ok(true)
    }

    fn one_by_one(&self, iterators: &Iterators, id: ProcessId, holdings: &mut Holdings) -> io::Result<bool> {
        let state = || Ok::<_, io::Error>(iterators.task(id.pid)?.filter(|task| task.id() == id && task.is_complete()));
        let Some(before) = state()? else { return Ok(false) };
        let mut libraries = 0;
        // Descriptors first: a file that is mapped and then closed meanwhile is still seen.
        for how in [Hold::Descriptor, Hold::Mapping] {
            let each = |found: Described| {
                if self.note(how, found.id, holdings) {
                    self.keep(&found, holdings);
                }
            };
            iterators.describe(id.pid, how, each, |name| libraries |= self.libraries_in(name))?;
        }
        // The iterators end without a word when the main thread does.
        let Some(after) = state()?.filter(|after| after.execs == before.execs) else { return Ok(false) };
        (holdings.mappings, holdings.libraries) = (after.mappings.into(), libraries);
        Ok(true)
    }

    /// Returns whether it is a segment, and there was room for it.
    fn note(&self, how: Hold, id: SegmentId, holdings: &mut Holdings) -> bool {
        if !self.is_watched(id.device) {
            return false;
        }
        match how {
            Hold::Descriptor => holdings.shm_fds += 1,
            Hold::Mapping => holdings.shm_mappings += 1,
        }
        self.hold(id, holdings)
    }

    fn keep(&self, &Described { id, facts, path }: &Described, holdings: &mut Holdings) {
        if facts.links == 0 && self.claim(id, holdings) {
            holdings.described.push(if self.internal.contains(id.device) {
                self.describe(id, &[b"/", path, b" (deleted)"].concat(), Some(facts))
            } else {
                Segment { id, kind: Kind::Unlinked, name: Name::new(path), facts: Some(facts), ..Segment::default() }
            });
        }
    }
}
