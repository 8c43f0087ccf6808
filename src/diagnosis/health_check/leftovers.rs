//! Checks for the files that ended jobs left behind.

use std::collections::BTreeMap;

use super::{HealthCheck, short_list, warning};
use crate::analysis::verdicts::{KernelAnswer, Reason, Verdict};
use crate::diagnosis::{Certainty, Finding, Fix, fixes};
use crate::model::Cause;
use crate::producers::torch_name::TorchName;
use crate::text;

#[derive(Clone, Copy, Default)]
struct FileTotal {
    files: u64,
    bytes: u64,
}

impl FileTotal {
    fn text(self) -> String {
        format!("{} ({})", text::counted(self.files, "file"), text::bytes(self.bytes))
    }
}

impl HealthCheck<'_> {
    pub(super) fn orphans(&self) -> Option<Finding> {
        let mut totals = BTreeMap::<(Certainty, &str), FileTotal>::new();
        for (segment, judgement) in self.analysis.segments() {
            let certainty = match judgement.reason {
                Reason::Orphan(_) => Certainty::Confirmed,
                _ if self.may_have_hidden_holders(segment) => continue,
                Reason::Young { .. } => Certainty::Likely,
                Reason::Kernel(KernelAnswer::Denied | KernelAnswer::LeasesUnusable) => Certainty::Likely,
                Reason::PartialView | Reason::HiddenProcesses => Certainty::Possible,
                _ => continue,
            };
            let total = totals.entry((certainty, &self.analysis.producer(judgement).name)).or_default();
            *total = FileTotal { files: total.files + 1, bytes: total.bytes + segment.known_bytes() };
        }
        let certainty = totals.keys().next()?.0;
        let sentences = [
            (Certainty::Confirmed, "Proved orphans"),
            (Certainty::Likely, "Not proved, because the files are too young or no lease could be taken on them"),
            (Certainty::Possible, "Not used by any visible process, but some processes are not visible"),
        ];
        let evidence = sentences.into_iter().filter_map(|(certainty, title)| {
            let group = totals.iter().filter(|((other, _), _)| *other == certainty);
            let list = short_list(group.map(|((_, producer), total)| format!("{} from {producer}", total.text())));
            (!list.is_empty()).then(|| format!("{title}: {list}."))
        });
        let best = totals.iter().filter(|((other, _), _)| *other == certainty).map(|(_, total)| total);
        let total = best.fold(FileTotal::default(), |sum, next| FileTotal {
            files: sum.files + next.files,
            bytes: sum.bytes + next.bytes,
        });
        let left = if certainty == Certainty::Confirmed { "have left" } else { "seem to have left" };
        let summary = format!("Ended jobs {left} {} in shared memory.", total.text());
        let fix = if certainty == Certainty::Confirmed { fixes::gc() } else { fixes::why_kept() };
        Some(Finding { certainty, ..warning(Cause::Orphans, summary, evidence.collect(), vec![fix]) })
    }

    /// Finds leftover files whose names PyTorch 1.10 will choose again. Creating such a name fails while the file
    /// exists, so a file counts even if its mode or age keeps `gc` from removing it.
    pub(super) fn stale_names(&self) -> Option<Finding> {
        let stale = Vec::from_iter(self.analysis.segments().filter(|(segment, judgement)| {
            let is_needed = judgement.is_needed || judgement.verdict() == Verdict::InUse;
            let may_be_held = self.may_have_hidden_holders(segment) && judgement.verdict() != Verdict::Orphan;
            !is_needed && !may_be_held && TorchName::parse(segment.name.bytes()).is_some_and(|name| name.recurs)
        }));
        if stale.is_empty() {
            return None;
        }
        let summary =
            format!("PyTorch 1.10 will reuse the name of {}.", text::counted(stale.len() as u64, "leftover file"));
        let in_doubt = stale.iter().all(|(segment, judgement)| {
            self.is_shared_with_outside(segment.id.device) && judgement.verdict() != Verdict::Orphan
        });
        let (nobody, certainty) =
            if in_doubt { ("Nobody in this container", Certainty::Possible) } else { ("Nobody", Certainty::Confirmed) };
        let evidence = vec![
            format!("{nobody} holds {}.", short_list(stale.iter().map(|(segment, _)| segment.name.text().into()))),
            "A process that gets the pid in such a name fails, seemingly at random, with \
             \"unable to open shared memory object\"."
                .into(),
        ];
        let young = stale.iter().any(|(_, judgement)| matches!(judgement.reason, Reason::Young { .. }));
        let can_collect = young || stale.iter().any(|(_, judgement)| judgement.verdict() == Verdict::Orphan);
        let mut fixes = fixes::for_stale_torch_names(young);
        for fix in fixes.iter_mut().filter(|fix| fix.id == "gc" && !can_collect) {
            *fix = Fix::new("why_kept", "See why each file is kept").shell("shmwarden ls 'torch_*'");
        }
        Some(Finding { certainty, ..warning(Cause::StaleName, summary, evidence, fixes) })
    }
}
