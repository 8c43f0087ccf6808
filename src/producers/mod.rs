//! Who makes which names in shared memory, and how their objects live.

mod content;
mod table;
pub mod torch_name;

use std::sync::OnceLock;

pub use content::{Content, ContentTest, Sample};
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

/// The kernel's `PID_MAX_LIMIT`.
const MAX_PID: Pid = 4_194_304;

/// What one compiled pattern may take, and its cache of states besides. Past the second it only matches more slowly.
pub const MAX_REGEX_BYTES: usize = 1 << 20;
const MAX_REGEX_CACHE_BYTES: usize = 32 << 10;

pub const TORCH_MANAGER: &str = "torch_shm_manager";
pub const TORCH_LIBRARY: &str = "libc10";
/// The interpreter is a program or a library, as it was built.
pub const PYTHON_LIBRARIES: &[&str] = &["python", "libpython"];

/// The processes that hold none of a producer's objects, but may still hand their names on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Custodians {
    #[default]
    None,
    /// Every tensor has one manager, which starts before it and which all its holders are connected to.
    TorchManager,
    /// Python's resource tracker, which lives for as long as any process of its job.
    PythonTracker {
        /// The name is only ever handed to child processes, which inherit the job's tracker.
        inherited: bool,
    },
    /// Programs of which nothing more is known: by command, and by a part of the command line.
    Programs { commands: Vec<String>, arguments: Vec<String> },
}

impl Custodians {
    /// Whether the process's command or command line says that it is one.
    pub fn has_title_of(&self, process: &Process) -> bool {
        let has_argument = |part: &str| process.command_line.contains(part);
        match self {
            Self::None => false,
            Self::TorchManager => process.runs(TORCH_MANAGER),
            // It had the second name before Python 3.8.
            Self::PythonTracker { .. } => has_argument("resource_tracker") || has_argument("semaphore_tracker"),
            Self::Programs { commands, arguments } => {
                commands.iter().any(|command| process.runs(command)) || arguments.iter().any(|part| has_argument(part))
            }
        }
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
    /// What the names of those files have in them.
    pub file_ending: &'static str,
    /// The permission bits that it asks for; a umask may have cleared some.
    pub mode: u16,
    pub collected: Collected,
    /// Why it is not collected by default.
    pub caution: &'static str,
    pub custodians: Custodians,
    /// For a name that a person could have chosen.
    pub content: Option<ContentTest>,
    /// The starts of the file names of libraries, of which every creator maps one.
    pub creator_libraries: Vec<String>,
    /// A creator may have that library built in, so its absence rules out only the first process.
    pub links_statically: bool,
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

    pub fn compile(pattern: &str, max_bytes: usize) -> Result<Regex, regex::Error> {
        let build = |pattern: &str| {
            RegexBuilder::new(pattern)
                .unicode(false)
                .size_limit(max_bytes)
                .dfa_size_limit(MAX_REGEX_CACHE_BYTES)
                .build()
        };
        // Compiled alone first, so that a stray bracket cannot escape the anchors.
        build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
    }

    fn regex(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| Self::compile(&self.pattern, MAX_REGEX_BYTES).ok()).as_ref()
    }

    pub fn always_starts_with(&self, text: &str) -> bool {
        self.prefix.starts_with(text)
    }

    pub fn makes(&self, name: &[u8]) -> bool {
        // Most names differ in their first byte, and a call to memcmp for each producer was a third of a scan.
        !self.pattern.is_empty()
            && self.prefix.bytes().zip(name).all(|(expected, &byte)| expected == byte)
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
        let parts = NameParts { creator, group: groups.name("group").map(|group| group.as_bytes()) };
        creator.is_none_or(|pid| (1..=MAX_PID).contains(&pid)).then_some(parts)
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
        let mut libraries: Vec<String> = PYTHON_LIBRARIES.iter().map(|&library| library.into()).collect();
        for library in producers.iter().flat_map(|producer| &producer.creator_libraries) {
            if !libraries.contains(library) {
                libraries.push(library.clone());
            }
        }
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

    pub fn may_collect(&self, name: &[u8]) -> bool {
        let is_collected = |producer: &Producer| producer.collected != Collected::Never;
        // The first test alone rules out most names, and spares them the slowest patterns.
        self.iter().any(|producer| is_collected(producer) && producer.makes(name))
            && is_collected(self.get(self.recognise(name)))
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

    /// `None` if there are none, or one that is not looked for.
    pub fn library_bits(&self, libraries: &[impl AsRef<str>]) -> Option<u32> {
        let bit = |wanted: &str| self.libraries.iter().position(|library| library == wanted).map(|index| 1 << index);
        libraries.iter().map(|library| bit(library.as_ref())).sum::<Option<u32>>().filter(|&bits| bits != 0)
    }
}
