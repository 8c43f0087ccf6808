//! The rows that `gc` shows: the orphans, and the unheld segments that the policy covers but a test keeps.

use std::borrow::Cow;
use std::cmp::Reverse;

use serde::Serialize;

use crate::analysis::Analysis;
use crate::analysis::verdicts::{Candidate, Judgement, KernelAnswer, Reason, Verdict};
use crate::cli::filters::SegmentFilter;
use crate::cli::segment_entry::SegmentEntry;
use crate::gc::{Outcome, Pass};
use crate::model::Segment;

pub struct Row<'a> {
    pub segment: Cow<'a, Segment>,
    pub judgement: Cow<'a, Judgement>,
    /// `None` if the segment is not an orphan.
    pub outcome: Option<&'a Outcome>,
}

#[derive(Serialize)]
pub struct Entry<'a> {
    #[serde(flatten)]
    pub segment: SegmentEntry<'a>,
    pub outcome: &'static str,
}

/// The orphans, and then the kept segments. Each group is sorted by size, largest first.
pub fn of<'a>(pass: &'a Pass, filter: &SegmentFilter) -> Vec<Row<'a>> {
    let analysis = &pass.analysis;
    let mut rows = Vec::new();
    for (orphan, outcome) in pass.outcomes() {
        let member = |&index: &u32| Row {
            segment: Cow::Borrowed(&analysis.snapshot.inventory.segments[index as usize]),
            judgement: Cow::Borrowed(&analysis.inventory.verdicts.by_segment[index as usize]),
            outcome: Some(outcome),
        };
        match orphan.object.members() {
            [] => rows.push(empty_folder(orphan, outcome)),
            members => rows.extend(members.iter().map(member)),
        }
    }
    let kept = analysis.segments().filter(|(segment, judgement)| {
        let workload = judgement.workload.as_deref();
        segment.holders.is_empty()
            && judgement.verdict() != Verdict::Orphan
            && !is_outside_policy(judgement)
            && filter.allows(segment.id.device, judgement.producer, segment.uid(), workload, analysis)
    });
    rows.extend(kept.map(|(segment, judgement)| Row {
        segment: Cow::Borrowed(segment),
        judgement: Cow::Borrowed(judgement),
        outcome: None,
    }));
    rows.sort_by_cached_key(|row| {
        (row.outcome.is_none(), Reverse(row.segment.known_bytes()), row.segment.name.clone())
    });
    rows
}

/// Whether the segment is unmanaged at any age. The content is tested only at the minimum age, so `ls` may not show
/// that result, and `gc` lists such a segment itself.
pub fn is_outside_policy(judgement: &Judgement) -> bool {
    judgement.verdict() == Verdict::Unmanaged
        && !matches!(judgement.reason, Reason::Kernel(KernelAnswer::ForeignContent | KernelAnswer::AmbiguousName))
}

/// An empty folder has no segment, but its removal is still shown.
fn empty_folder<'a>(orphan: &Candidate, outcome: &'a Outcome) -> Row<'a> {
    let (object, workload) = (&orphan.object, orphan.workload.clone());
    let segment = Segment { id: object.id, name: object.name.clone(), facts: Some(object.facts), ..Segment::default() };
    let judgement =
        Judgement { producer: object.producer, reason: Reason::Orphan(orphan.rule), is_needed: false, workload };
    Row { segment: Cow::Owned(segment), judgement: Cow::Owned(judgement), outcome: Some(outcome) }
}

impl Row<'_> {
    pub fn entry<'a>(&'a self, analysis: &'a Analysis) -> Entry<'a> {
        let mut segment = SegmentEntry::new(&self.segment, &self.judgement, analysis);
        if let Some(why) = self.outcome.and_then(Outcome::reason) {
            segment.reason = format!("kept: {why}");
        }
        Entry { segment, outcome: self.outcome.map_or("kept", Outcome::as_str) }
    }
}
