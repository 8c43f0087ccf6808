//! A segment in the JSON output of `ls` and `gc`.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;

use crate::analysis::Analysis;
use crate::analysis::verdicts::{Judgement, Verdict};
use crate::model::{Kind, Pid, Segment, Uid};

#[derive(Serialize)]
pub struct SegmentEntry<'a> {
    pub name: Cow<'a, str>,
    /// The exact bytes of a name that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    name_hex: Option<String>,
    pub mount: Option<&'a str>,
    pub kind: Kind,
    pub producer: &'a str,
    pub size_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub holders: Vec<Pid>,
    pub verdict: Verdict,
    pub reason: String,
    inode: u64,
    uid: Option<Uid>,
    pub user: Option<Arc<str>>,
    pub workload: Option<&'a str>,
    pub age_seconds: Option<u64>,
}

impl<'a> SegmentEntry<'a> {
    pub fn new(segment: &'a Segment, judgement: &'a Judgement, analysis: &'a Analysis) -> Self {
        let (snapshot, name) = (&analysis.snapshot, segment.name.text());
        let in_hex = || segment.name.bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        Self {
            name_hex: matches!(name, Cow::Owned(_)).then(in_hex),
            name,
            mount: snapshot.mount(segment.id.device).map(|mount| &*mount.id),
            kind: segment.kind,
            producer: &analysis.producer(judgement).name,
            size_bytes: segment.facts.map(|facts| facts.size_bytes),
            allocated_bytes: segment.facts.map(|facts| facts.allocated_bytes),
            holders: snapshot.inventory.holders_of(segment).map(|holder| holder.id.pid).collect(),
            verdict: judgement.verdict(),
            reason: analysis.reason(segment, judgement),
            inode: segment.id.inode,
            uid: segment.uid(),
            user: segment.uid().map(|uid| snapshot.user(uid)),
            workload: analysis.workload_of(segment, judgement).map(|workload| &*workload.name),
            age_seconds: segment.facts.map(|facts| snapshot.time.wall.since(facts.born).as_secs()),
        }
    }
}
