//! Who makes which names in shared memory, and how their objects live.

mod table;

use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder};

use crate::model::{Pid, Process};
use crate::text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProducerId(u16);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Collected {
    /// Once proved to be orphans.
    ByDefault,
    /// Only under a rule that names the producer.
    OnRequest,
    #[default]
    Never,
}

/// A process that holds none of a producer's objects, but may still hand their names on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Custodian {
    /// By its command, of which the kernel keeps 15 bytes.
    Command(String),
    /// By a part of its command line.
    Argument(String),
}

impl Custodian {
    pub fn is(&self, process: &Process) -> bool {
        match self {
            Self::Command(command) => process.command.as_bytes() == &command.as_bytes()[..command.len().min(15)],
            Self::Argument(part) => process.command_line.contains(part),
        }
    }

    pub fn name(&self) -> &str {
        let (Self::Command(name) | Self::Argument(name)) = self;
        name
    }
}

/// One form of name. A producer with several forms has an entry for each.
#[derive(Clone, Debug, Default)]
pub struct Producer {
    pub name: String,
    /// Matches the whole name. The groups `pid` or `hexpid` are the creator's pid as it sees it,
    /// and objects with the same `group` stay or go together.
    pub pattern: String,
    /// The object is a folder of regular files, not a file.
    pub folder: bool,
    /// The permission bits that it asks for; a umask may have cleared some.
    pub mode: u16,
    pub collected: Collected,
    /// Why it is not collected by default.
    pub caution: &'static str,
    pub custodians: Vec<Custodian>,
    /// The start of the file name of a library that every creator maps.
    pub creator_library: Option<String>,
    /// Text that every match starts with, so that most patterns are never compiled.
    prefix: String,
    regex: OnceLock<Option<Regex>>,
}

/// What an object's name says.
#[derive(Default)]
pub struct NameParts<'a> {
    pub creator: Option<Pid>,
    pub group: Option<&'a [u8]>,
}

impl Producer {
    pub fn new(name: &str, pattern: &str) -> Self {
        Self { name: name.into(), pattern: pattern.into(), mode: 0o600, ..Self::default() }
    }

    pub fn compile(pattern: &str) -> Result<Regex, regex::Error> {
        // Compiled alone first, so that a stray bracket cannot escape the anchors.
        let build = |pattern: &str| RegexBuilder::new(pattern).unicode(false).size_limit(1 << 20).build();
        build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
    }

    fn regex(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| Self::compile(&self.pattern).ok()).as_ref()
    }

    fn makes(&self, name: &[u8]) -> bool {
        !self.pattern.is_empty()
            && name.starts_with(self.prefix.as_bytes())
            && self.regex().is_some_and(|regex| regex.is_match(name))
    }

    /// `None` if the name has no valid pid where it should, and so is not what it seems.
    pub fn parts<'a>(&self, name: &'a [u8]) -> Option<NameParts<'a>> {
        let groups = self.regex()?.captures(name)?;
        let digits = groups.name("pid").map(|pid| (pid, 10)).or_else(|| groups.name("hexpid").map(|pid| (pid, 16)));
        let creator = match digits {
            Some((digits, radix)) => Some(Pid::from_str_radix(str::from_utf8(digits.as_bytes()).ok()?, radix).ok()?),
            None => None,
        };
        Some(NameParts { creator, group: groups.name("group").map(|group| group.as_bytes()) })
    }
}

/// The built-in producers and then the operator's, so that no addition can claim a name that is
/// never collected.
#[derive(Debug)]
pub struct Catalogue {
    producers: Vec<Producer>,
    libraries: Vec<String>,
}

impl Catalogue {
    pub const OTHER: ProducerId = ProducerId(0);
    pub const SYSV: ProducerId = ProducerId(1);

    pub fn new(added: impl IntoIterator<Item = Producer>) -> Self {
        let producers: Vec<_> = table::built_in().into_iter().chain(added).collect();
        let mut libraries: Vec<_> = producers.iter().filter_map(|producer| producer.creator_library.clone()).collect();
        libraries.sort();
        libraries.dedup();
        libraries.truncate(u32::BITS as usize);
        Self { producers, libraries }
    }

    pub fn get(&self, id: ProducerId) -> &Producer {
        &self.producers[usize::from(id.0)]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Producer> {
        self.producers.iter()
    }

    /// The producer that a person named, or a message that helps them name it.
    pub fn named(&self, name: &str) -> Result<&Producer, String> {
        self.iter().find(|producer| producer.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let guess = text::closest(name, self.iter().map(|producer| producer.name.as_str()));
            let help = guess.map_or("docs/policy.md lists them".into(), |guess| format!("did you mean \"{guess}\"?"));
            format!("there is no producer \"{name}\"; {help}")
        })
    }

    pub fn recognise(&self, name: &[u8]) -> ProducerId {
        self.producers
            .iter()
            .position(|producer| producer.makes(name))
            .map_or(Self::OTHER, |index| ProducerId(index as u16))
    }

    /// What the probe must look for; see [`Holder::libraries`](crate::model::Holder::libraries).
    pub fn libraries(&self) -> &[String] {
        &self.libraries
    }

    pub fn library_bit(&self, producer: &Producer) -> Option<u32> {
        Some(1 << self.libraries.binary_search(producer.creator_library.as_ref()?).ok()?)
    }
}
