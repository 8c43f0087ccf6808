//! An object as it was when it got its verdict, with the facts needed to prove it an orphan and remove it.

use crate::analysis::verdicts::{Candidate, Shape};
use crate::model::{FileFacts, Name, Pid, SegmentId, Snapshot};
use crate::producers::ContentTest;

#[derive(Clone, Debug)]
pub struct Target {
    pub entry: Entry,
    pub contents: Contents,
}

#[derive(Clone, Debug)]
pub enum Contents {
    File(Option<ContentCheck>),
    Folder(Vec<Entry>),
    /// Has the pid of a process through which the segment's IPC namespace can be entered.
    Sysv(Option<Pid>),
}

/// The test that the file's content must pass.
#[derive(Clone, Copy, Debug)]
pub struct ContentCheck {
    pub test: ContentTest,
    pub was_held_by_producer: bool,
}

/// A name in a folder, and the file to which it must still refer.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: Name,
    pub id: SegmentId,
    pub facts: FileFacts,
}

impl Target {
    pub fn of(candidate: &Candidate, snapshot: &Snapshot) -> Self {
        let object = &candidate.object;
        let member = |&index: &u32| {
            let segment = &snapshot.inventory.segments[index as usize];
            let name = Name::new(&segment.name.bytes()[object.name.bytes().len() + 1..]);
            Entry { name, id: segment.id, facts: segment.facts.unwrap_or_default() }
        };
        let contents = match &object.shape {
            Shape::File(_) => {
                let was_held_by_producer = candidate.was_held_by_producer;
                Contents::File(candidate.content.map(|test| ContentCheck { test, was_held_by_producer }))
            }
            Shape::Folder(members) => Contents::Folder(members.iter().map(member).collect()),
            Shape::Sysv(_) => {
                let inside =
                    snapshot.processes.iter().find(|process| process.ipc_namespace == Some(object.id.ipc_namespace));
                Contents::Sysv(inside.map(|process| process.id.pid))
            }
        };
        Self { entry: Entry { name: object.name.clone(), id: object.id, facts: object.facts }, contents }
    }
}
