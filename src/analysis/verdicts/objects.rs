//! Groups segments into objects. An object is what a producer creates and what is removed as a unit: a file, a folder
//! of files, or a System V segment.

use std::sync::Arc;

use crate::model::{Device, FileFacts, Folder, HashMap, Kind, Name, Pid, Segment, SegmentId, Snapshot};
use crate::producers::{Catalogue, Collected, Producer, ProducerId};

/// A name has at most 255 bytes, and a removal renames the object with a prefix of up to 41.
const MAX_NAME_BYTES: usize = 214;

/// How an object whose name matches a producer's pattern differs from what that producer creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mismatch {
    /// It is not a file or a plain folder at the root of a mount.
    Place,
    /// The name is too long, or its pid is impossible.
    Name,
    /// It is a file where the producer creates a folder, or the reverse.
    Type,
    Links,
    Mode(u16),
    /// A file in the folder belongs to another user, has a second link, is write-protected or has an unexpected name.
    Contents,
}

/// Each variant has indexes into the inventory's segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    File(u32),
    /// The folder's files. There may be none.
    Folder(Arc<[u32]>),
    Sysv(u32),
}

#[derive(Clone, Debug)]
pub struct Object {
    pub id: SegmentId,
    /// The name at the root of the mount.
    pub name: Name,
    pub shape: Shape,
    /// For a folder: the sum of its files' bytes, and the newest of their timestamps.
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

    /// Objects with the same key are kept or removed together.
    pub fn group_key(&self) -> Option<(Device, ProducerId, Name)> {
        Some((self.id.device, self.producer, self.group.clone()?))
    }

    fn new(
        id: SegmentId,
        name: &Name,
        shape: Shape,
        facts: FileFacts,
        (producer_id, producer): (ProducerId, &Producer),
    ) -> Self {
        let parts = producer.parts(name.bytes());
        let is_folder = matches!(shape, Shape::Folder(_));
        // A folder inherits the set-group-id bit.
        let has_producers_mode = facts.mode & !producer.mode & if is_folder { 0o777 } else { 0o7777 } == 0;
        // A umask leaves the owner's permissions alone, so a person must have cleared them to keep the file.
        let is_write_protected = producer.mode & if is_folder { 0o700 } else { 0o600 } & !facts.mode != 0;
        let mismatch = match () {
            _ if parts.is_none() || name.bytes().len() > MAX_NAME_BYTES => Some(Mismatch::Name),
            _ if producer.folder != is_folder => Some(Mismatch::Type),
            // A user may have made the second link to keep the file.
            _ if !is_folder && facts.links != 1 => Some(Mismatch::Links),
            _ if !has_producers_mode || is_write_protected => Some(Mismatch::Mode(facts.mode)),
            _ => None,
        };
        let parts = parts.unwrap_or_default();
        let group = parts.group.map(Name::new);
        Self { id, name: name.clone(), shape, facts, producer: producer_id, mismatch, creator: parts.creator, group }
    }
}

/// Every object whose name matches a producer. A node can have very many files, so their objects are built one by one.
pub struct Objects<'a> {
    segments: &'a [Segment],
    catalogue: &'a Catalogue,
    /// The index of each file or System V segment that is an object by itself.
    single: Vec<(u32, ProducerId)>,
    folders: Vec<Object>,
}

impl<'a> Objects<'a> {
    /// `producers` has an item for each of the snapshot's segments.
    pub fn gather(
        snapshot: &'a Snapshot,
        catalogue: &'a Catalogue,
        producers: impl Iterator<Item = ProducerId>,
    ) -> Self {
        let segments = &snapshot.inventory.segments;
        let (mut single, mut folders) = (Vec::new(), Vec::new());
        let mut in_folders: HashMap<(Device, &[u8]), Vec<u32>> = HashMap::default();
        for ((segment, producer), index) in segments.iter().zip(producers).zip(0..) {
            match segment.kind {
                _ if segment.facts.is_none() || producer == Catalogue::OTHER => {}
                Kind::Named if segment.name.depth() > 0 => {
                    in_folders.entry((segment.id.device, segment.name.root_entry())).or_default().push(index)
                }
                _ if segment.is_listed() => single.push((index, producer)),
                _ => {}
            }
        }
        for (&device, listing) in &snapshot.inventory.listings {
            for (name, folder) in &listing.plain_folders {
                let id = catalogue.recognise(name.bytes());
                if catalogue.get(id).collected != Collected::Never {
                    let members = in_folders.remove(&(device, name.bytes())).unwrap_or_default();
                    folders.push(folder_object(device, name, folder, members, segments, (id, catalogue.get(id))));
                }
            }
        }
        Self { segments, catalogue, single, folders }
    }

    pub fn facts(&self) -> impl Iterator<Item = (SegmentId, FileFacts)> + Clone {
        let single = self.single.iter().map(|&(index, _)| &self.segments[index as usize]);
        let single = single.map(|segment| (segment.id, segment.facts.unwrap_or_default()));
        single.chain(self.folders.iter().map(|folder| (folder.id, folder.facts)))
    }

    pub fn iter(&self) -> impl Iterator<Item = Object> {
        let single = self.single.iter().map(|&(index, producer)| {
            let Segment { id, name, facts, sysv, .. } = &self.segments[index as usize];
            let shape = if sysv.is_some() { Shape::Sysv(index) } else { Shape::File(index) };
            let object =
                Object::new(*id, name, shape, facts.unwrap_or_default(), (producer, self.catalogue.get(producer)));
            match sysv {
                Some(sysv) => Object { mismatch: None, creator: Some(sysv.creator), ..object },
                None => object,
            }
        });
        single.chain(self.folders.iter().cloned())
    }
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
    let mut has_only_producers_files = true;
    for file in members.iter().filter_map(|&member| segments[member as usize].facts) {
        facts.size_bytes = facts.size_bytes.saturating_add(file.size_bytes);
        facts.allocated_bytes += file.allocated_bytes;
        facts.touched = facts.touched.max(file.touched);
        has_only_producers_files &= file.uid == facts.uid && file.links == 1 && file.mode & 0o600 == 0o600;
    }
    // A person may have chosen a folder name with no long number, so its files must have the producer's extension.
    let has_long_number = name.bytes().split(|byte| !byte.is_ascii_hexdigit()).any(|digits| digits.len() >= 8);
    let fits = |&member: &u32| segments[member as usize].name.text().contains(producer.1.file_extension);
    has_only_producers_files &= has_long_number || members.iter().all(fits);
    let object =
        Object::new(SegmentId::file(device, folder.inode), name, Shape::Folder(members.into()), facts, producer);
    Object { mismatch: object.mismatch.or((!has_only_producers_files).then_some(Mismatch::Contents)), ..object }
}
