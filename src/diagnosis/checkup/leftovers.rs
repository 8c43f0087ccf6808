//! What ended jobs left behind.

use std::collections::BTreeMap;

use super::{Checkup, some_of, warning};
use crate::analysis::verdicts::{KernelAnswer, Reason, Verdict};
use crate::diagnosis::{Certainty, Finding, fixes};
use crate::model::Cause;
use crate::producers::torch_name::TorchName;
use crate::text;

#[derive(Clone, Copy, Default)]
struct Tally {
    files: u64,
    bytes: u64,
}

impl Tally {
    fn in_words(self) -> String {
        format!("{} ({})", text::counted(self.files, "file"), text::bytes(self.bytes))
    }
}

impl Checkup<'_> {
    pub(super) fn orphans(&self) -> Option<Finding> {
        let mut tallies = BTreeMap::<(Certainty, &str), Tally>::new();
        for (segment, judgement) in self.analysis.segments() {
            let certainty = match judgement.reason {
                Reason::Orphan(_) => Certainty::Confirmed,
                _ if self.is_closed(segment) => continue,
                Reason::Young { .. } => Certainty::Likely,
                Reason::Kernel(KernelAnswer::Denied | KernelAnswer::LeasesUnusable) => Certainty::Likely,
                Reason::PartialView | Reason::HiddenProcesses => Certainty::Possible,
                _ => continue,
            };
            let tally = tallies.entry((certainty, &self.analysis.producer(judgement).name)).or_default();
            *tally = Tally { files: tally.files + 1, bytes: tally.bytes + segment.known_bytes() };
        }
        let certainty = tallies.keys().next()?.0;
        let sentences = [
            (Certainty::Confirmed, "Proved orphans"),
            (Certainty::Likely, "Not proved, being too young or closed to the kernel's check"),
            (Certainty::Possible, "Unused as far as can be seen from here, which is not the whole node"),
        ];
        let evidence = sentences.into_iter().filter_map(|(certainty, title)| {
            let of_it = tallies.iter().filter(|((other, _), _)| *other == certainty);
            let list = some_of(of_it.map(|((_, producer), tally)| format!("{} of {producer}", tally.in_words())));
            (!list.is_empty()).then(|| format!("{title}: {list}."))
        });
        let best = tallies.iter().filter(|((other, _), _)| *other == certainty).map(|(_, tally)| tally);
        let total = best
            .fold(Tally::default(), |sum, one| Tally { files: sum.files + one.files, bytes: sum.bytes + one.bytes });
        let left = if certainty == Certainty::Confirmed { "have left" } else { "seem to have left" };
        let summary = format!("Ended jobs {left} {} in shared memory.", total.in_words());
        let fix = if certainty == Certainty::Confirmed { fixes::gc() } else { fixes::why_kept() };
        Some(Finding { certainty, ..warning(Cause::Orphans, summary, evidence.collect(), vec![fix]) })
    }

    /// Whatever its mode or age, a name that is taken is in the way.
    pub(super) fn stale_names(&self) -> Option<Finding> {
        let stale = Vec::from_iter(self.analysis.segments().filter(|(segment, judgement)| {
            let is_needed = judgement.verdict() == Verdict::InUse
                || matches!(judgement.reason, Reason::Creator(_) | Reason::Custodian { .. });
            let may_be_held = self.is_closed(segment) && judgement.verdict() != Verdict::Orphan;
            !is_needed && !may_be_held && TorchName::parse(segment.name.bytes()).is_some_and(|name| name.recurs)
        }));
        if stale.is_empty() {
            return None;
        }
        let summary =
            format!("PyTorch 1.10 left {} that it will choose again.", text::counted(stale.len() as u64, "name"));
        let in_doubt = stale
            .iter()
            .all(|(segment, judgement)| self.is_shared_with_outside(segment) && judgement.verdict() != Verdict::Orphan);
        let (nobody, certainty) =
            if in_doubt { ("Nobody in this container", Certainty::Possible) } else { ("Nobody", Certainty::Confirmed) };
        let evidence = vec![
            format!("{nobody} holds {}.", some_of(stale.iter().map(|(segment, _)| segment.name.text().into()))),
            "A process that gets such a pid fails, seemingly at random, with \"unable to open shared memory object\"."
                .into(),
        ];
        let young = stale.iter().any(|(_, judgement)| matches!(judgement.reason, Reason::Young { .. }));
        Some(Finding { certainty, ..warning(Cause::StaleName, summary, evidence, fixes::for_stale_torch_names(young)) })
    }
}
