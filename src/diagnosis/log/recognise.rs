//! Decides which message, if any, starts at an offset in the text, and extracts its details.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::errno::Errno;
use super::figures::{Figure, Figures};
use super::messages::{INDEX, Message, PathKind, Pattern, Role, Trigger, compile};
use super::window::Window;
use super::{Log, LogMatch};
use crate::model::Cause;
use crate::producers::torch_name::TorchName;
use crate::text;

// How far from a message's first words each part may be, not counting spaces. Reading further would
// pick up parts of unrelated messages.
const MAX_MESSAGE_BYTES: usize = 500;
const ERRNO_AFTER: usize = 60;
const SAME_MESSAGE_BEFORE: usize = 140;
const TRACEBACK_BEFORE: usize = 600;
const RETRY_AFTER: usize = 1000;
/// How often one message may repeat its errno. Without a limit, a run of equal lines costs quadratic time.
const MAX_ERRNO_SPELLINGS: usize = 4;
/// A shorter text could be part of another word, so it must start and end at a word boundary.
const SHORT_TEXT_BYTES: usize = 12;
/// About three lines on a terminal.
const MAX_QUOTE_BYTES: usize = 300;

struct ContextPatterns {
    shm_path: Regex,
    shm_call: Regex,
    source_file: Regex,
    source_code: Regex,
    carried_on: Regex,
    retry: Regex,
    file_tool: Regex,
    glob: Regex,
    passed_test: Regex,
}

static CONTEXT: LazyLock<ContextPatterns> = LazyLock::new(|| ContextPatterns {
    shm_path: compile(
        r"^(?:(?<folder>(?:/var)?/(?:dev|run)/shm)|/(?:torch_\d|psm\d?_|wnsm_|mp-|loky-|nccl-|paddle_\d|mx_|sem\.|postgresql\.\d|__kmp|\d{5,6}_))",
    ),
    shm_call: compile(r"shm_?(?:open|unlink)|sem_open|shared_?mem|boost::interprocess"),
    source_file: compile(r"^[\w./+-]*?\.(?:py|pyx|c|cc|cpp|cu|h|hpp|rs|go|sh|so)(?:[,:(.]|$)"),
    // The start of a line of source code in a traceback, which may quote the text of an error.
    source_code: compile(
        r##"(?:^|\s)raise [\w.]+\(|errno\.$|^(?:-+>|\xe2\x9d\xb1) *\d+ |^\d+ (?:\W*#|[^:]*["'][^:]*$)"##,
    ),
    carried_on: compile(r"(?i)retrying|trying again|skipping|falling back|reducing (the )?batch|Warning: "),
    // The pattern requires a number, because a fatal error is often followed by advice to try a smaller batch.
    retry: compile(
        r"(?:trying|reducing|halving|decreasing|lowering)(?:again|with|the|a|smaller)*batch_?size(?:to|of|from|[=:])?\d",
    ),
    file_tool: compile(r"(?:rm|rmdir|ls|du|df|find|stat|chmod|chown|chgrp|lsof|fuser):[^:]*:$"),
    glob: compile(r"/shm/[\w./-]*\*"),
    passed_test: compile(r"[\])\w] (?:PASSED|SKIPPED|XFAIL)\b|^(?:PASSED|SKIPPED|XFAIL) | \.\.\. ok$"),
});

/// A window's text in the form that patterns match: in lower case, without spaces or quotes. All
/// offsets here are into `dense`.
pub struct DenseText<'a> {
    pub window: &'a Window,
    pub dense: &'a [u8],
    /// Where each byte of `dense` is in the window.
    pub origins: &'a [usize],
}

struct ErrorPath {
    kind: PathKind,
    /// Relative to /dev/shm.
    name: Option<String>,
}

