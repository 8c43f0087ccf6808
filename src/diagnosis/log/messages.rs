//! Loads and indexes the table of error texts. The head of `messages.toml` explains each field.
//!
//! The agent shares this binary, so nothing is parsed until a log is read, and an entry's patterns
//! are compiled only once its first words have been seen.

use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use super::errno::{self, Errno, Spelling};
use super::figures::Figure;
use crate::diagnosis::Certainty;
use crate::model::Cause;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub id: String,
    #[serde(default)]
    pub program: String,
    #[serde(default)]
    pub(super) text: Vec<Pattern>,
    #[serde(default)]
    pub(super) errno: Vec<Errno>,
    pub(super) before: Option<Pattern>,
    pub(super) not_before: Option<Pattern>,
    pub(super) under: Option<Pattern>,
    #[serde(default)]
    pub(super) after_hints: Vec<String>,
    #[serde(default)]
    pub(super) implies: Vec<String>,
    #[serde(default)]
    pub(super) in_source: bool,
    #[serde(default)]
    pub(super) unit: String,
    #[serde(default)]
    pub(super) whole_line: bool,
    pub(super) path: Option<PathKind>,
    pub(super) bytes: Option<(u64, u64)>,
    pub(super) counter: Option<(u64, u64)>,
    #[serde(default)]
    pub bus_error: bool,
    #[serde(default)]
    pub role: Role,
    certain: Option<Cause>,
    likely: Option<Cause>,
    #[serde(default)]
    possible: Vec<Cause>,
    #[serde(default)]
    pub meaning: String,
    pub fix: Option<MessageFix>,
    #[cfg_attr(not(test), expect(dead_code, reason = "tests and the docs are made from it"))]
    pub example: String,
}

/// A fix that applies only to this error.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MessageFix {
    pub summary: String,
    pub shell: Option<String>,
    pub python: Option<String>,
    pub yaml: Option<String>,
    #[serde(default)]
    pub needs_admin: bool,
    #[serde(default)]
    pub is_fallback: bool,
}

/// How much a message says about why the job failed, most first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Error,
    /// Often the result of an earlier error, such as a launcher's exit code. Counts only if the log has no error.
    FollowOn,
    /// The program carried on, or such lines are common in healthy logs.
    Warning,
    /// Says only that something failed earlier.
    Symptom,
    /// An error that the table does not know.
    Unknown,
    /// Not an error. Shows where the job ran or which library it used.
    Hint,
}

/// Whether the path in an error is in /dev/shm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PathKind {
    Shm,
    Elsewhere,
    /// Elsewhere, or not known.
    NotShm,
    /// A path such as `/frames`, without a call that shows whether it is a name for `shm_open`. Counts as elsewhere too.
    Root,
}

impl PathKind {
    pub fn admits(self, found: Option<Self>) -> bool {
        found == Some(self)
            || (self, found) == (Self::Elsewhere, Some(Self::Root))
            || self == Self::NotShm && found != Some(Self::Shm)
    }
}

impl Message {
    /// The causes, likeliest first, each with the certainty that the text alone gives.
    pub fn causes(&self) -> impl Iterator<Item = (Cause, Certainty)> + '_ {
        let first = self.certain.or(self.likely).map(|cause| (cause, Certainty::Likely));
        first.into_iter().chain(self.possible.iter().map(|&cause| (cause, Certainty::Possible)))
    }

    pub fn usual_cause(&self) -> Option<Cause> {
        self.causes().next().map(|(cause, _)| cause)
    }

    /// Whether the message is recognised by an errno, not by a program's own text.
    pub fn is_errno(&self) -> bool {
        self.text.is_empty()
    }

    /// Whether the message is an errno without any context that shows a failed call.
    pub fn is_bare_errno(&self) -> bool {
        self.is_errno()
            && self.before.is_none()
            && self.under.is_none()
            && self.path.is_none()
            && self.after_hints.is_empty()
    }

    /// Whether the text leaves no doubt, so that a watched job's output alone confirms the cause.
    pub fn proves(&self, cause: Cause) -> bool {
        self.certain == Some(cause)
    }
}

