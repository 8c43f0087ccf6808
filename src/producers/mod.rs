//! Recognises which program (the producer) created a name in shared memory, and describes its objects' life cycle. To
//! add a producer, see `table.rs`.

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

/// Whether a producer's orphans may be removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Collected {
    /// Removed even if no rule names the producer.
    ByDefault,
    /// Removed only under a rule that names the producer.
    OnRequest,
    #[default]
    Never,
}

/// The kernel's `PID_MAX_LIMIT`.
const MAX_PID: Pid = 4_194_304;

/// The size limit of one compiled pattern. Patterns can come from the config, so their memory needs a bound.
pub const MAX_REGEX_BYTES: usize = 1 << 20;
/// The size limit of one pattern's DFA cache. Past it, matching only gets slower.
const MAX_REGEX_CACHE_BYTES: usize = 32 << 10;

pub const TORCH_MANAGER: &str = "torch_shm_manager";
pub const TORCH_LIBRARY: &str = "libc10";
/// Depending on the build, the interpreter is in the executable or in a library.
pub const PYTHON_LIBRARIES: &[&str] = &["python", "libpython"];

/// The processes that do not hold a producer's objects, but may still pass their names to other processes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Custodians {
    #[default]
    None,
    /// Every tensor has one manager. The manager starts before the tensor, and all the tensor's holders connect to it.
    TorchManager,
    /// Python's resource tracker, which runs until the last process of its job exits.
    PythonTracker {
        /// The name is passed only to child processes, which inherit the job's tracker.
        inherited: bool,
    },
    /// Other programs, recognised by their command or by a part of their command line.
    Programs { commands: Vec<String>, arguments: Vec<String> },
}

impl Custodians {
    /// Whether the process's command or command line identifies it as a custodian.
    pub fn has_title_of(&self, process: &Process) -> bool {
        let has_argument = |part: &str| process.command_line.contains(part);
        match self {
            Self::None => false,
            Self::TorchManager => process.runs(TORCH_MANAGER),
            // Before Python 3.8 it was named `semaphore_tracker`.
            Self::PythonTracker { .. } => has_argument("resource_tracker") || has_argument("semaphore_tracker"),
            Self::Programs { commands, arguments } => {
                commands.iter().any(|command| process.runs(command)) || arguments.iter().any(|part| has_argument(part))
            }
        }
    }
}

/// One name pattern of a producer. A producer with several patterns has an entry for each.
#[derive(Clone, Debug, Default)]
pub struct Producer {
    pub name: String,
    /// A regular expression for the whole name. The capture group `pid` or `hexpid` is the creator's pid in its own
    /// namespace. Objects with the same `group` capture are kept or removed together.
    pub pattern: String,
    /// The object is a folder of regular files, not a file.
    pub folder: bool,
    /// Text that the name of each file in the folder contains.
    pub file_extension: &'static str,
    /// The mode that the producer asks for. A umask may have cleared some bits.
    pub mode: u16,
    pub collected: Collected,
    /// Why the producer is not collected by default.
    pub caution: &'static str,
    pub custodians: Custodians,
    /// A test of the file's content, for names that a person could have chosen.
    pub content: Option<ContentTest>,
    /// Prefixes of library file names. Every creator maps at least one of these libraries.
    pub creator_libraries: Vec<String>,
    /// [`Catalogue::library_bits`] of those libraries.
    pub creator_bits: Option<u32>,
    /// A creator may link the library statically. So a process without it can still be the creator, unless it is pid 1.
    pub links_statically: bool,
    /// The literal start of the pattern. Comparing it first means that most patterns are never compiled.
    prefix: String,
    regex: OnceLock<Option<Regex>>,
}

/// The parts captured from an object's name.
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
        // Compile the bare pattern first, so that a stray parenthesis cannot escape the anchors.
        build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
    }

    fn regex(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| Self::compile(&self.pattern, MAX_REGEX_BYTES).ok()).as_ref()
    }

    pub fn always_starts_with(&self, text: &str) -> bool {
        self.prefix.starts_with(text)
    }

    /// Whether `name` matches the pattern.
    pub fn makes(&self, name: &[u8]) -> bool {
        !self.pattern.is_empty()
            && self.prefix.bytes().zip(name).all(|(expected, &byte)| expected == byte)
            && self.regex().is_some_and(|regex| regex.is_match(name))
    }

    /// `None` if the name does not match, or has an impossible pid.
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

/// All producers. The built-in ones come first, so that a producer from the config cannot claim a name that is never
/// collected.
#[derive(Debug)]
pub struct Catalogue {
    producers: Vec<Producer>,
    /// For each byte, the producers whose names can start with it, in order.
    by_first_byte: Vec<Box<[ProducerId]>>,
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
        // Each library is one bit of a `u32` mask.
        libraries.truncate(u32::BITS as usize);
        let starting_with = |byte| {
            let can_start = |producer: &Producer| {
                !producer.pattern.is_empty() && producer.prefix.bytes().next().is_none_or(|first| first == byte)
            };
            producers
                .iter()
                .zip(0..)
                .filter(|(producer, _)| can_start(producer))
                .map(|(_, index)| ProducerId(index))
                .collect()
        };
        let by_first_byte = (0..=u8::MAX).map(starting_with).collect();
        let mut catalogue = Self { producers, by_first_byte, libraries };
        for index in 0..catalogue.producers.len() {
            catalogue.producers[index].creator_bits =
                catalogue.library_bits(&catalogue.producers[index].creator_libraries);
        }
        catalogue
    }

    pub fn get(&self, id: ProducerId) -> &Producer {
        &self.producers[usize::from(id.0)]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Producer> {
        self.producers.iter()
    }

    /// Finds a producer by name. The error suggests a similar name.
    pub fn named(&self, name: &str) -> Result<&Producer, String> {
        self.iter().find(|producer| producer.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let guess = text::closest(name, self.iter().map(|producer| producer.name.as_str()));
            let help = guess.map_or("docs/policy.md lists them".into(), |guess| format!("did you mean \"{guess}\"?"));
            format!("there is no producer \"{name}\"; {help}")
        })
    }

    /// Whether any policy could collect an object with this name.
    pub fn may_collect(&self, name: &[u8]) -> bool {
        let is_collected = |id: &ProducerId| self.get(*id).collected != Collected::Never;
        let makes = |id: &ProducerId| self.get(*id).makes(name);
        // The first condition rules out most names without running the slowest patterns.
        self.candidates(name).filter(is_collected).find(makes).is_some_and(|found| {
            !self.candidates(name).any(|earlier| earlier < found && !is_collected(&earlier) && makes(&earlier))
        })
    }

    pub fn recognise(&self, name: &[u8]) -> ProducerId {
        self.candidates(name).find(|&id| self.get(id).makes(name)).unwrap_or(Self::OTHER)
    }

    fn candidates(&self, name: &[u8]) -> impl Iterator<Item = ProducerId> {
        self.by_first_byte[usize::from(name.first().copied().unwrap_or(0))].iter().copied()
    }

    /// The libraries that the probe must look for; see [`Holder::libraries`](crate::model::Holder::libraries).
    pub fn libraries(&self) -> &[String] {
        &self.libraries
    }

    /// The bit mask of these libraries. `None` if the list is empty, or has a library that the probe does not look for.
    pub fn library_bits(&self, libraries: &[impl AsRef<str>]) -> Option<u32> {
        let bit = |wanted: &str| self.libraries.iter().position(|library| library == wanted).map(|index| 1 << index);
        libraries.iter().map(|library| bit(library.as_ref())).sum::<Option<u32>>().filter(|&bits| bits != 0)
    }
}
