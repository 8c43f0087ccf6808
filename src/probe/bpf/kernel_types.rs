//! Cuts the running kernel's BTF down to the types that the programs use.
//!
//! Only a few hundred types matter, and every command that uses BPF loads them at its start. With a BTF
//! of 6 MB (Linux 7.3, release build), relocating `iterators.o` costs 15 ms of CPU this way, and 150 ms
//! with `aya::Btf::from_sys_fs`. The difference is about a quarter of a cold `ls` on the benchmark's node.

use std::io;

use aya::{Btf, Endianness};

use super::btf_file::BtfFile;
use super::records::{take, until_zero};
use crate::model::{HashMap, HashSet};

const MAGIC: u16 = 0xeb9f;
const HEADER_BYTES: u32 = 24;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const FLOAT: u32 = 16;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

pub struct KernelTypes {
    /// The whole BTF, unparsed.
    bytes: BtfFile,
    /// The offset of the string section.
    strings: usize,
    /// The offset of each type, followed by the end of the last. The first type has the id 1.
    starts: Vec<u32>,
    /// The ids of structs and enums.
    records: Vec<u32>,
    /// Each function's name, as an offset into the strings, and its id.
    functions: Vec<(u32, u32)>,
}

impl KernelTypes {
    pub fn read() -> io::Result<Self> {
        Self::index(BtfFile::open()?).ok_or_else(|| io::Error::other("the BTF has an unknown format"))
    }

    fn index(bytes: BtfFile) -> Option<Self> {
        let (types, strings) = sections(&bytes)?;
        let all: &[u8] = &bytes;
        let (mut at, mut starts) = (types.start, Vec::new());
        let (mut records, mut functions) = (Vec::new(), Vec::new());
        while at + 12 <= types.end {
            starts.push(at as u32);
            let info = word_at(all, at + 4);
            match kind(info) {
                STRUCT | ENUM => records.push(starts.len() as u32),
                FUNCTION => functions.push((word_at(all, at), starts.len() as u32)),
                _ => {}
            }
            let members = (info & 0xffff) as usize;
            at += 12
                + match kind(info) {
                    POINTER | FORWARD..=FUNCTION | FLOAT | TYPE_TAG => 0,
                    INT | VARIABLE | DECLARATION_TAG => 4,
                    ARRAY => 12,
                    ENUM | PROTOTYPE => members * 8,
                    STRUCT | UNION | SECTION | ENUM64 => members * 12,
                    _ => return None,
                };
        }
        starts.push(at as u32);
        (at == types.end).then_some(Self { bytes, strings: strings.start, starts, records, functions })
    }

    /// The id by which a program is attached to this function, or calls it.
    pub fn function(&self, name: &str) -> Option<u32> {
        let named_at = |place| self.functions.iter().find(|function| function.0 == place).map(|function| function.1);
        let name = format!("{name}\0");
        let mut places = memchr::memmem::find_iter(&self.bytes[self.strings..], &name).map(|place| place as u32);
        let starts_string = |place: u32| self.bytes[self.strings + place as usize - 1] == 0;
        places.find_map(|place| starts_string(place).then(|| named_at(place)).flatten())
    }

    /// The id of a struct or enum.
    pub fn record(&self, name: &str) -> Option<u32> {
        self.records.iter().copied().find(|&id| self.name(id) == name.as_bytes())
    }

    /// How many words of 8 bytes a function's arguments take in a program's context.
    pub fn argument_words(&self, function: u32) -> Option<u32> {
        let prototype = self.words(self.words(function)?[2])?;
        prototype[3..].chunks(2).map(|parameter| self.words_taken_by(parameter[1])).sum()
    }

    fn words_taken_by(&self, id: u32) -> Option<u32> {
        let words = self.words(id)?;
        match kind(words[1]) {
            TYPEDEF..=RESTRICT | TYPE_TAG => self.words_taken_by(words[2]),
            INT | STRUCT | UNION => Some(words[2].div_ceil(8)),
            _ => Some(1),
        }
    }