#[derive(Debug, Deserialize)]
#[serde(from = "String")]
pub(super) struct Pattern {
    source: String,
    compiled: OnceLock<Regex>,
}

impl From<String> for Pattern {
    fn from(source: String) -> Self {
        Self { source: source.replace([' ', '\n'], ""), compiled: OnceLock::new() }
    }
}

impl Pattern {
    /// Matches at the start of a text.
    pub fn anchored(&self) -> &Regex {
        self.compiled.get_or_init(|| compile(&format!("^(?:{})", self.source)))
    }

    /// Matches anywhere. Both forms share one cache, so call only one of them on a pattern.
    pub fn floating(&self) -> &Regex {
        self.compiled.get_or_init(|| compile(&self.source))
    }

    pub fn has_figures(&self) -> bool {
        self.anchored().capture_names().flatten().next().is_some()
    }

    /// The plain words that every match starts with.
    fn first_words(&self) -> &str {
        let end = self.source.find(['\\', '(', '[', '{', '.', '?', '*', '+', '|']).unwrap_or(self.source.len());
        let last_is_optional = self.source[end..].starts_with(['?', '*']);
        &self.source[..end - usize::from(last_is_optional)]
    }
}

pub(super) fn compile(pattern: &str) -> Regex {
    let mut pattern = pattern.replace("{bytes}", r"(?<bytes>\d+)").replace("{pid}", r"(?<pid>\d+)");
    for (figure, name) in Figure::all() {
        let value = if figure.is_size() { r"\d+(?:\.\d+)?(?:[kmgt]i?b?)?" } else { r"\d+" };
        pattern = pattern.replace(&format!("{{{name}}}"), &format!("(?<{name}>{value})"));
    }
    RegexBuilder::new(&pattern).unicode(false).build().expect("a test compiles every pattern")
}

/// Words at which a message may start.
pub(super) struct Trigger {
    pub words: Vec<u8>,
    pub message: &'static Message,
    /// `None` for a message without `text`, which is recognised by its errno.
    pub pattern: Option<&'static Pattern>,
}

pub(super) struct Index {
    /// Finds the words of any trigger.
    pub finder: Regex,
    /// Indexed by first byte. Each list is in the order of the table.
    pub triggers: Vec<Vec<Trigger>>,
    pub errnos: Vec<Vec<Spelling>>,
}

pub fn table() -> &'static [Message] {
    #[derive(Deserialize)]
    struct File {
        message: Vec<Message>,
    }
    static TABLE: LazyLock<File> =
        LazyLock::new(|| toml::from_str(include_str!("messages.toml")).expect("a test reads the table"));
    &TABLE.message
}

pub(super) static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let errnos = errno::spellings();
    let mut triggers: Vec<Vec<Trigger>> = std::iter::repeat_with(Vec::new).take(128).collect();
    let mut all_words = std::collections::BTreeSet::new();
    for message in table() {
        let texts = message.text.iter().map(|pattern| (pattern.first_words(), Some(pattern)));
        let bare_errnos = errnos
            .iter()
            .filter(|spelling| message.text.is_empty() && spelling.stands_alone)
            .filter(|spelling| message.errno.contains(&spelling.errno))
            .map(|spelling| (spelling.text.as_str(), None));
        for (words, pattern) in texts.chain(bare_errnos) {
            all_words.insert(regex::escape(words));
            triggers[usize::from(words.as_bytes()[0])].push(Trigger { words: words.into(), message, pattern });
        }
    }
    let mut by_first_byte: Vec<Vec<Spelling>> = std::iter::repeat_with(Vec::new).take(128).collect();
    let finder = compile(&Vec::from_iter(all_words).join("|"));
    errnos.into_iter().for_each(|spelling| by_first_byte[usize::from(spelling.text.as_bytes()[0])].push(spelling));
    Index { finder, triggers, errnos: by_first_byte }
});
