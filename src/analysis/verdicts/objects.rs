//! The things that a producer makes and that are removed as one.

use std::sync::Arc;

use super::Judgement;
use crate::model::{Device, FileFacts, Folder, HashMap, Kind, Name, Pid, Segment, SegmentId, Snapshot};
use crate::producers::{Catalogue, Collected, Producer, ProducerId};

/// A removal puts up to 41 bytes in front of a name, and a name has at most 255.
const MAX_NAME: usize = 214;

/// How something differs from what the producer of its name makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mismatch {
    Place,
    Name,
    Type,
    Links,
    Mode(u16),
    /// A file in the folder is another user's, has a second link, is write-protected or has a name that
    /// the producer does not give.
    Contents,
}

/// Each variant has indexes into the inventory's segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    File(u32),
    /// It may be empty.
    Folder(Arc<[u32]>),
    Sysv(u32),
}

#[derive(Clone, Debug)]
pub struct Object {
    pub id: SegmentId,
    /// At the root of its mount.
    pub name: Name,
    pub shape: Shape,
    /// A folder has its files' bytes and the newest of their timestamps.
    pub facts: FileFacts,
    pub producer: ProducerId,
    pub mismatch: Option<Mismatch>,
    pub creator: Option<Pid>,
    pub group: Option<Name>,
}

impl Object {
    pub fn members(&self) -> &[u32] {
        match &self.shape {
            Shape::File(member) | Shape::Sysv(member) => std::slice::from_ref(member),
            Shape::Folder(members) => members,
        }
    }

    /// Objects with the same key stay or go together.
    pub fn group_key(&self) -> Option<(Device, ProducerId, Name)> {
        Some((self.id.device, self.producer, self.group.clone()?))
    }

    fn new(id: SegmentId, name: &Name, shape: Shape, facts: FileFacts, producer: (ProducerId, &Producer)) -> Self {
        let parts = producer.1.parts(name.bytes());
        let is_folder = matches!(shape, Shape::Folder(_));
        // A folder inherits the set-group-id bit.
        let right_mode = facts.mode & !producer.1.mode & if is_folder { 0o777 } else { 0o7777 } == 0;
        // No umask takes away the owner's own rights; a person who wants the file kept does.
        let protected = producer.1.mode & if is_folder { 0o700 } else { 0o600 } & !facts.mode != 0;
        let mismatch = match () {
            _ if parts.is_none() || name.bytes().len() > MAX_NAME => Some(Mismatch::Name),
            _ if producer.1.folder != is_folder => Some(Mismatch::Type),
            // A second link is somebody's way of keeping the file.
            _ if !is_folder && facts.links != 1 => Some(Mismatch::Links),
            _ if !right_mode || protected => Some(Mismatch::Mode(facts.mode)),
            _ => None,
        };
        let parts = parts.unwrap_or_default();
        let group = parts.group.map(Name::new);
        Self { id, name: name.clone(), shape, facts, producer: producer.0, mismatch, creator: parts.creator, group }
    }
}

/// Every object whose name a producer makes.
pub fn gather(snapshot: &Snapshot, catalogue: &Catalogue, judgements: &[Judgement]) -> Vec<Object> {
    let segments = &snapshot.inventory.segments;
    let mut objects = Vec::new();
    let mut in_folders: HashMap<(Device, &[u8]), Vec<u32>> = HashMap::default();
    for ((segment, judgement), index) in segments.iter().zip(judgements).zip(0..) {
        let producer = (judgement.producer, catalogue.get(judgement.producer));
        let Some(facts) = segment.facts.filter(|_| producer.0 != Catalogue::OTHER) else { continue };
        match (segment.kind, segment.sysv) {
            (Kind::Named, _) if segment.name.depth() == 0 => {
                objects.push(Object::new(segment.id, &segment.name, Shape::File(index), facts, producer));
            }
            (Kind::Named, _) => {
                in_folders.entry((segment.id.device, segment.name.root_entry())).or_default().push(index)
            }
            (Kind::Sysv, Some(sysv)) => objects.push(Object {
                mismatch: None,
                creator: Some(sysv.creator),
                ..Object::new(segment.id, &segment.name, Shape::Sysv(index), facts, producer)
            }),
            _ => {}
        }
    }
    for (&device, listing) in &snapshot.inventory.listings {
        for (name, folder) in &listing.plain_folders {
            let id = catalogue.recognise(name.bytes());
            if catalogue.get(id).collected != Collected::Never {
                let members = in_folders.remove(&(device, name.bytes())).unwrap_or_default();
                objects.push(folder_object(device, name, folder, members, segments, (id, catalogue.get(id))));
            }
        }
    }
    objects
}

fn folder_object(
    device: Device,
    name: &Name,
    folder: &Folder,
    members: Vec<u32>,
    segments: &[Segment],
    producer: (ProducerId, &Producer),
) -> Object {
    let mut facts = FileFacts { size_bytes: 0, allocated_bytes: 0, ..folder.facts };
    let mut all_its_own = true;
    for file in members.iter().filter_map(|&member| segments[member as usize].facts) {
        facts.size_bytes = facts.size_bytes.saturating_add(file.size_bytes);
        facts.allocated_bytes += file.allocated_bytes;
        facts.touched = facts.touched.max(file.touched);
        all_its_own &= file.uid == facts.uid && file.links == 1 && file.mode & 0o600 == 0o600;
    }
    // A person may have chosen a name that has no long number.
    let has_long_number = name.bytes().split(|byte| !byte.is_ascii_hexdigit()).any(|digits| digits.len() >= 8);
    let fits = |&member: &u32| segments[member as usize].name.text().contains(producer.1.file_ending);
    all_its_own &= has_long_number || members.iter().all(fits);
    let object =
        Object::new(SegmentId::file(device, folder.inode), name, Shape::Folder(members.into()), facts, producer);
    Object { mismatch: object.mismatch.or((!all_its_own).then_some(Mismatch::Contents)), ..object }
}