    /// The structs and enums that `object` names, with all the types that they contain.
    pub fn named_in(&self, object: &Btf) -> Option<Btf> {
        let object = object.to_bytes();
        let names = object[sections(&object)?.1].split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let wanted: HashSet<_> =
            names.map(|name| &name[..memchr::memmem::find(name, b"___").unwrap_or(name.len())]).collect();
        let mut subset = Subset { strings: vec![0], ..Subset::default() };
        for &id in self.records.iter().filter(|&&id| wanted.contains(self.name(id))) {
            subset.include(id);
        }
        let (mut types, mut copied) = (Vec::new(), 0);
        while let Some(&id) = subset.order.get(copied) {
            types.extend(self.copy(id, &mut subset)?.into_iter().flat_map(u32::to_ne_bytes));
            copied += 1;
        }
        let header = [HEADER_BYTES, 0, types.len() as u32, types.len() as u32, subset.strings.len() as u32]
            .map(u32::to_ne_bytes);
        let whole = [&MAGIC.to_ne_bytes()[..], &[1, 0], header.as_flattened(), &types, &subset.strings];
        Btf::parse(&whole.concat(), Endianness::default()).ok()
    }

    /// A type's words, renumbered for the subset. Adds the types that it contains to the subset.
    fn copy(&self, id: u32, subset: &mut Subset) -> Option<Vec<u32>> {
        let mut words = self.words(id)?;
        let kind = kind(words[1]);
        words[0] = subset.string(self.string(words[0]));
        match kind {
            // A pointer's target affects no offset.
            POINTER => words[2] = 0,
            TYPEDEF..=RESTRICT | TYPE_TAG => words[2] = subset.include(words[2]),
            ARRAY => (words[3], words[4]) = (subset.include(words[3]), subset.include(words[4])),
            STRUCT | UNION | ENUM | ENUM64 => {
                for member in words[3..].chunks_mut(if kind == ENUM { 2 } else { 3 }) {
                    member[0] = subset.string(self.string(member[0]));
                    if matches!(kind, STRUCT | UNION) {
                        member[1] = subset.include(member[1]);
                    }
                }
            }
            _ => {}
        }
        Some(words)
    }

    fn words(&self, id: u32) -> Option<Vec<u32>> {
        let &[start, end] = self.starts.get((id as usize).checked_sub(1)?..)?.first_chunk()?;
        let words = self.bytes[start as usize..end as usize].as_chunks().0;
        Some(words.iter().copied().map(u32::from_ne_bytes).collect())
    }

    fn name(&self, id: u32) -> &[u8] {
        self.string(word_at(&self.bytes, self.starts[id as usize - 1] as usize))
    }

    fn string(&self, offset: u32) -> &[u8] {
        until_zero(self.bytes.get(self.strings + offset as usize..).unwrap_or_default())
    }
}

/// The error for a function or type that this kernel does not have.
pub fn missing(name: &str) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, format!("the kernel has no {name}"))
}

#[derive(Default)]
struct Subset {
    /// The kernel's ids, in the order of the new ones.
    order: Vec<u32>,
    new_ids: HashMap<u32, u32>,
    strings: Vec<u8>,
}

impl Subset {
    fn include(&mut self, id: u32) -> u32 {
        // Id 0 is `void` in both numberings.
        if id == 0 {
            return 0;
        }
        *self.new_ids.entry(id).or_insert_with(|| {
            self.order.push(id);
            self.order.len() as u32
        })
    }

    fn string(&mut self, text: &[u8]) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let offset = self.strings.len() as u32;
        self.strings.extend(text.iter().chain(&[0]));
        offset
    }
}

fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn kind(info: u32) -> u32 {
    info >> 24 & 0x7f
}

type ByteRange = std::ops::Range<usize>;

/// The byte ranges of the type section and the string section.
fn sections(bytes: &[u8]) -> Option<(ByteRange, ByteRange)> {
    let header = &mut &*bytes;
    let ([magic, _version], header_bytes): ([u16; 2], u32) = (take(header)?, take(header)?);
    let mut section = || {
        let [offset, length]: [u32; 2] = take(header)?;
        let start = header_bytes as usize + offset as usize;
        Some(start..start + length as usize).filter(|range| range.end <= bytes.len())
    };
    Some((section()?, section()?)).filter(|_| magic == MAGIC)
}