impl DenseText<'_> {
    /// Records the first message of the table that starts at `start`. Returns the offset to search from next.
    pub fn recognise(&self, start: usize, log: &mut Log) -> usize {
        for trigger in &INDEX.triggers[usize::from(self.dense[start])] {
            if !self.dense[start..].starts_with(&trigger.words) {
                continue;
            }
            let message = trigger.message;
            let (is_hint, is_known) = (message.role == Role::Hint, |id: &String| log.hints.contains(id.as_str()));
            let adds_nothing = is_hint && is_known(&message.id) && !trigger.pattern.is_some_and(Pattern::has_figures);
            if adds_nothing || !message.after_hints.iter().all(is_known) {
                continue;
            }
            let Some((end, found, figures)) = self.match_at(trigger, start) else { continue };
            if !is_hint && (self.is_source_code(start) || self.is_noise(start, &found)) {
                return end;
            }
            log.figures.merge(figures);
            log.hints.extend(message.implies.iter().map(String::as_str));
            if !is_hint {
                log.add(found);
                return end;
            }
            log.hints.insert(&message.id);
        }
        start + 1
    }

    fn match_at(&self, trigger: &Trigger, start: usize) -> Option<(usize, LogMatch, Figures)> {
        let message = trigger.message;
        if trigger.words.len() < SHORT_TEXT_BYTES && !self.is_word_edge(start) {
            return None;
        }
        let ahead = &self.dense[start..self.dense.len().min(start + MAX_MESSAGE_BYTES)];
        let captures = match trigger.pattern {
            Some(pattern) => Some(pattern.anchored().captures(ahead)?),
            None => None,
        };
        let mut end = start + captures.as_ref().map_or(0, |captures| captures.get_match().end());
        if !message.errno.is_empty() {
            let reach = if captures.is_some() { ERRNO_AFTER } else { 1 };
            end = self.errno_within(end..end + reach).filter(|(errno, _)| message.errno.contains(errno))?.1;
        } else if (end - start < SHORT_TEXT_BYTES || self.dense[end - 1].is_ascii_digit()) && !self.is_word_edge(end) {
            return None;
        }
        let whole_line =
            || self.window.line_around(self.origins[start]) == (self.origins[start]..self.origins[end - 1] + 1);
        if message.whole_line && !whole_line() {
            return None;
        }
        let behind = |reach: usize| &self.dense[start.saturating_sub(reach)..start];
        let surroundings = [(&message.before, SAME_MESSAGE_BEFORE), (&message.under, TRACEBACK_BEFORE)];
        for (pattern, reach) in surroundings {
            if pattern.as_ref().is_some_and(|pattern| !pattern.floating().is_match(behind(reach))) {
                return None;
            }
        }
        if message.not_before.as_ref().is_some_and(|pattern| pattern.floating().is_match(behind(SAME_MESSAGE_BEFORE))) {
            return None;
        }
        let path = self.path(start..end, captures.is_none());
        if message.path.is_some_and(|wanted| !wanted.admits(path.as_ref().map(|path| path.kind))) {
            return None;
        }
        let number = |name| self.number(start, captures.as_ref()?.name(name)?.range());
        let name = path
            .filter(|path| path.kind == PathKind::Shm || message.path == Some(path.kind))
            .and_then(|path| path.name);
        let torch_name = name.as_ref().and_then(|name| TorchName::parse(name.as_bytes()));
        let (maker, counter) = torch_name.map_or((None, None), |name| (Some(name.maker.into()), name.counter));
        let within = |range: Option<(u64, u64)>, value: Option<u64>| {
            range.is_none_or(|(min, max)| value.is_some_and(|value| (min..=max).contains(&value)))
        };
        if !within(message.bytes, number("bytes")) || !within(message.counter, counter) {
            return None;
        }
        let position = self.window.position(self.origins[start]);
        let quote = self.quote(start..end);
        let found = LogMatch {
            message,
            role: role_of(message, &quote, &self.dense[end..self.dense.len().min(end + RETRY_AFTER)]),
            line: position.0,
            position,
            quote,
            times: 1,
            bytes: number("bytes"),
            names: name.into_iter().collect(),
            pids: [number("pid"), maker].into_iter().flatten().filter_map(|pid| pid.try_into().ok()).collect(),
            counter,
        };
        let mut figures = Figures::default();
        for (figure, name) in Figure::all() {
            let Some(range) = captures.as_ref().and_then(|captures| Some(captures.name(name)?.range())) else {
                continue;
            };
            let value =
                if figure.is_size() { self.size(start, range, &message.unit) } else { self.number(start, range) };
            value.inspect(|&value| figures.add(figure, value));
        }
        Some((end, found, figures))
    }

    /// Whether a word of the original text can start or end just before `at`.
    fn is_word_edge(&self, at: usize) -> bool {
        at == 0
            || at == self.dense.len()
            || self.origins[at] > self.origins[at - 1] + 1
            || !self.dense[at].is_ascii_alphanumeric()
            || !self.dense[at - 1].is_ascii_alphanumeric()
    }

    /// The bytes of the original text that were removed just before `at`.
    fn gap(&self, at: usize) -> &[u8] {
        &self.window.text[at.checked_sub(1).map_or(0, |last| self.origins[last] + 1)..self.origins[at]]
    }

    /// Parses a captured number. It ends at the first space in the original text, which `dense` has lost.
    fn number(&self, offset: usize, digits: Range<usize>) -> Option<u64> {
        let (start, end) = (offset + digits.start, offset + digits.end);
        let end = (start + 1..end).find(|&at| self.gap(at).contains(&b' ')).unwrap_or(end);
        str::from_utf8(&self.dense[start..end]).ok()?.parse().ok()
    }

    /// Parses a captured size. In `dense`, the next word can look like more digits or like a unit.
    fn size(&self, offset: usize, captured: Range<usize>, default_unit: &str) -> Option<u64> {
        let (start, end) = (offset + captured.start, offset + captured.end);
        let is_next_number = |&at: &usize| self.dense[at].is_ascii_digit() && !self.gap(at).is_empty();
        let end =
            (start + 1..end).find(is_next_number).or_else(|| (start + 1..=end).rfind(|&at| self.is_word_edge(at)))?;
        let size = String::from_iter(self.origins[start..end].iter().map(|&at| char::from(self.window.text[at])));
        let unit = if size.ends_with(char::is_alphabetic) { "" } else { default_unit };
        // The kernel's kB is 1,024 bytes.
        text::parse_bytes(&(size.replace("kB", "k").replace("KB", "k") + unit))
            .ok()
            .filter(|_| self.is_word_edge(start))
    }

    /// The first errno that starts in `range`, and where it ends. `[Errno 24] Too many open files` counts once.
    fn errno_within(&self, range: Range<usize>) -> Option<(Errno, usize)> {
        let first_in = |range: Range<usize>| {
            (range.start..range.end.min(self.dense.len())).find_map(|at| {
                INDEX.errnos[usize::from(self.dense[at])].iter().find_map(|spelling| {
                    let end = at + spelling.text.len();
                    let whole =
                        || spelling.text.len() >= SHORT_TEXT_BYTES || self.is_word_edge(at) && self.is_word_edge(end);
                    (self.dense[at..].starts_with(spelling.text.as_bytes()) && whole()).then_some((spelling.errno, end))
                })
            })
        };
        let (mut errno, mut end) = first_in(range)?;
        for _ in 1..MAX_ERRNO_SPELLINGS {
            let Some((again, further)) = first_in(end..end + 3) else { break };
            // A wrap in the middle of "Errno 24" leaves "Errno 2", which the words then correct.
            if again != errno && !self.dense[end].is_ascii_digit() {
                break;
            }
            (errno, end) = (again, further);
        }
        Some((errno, end))
    }

    /// The path that a message is about: in the message or right after it, or else just before a bare errno.
    fn path(&self, message: Range<usize>, look_back: bool) -> Option<ErrorPath> {
        let after = self.dense.len().min(message.end + 3);
        let before = if look_back { message.start.saturating_sub(SAME_MESSAGE_BEFORE) } else { message.start };
        let mut offsets = (message.start..after).chain((before..message.start).rev());
        let named_call = || CONTEXT.shm_call.is_match(&self.dense[before..message.start]);
        match offsets.find_map(|at| self.path_at(at)) {
            // shm_open takes a name such as `/frames`, which is in /dev/shm.
            Some(ErrorPath { kind: PathKind::Root, name }) if named_call() => {
                Some(ErrorPath { kind: PathKind::Shm, name })
            }
            None if named_call() => Some(ErrorPath { kind: PathKind::Shm, name: None }),
            path => path,
        }
    }

    fn path_at(&self, at: usize) -> Option<ErrorPath> {
        if self.dense[at] != b'/' {
            return None;
        }
        if at > 0 && self.gap(at).is_empty() && !b"<=(:[".contains(&self.dense[at - 1]) {
            return None;
        }
        if let Some(found) = CONTEXT.shm_path.captures(&self.dense[at..]) {
            let slash = at + found.name("folder").map_or(0, |folder| folder.end());
            let has_name = self.dense.get(slash) == Some(&b'/');
            return Some(ErrorPath { kind: PathKind::Shm, name: has_name.then(|| self.word(slash + 1)).flatten() });
        }
        // After a line break this may be the middle of a wrapped path, which is classified by its start.
        let before = &self.window.text[..self.origins[at]];
        let last_word = before.strip_suffix(b"\n").and_then(|lines| lines.rsplit(u8::is_ascii_whitespace).next());
        let wrapped = last_word.is_some_and(|word| word.contains(&b'/'));
        let word = self.word(at)?;
        let is_data = word.len() > 1 && !CONTEXT.source_file.is_match(word.as_bytes());
        let name = word.strip_prefix('/').filter(|name| !name.contains('/')).map(String::from);
        let kind = if name.is_some() { PathKind::Root } else { PathKind::Elsewhere };
        (is_data && !wrapped).then_some(ErrorPath { kind, name })
    }

    /// The path that starts at `start`, as it was written. The path continues over a line break only
    /// if a quote or `>` then closes it.
    fn word(&self, start: usize) -> Option<String> {
        let in_path = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte);
        let continues = |at: usize| in_path(self.dense[at]) && (at == start || matches!(self.gap(at), b"" | b"\n"));
        let mut end = (start..self.dense.len()).take(255).take_while(|&at| continues(at)).last()? + 1;
        let next = self.window.text[self.origins[end - 1] + 1..].trim_ascii_start();
        let colon_apart = next.starts_with(b":") && self.gap(end) == b" ";
        if !matches!(next.first(), Some(b'>' | b'\'' | b'"')) && !colon_apart {
            end = (start + 1..end).find(|&at| !self.gap(at).is_empty()).unwrap_or(end);
        }
        let word: String = self.origins[start..end].iter().map(|&at| char::from(self.window.text[at])).collect();
        Some(word.trim_end_matches('.').to_owned()).filter(|word| !word.is_empty())
    }

    fn is_source_code(&self, start: usize) -> bool {
        let at = self.origins[start];
        let line = self.window.line_around(at).start.max(at.saturating_sub(MAX_QUOTE_BYTES));
        CONTEXT.source_code.is_match(&self.window.text[line..at])
    }

    /// Whether the match is only a passed test's name, or a tool such as `rm` that met a missing file or
    /// another user's file.
    fn is_noise(&self, start: usize, found: &LogMatch) -> bool {
        let (message, quote) = (found.message, found.quote.as_bytes());
        let from = start.saturating_sub(SAME_MESSAGE_BEFORE);
        let by_file_tool = || {
            CONTEXT.file_tool.find(&self.dense[from..start]).is_some_and(|tool| self.is_word_edge(from + tool.start()))
        };
        let is_absent_or_denied = message.errno.iter().any(|errno| matches!(errno, Errno::Enoent | Errno::Eacces));
        CONTEXT.passed_test.is_match(quote)
            || message.is_errno() && is_absent_or_denied && (by_file_tool() || CONTEXT.glob.is_match(quote))
    }

    /// The lines that hold a message, cut to about `MAX_QUOTE_BYTES`.
    fn quote(&self, message: Range<usize>) -> String {
        let (first, last) = (self.origins[message.start], self.origins[message.end - 1]);
        let (line_start, line_end) = (self.window.line_around(first).start, self.window.line_around(last).end);
        let start = if first - line_start > MAX_QUOTE_BYTES / 3 { first } else { line_start };
        let end = line_end.min((start + MAX_QUOTE_BYTES).max(last + 1));
        let words = String::from_utf8_lossy(&self.window.text[start..end]);
        let (open, close) = (if start > line_start { "... " } else { "" }, if end < line_end { " ..." } else { "" });
        format!("{open}{}{close}", Vec::from_iter(words.split_whitespace()).join(" "))
    }
}

/// An error that the program caught is only a warning, as in a search for the largest batch that fits the GPU.
fn role_of(message: &Message, quote: &str, ahead: &[u8]) -> Role {
    let is_not_shm = message.proves(Cause::NotSharedMemory);
    let caught = (message.is_errno() || is_not_shm) && CONTEXT.carried_on.is_match(quote.as_bytes())
        || is_not_shm && CONTEXT.retry.is_match(ahead);
    if message.role == Role::Error && caught {
        return Role::Warning;
    }
    message.role
}
