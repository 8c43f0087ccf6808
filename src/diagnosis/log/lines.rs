//! Strips from a line what terminals, launchers and log collectors added to it.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// Prefixes that a launcher puts before every line, to name its writer: the rank, container or host.
const WRITERS: &[&str] = &[
    r"\[(rank|default|worker|node|gpu|pod/)[^\]]{0,80}\]:?", // torchrun, kubectl --prefix
    r"\[\d+(,\d+)?\](<std(out|err)>)?:?",                    // mpirun --tag-output, Horovod
    r"\([\w.:-]*( \w+)? ?pid=\d+[^)]{0,60}\)",               // Ray, vLLM
    r"\d{1,5}:( |$)",                                        // srun --label
    r"[\w.-]+ +\|( |$)",                                     // Compose
    r"([a-z][a-z.-]*\d[a-z\d.-]*|\d+(\.\d+){3}):( |$)",      // pdsh, DeepSpeed
    r"([\w.-]+ )?[\w.-]+\[\d+\]:( |$)",                      // the journal
];

/// Prefixes that a library puts before its own lines only. They identify the writer if no launcher does.
const LIBRARIES: &[&str] = &[
    r"\[[\w.-]+:\d+( ?:\d+)*\]", // Open MPI, UCX
    r"[\w.-]+:\d+:\d+ \[\d+\]",  // NCCL
];

/// Prefixes that do not identify the writer, such as timestamps and log levels.
const STAMPS: &[&str] = &[
    r"\[?(\d{4}[-/])?\d\d[-/]\d\d(/\d{2,4})?(T|,? )\d\d:\d\d:\d\d([.,:]\d+)?( ?(Z|UTC|[+-]\d\d:?\d\d))?( \w{1,8}\]|\])?:?( -)?",
    r"\[?([a-z]{3} )?[a-z]{3} +\d+ \d\d:\d\d:\d\d(\.\d+)?( \d{4})?\]?",
    r"\[?\d\d:\d\d:\d\d([.,]\d+)?\]?",
    r"\[ *\d+\.\d+\]",                                  // dmesg
    r"\d+\.\ds\s+\d+\s",                                // Kaggle
    r"\[?[iwef]\d{3,4} \d\d:\d\d:[\d.]+( +\d+)? \S+\]", // glog
    r"std(out|err) [fp]( |$)",                          // CRI
    r"(?-i:\[?(DEBUG|INFO|WARNING|ERROR|CRITICAL)(\]:?|:| -| |$))",
    r"[\[{][\w./-]+\.py:\d+[\]}]", // vLLM, Airflow
    r"\[base\]",                   // Airflow's pod operator
    r#"\{"log": ?""#,              // Docker's json-file
    r"(?-i:E {3})",                // pytest
    r">+( |$)",                    // a quotation
];

struct Prefixes {
    /// Any prefix, so that a plain line needs only one search.
    any: Regex,
    library: Regex,
    stamp: Regex,
}

static PREFIXES: LazyLock<Prefixes> = LazyLock::new(|| {
    let any_of = |patterns: &[&str]| {
        let mut builder = RegexBuilder::new(&format!("^(?:{})", patterns.join("|")));
        builder.unicode(false).case_insensitive(true).build().expect("the prefixes are tested")
    };
    Prefixes { any: any_of(&[STAMPS, LIBRARIES, WRITERS].concat()), library: any_of(LIBRARIES), stamp: any_of(STAMPS) }
});

/// What an escape stands for. Anything else after a backslash or an ampersand is left alone.
const ESCAPES: &[(&str, &[u8])] = &[
    ("\\n", b"\n"),
    ("\\r", b"\n"),
    ("\\t", b" "),
    ("\\x00", b""),
    ("&lt;", b"<"),
    ("&gt;", b">"),
    ("&quot;", b"\""),
    ("&#39;", b"'"),
    ("&#x27;", b"'"),
    ("&nbsp;", b" "),
    ("#012", b"\n"),
    ("^@", b""),
    ("^M", b""),
];

/// The escape character as it is, and as JSON, Python, syslog and `cat -v` write it.
const ESCAPE_CHARACTERS: &[&str] = &["\x1b", "\\u001b", "\\u001B", "\\x1b", "\\033", "\\e", "#033", "^["];

/// Enough for the URL of a link. It bounds the search for the end of a terminal command.
const MAX_COMMAND_BYTES: usize = 2048;

#[derive(Clone, Default)]
pub struct Cleaner {
    plain: Vec<u8>,
}

impl Cleaner {
    /// Calls `each` with the writer and the text of every line in `raw`. JSON with an escaped `\n` holds
    /// several lines. Blank lines are left out.
    pub fn clean(&mut self, raw: &[u8], mut each: impl FnMut(Option<u64>, &[u8])) {
        let mut emit = |line: &[u8]| {
            let (writer, text) = strip_prefixes(line);
            if !text.is_empty() && !text.starts_with(b"\",\"stream\":") {
                each(writer, text);
            }
        };
        // Without an early exit, the compiler vectorises this loop.
        if !raw.iter().fold(false, |found, &byte| found | may_start_escape(byte)) {
            return emit(raw);
        }
        unescape(raw, &mut self.plain);
        self.plain.split(|&byte| byte == b'\n').for_each(emit);
    }
}

fn may_start_escape(byte: u8) -> bool {
    (byte < b' ') | (byte == b'\\') | (byte == b'&') | (byte == b'#') | (byte == b'^')
}

fn unescape(mut raw: &[u8], plain: &mut Vec<u8>) {
    plain.clear();
    while let Some(at) = raw.iter().position(|&byte| may_start_escape(byte)) {
        plain.extend_from_slice(&raw[..at]);
        raw = &raw[at..];
        let length = if let Some(length) = terminal_sequence(raw) {
            length
        } else if let Some((escape, meaning)) = ESCAPES.iter().find(|(escape, _)| raw.starts_with(escape.as_bytes())) {
            plain.extend_from_slice(meaning);
            escape.len()
        } else if let Some(character) = json_character(raw) {
            plain.extend(character.encode_utf8(&mut [0; 4]).bytes().filter(|&byte| byte != 0));
            6 // The length of `\uXXXX`.
        } else {
            match raw[0] {
                b'\t' => plain.push(b' '),
                b'\n' | b'\r' => plain.push(b'\n'),
                ..b' ' | b'\\' => {}
                other => plain.push(other),
            }
            1
        };
        raw = &raw[length..];
    }
    plain.extend_from_slice(raw);
}

/// The length of the colour code, cursor movement or link that `raw` starts with.
fn terminal_sequence(raw: &[u8]) -> Option<usize> {
    let start = ESCAPE_CHARACTERS.iter().find(|escape| raw.starts_with(escape.as_bytes()))?.len();
    let (&kind, rest) = raw[start..].split_first()?;
    let length = match kind {
        b'[' => rest.iter().take(64).position(|byte| !(b' '..=b'?').contains(byte))? + 1,
        b']' => command_length(rest)?,
        b'(' if !rest.is_empty() => 1,
        _ => return None,
    };
    Some(start + 1 + length)
}

/// The length of a terminal command such as a link or a title, after its `ESC ]` and with its terminator.
///
/// The search stops where the next command starts, so a line of unfinished commands is read only once.
fn command_length(rest: &[u8]) -> Option<usize> {
    let follows_escape = |at: usize| ESCAPE_CHARACTERS.iter().any(|escape| rest[..at].ends_with(escape.as_bytes()));
    let mut candidates = memchr::memchr3_iter(7, b'\\', b']', &rest[..rest.len().min(MAX_COMMAND_BYTES)]);
    let end = candidates.find(|&at| rest[at] != b']' || follows_escape(at))?;
    (rest[end] != b']').then_some(end + 1)
}

fn json_character(raw: &[u8]) -> Option<char> {
    let digits = str::from_utf8(raw.strip_prefix(b"\\u")?.get(..4)?).ok()?;
    Some(char::from_u32(u32::from_str_radix(digits, 16).ok()?).unwrap_or(' '))
}

/// Returns a hash that identifies the writer, and the rest of the line.
fn strip_prefixes(mut line: &[u8]) -> (Option<u64>, &[u8]) {
    let mut writer = None;
    loop {
        line = trim_frame(line);
        let Some(prefix) = PREFIXES.any.find(line) else { return (writer, line) };
        let names_writer = !(PREFIXES.stamp.is_match(line) || writer.is_some() && PREFIXES.library.is_match(line));
        if names_writer {
            let mix = |hash: u64, byte: &u8| hash.wrapping_mul(10).wrapping_add((*byte).into());
            writer = Some(prefix.as_bytes().trim_ascii().iter().fold(writer.unwrap_or(0), mix));
        }
        line = &line[prefix.end()..];
    }
}

/// Drops spaces, `|` and box-drawing characters from both ends, and a byte-order mark from the start.
fn trim_frame(mut line: &[u8]) -> &[u8] {
    loop {
        line = match line {
            [b' ' | b'|', rest @ ..] | [rest @ .., b' ' | b'|'] => rest,
            [0xe2, 0x94 | 0x95, _, rest @ ..] | [rest @ .., 0xe2, 0x94 | 0x95, _] => rest,
            [0xef, 0xbb, 0xbf, rest @ ..] | [0xc2, 0xa0, rest @ ..] => rest,
            _ => return line,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cleaned(raw: &str) -> String {
        let mut text = Vec::new();
        Cleaner::default().clean(raw.as_bytes(), |_, line| text.extend_from_slice(line));
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn an_unfinished_terminal_command_is_not_searched_past_the_next() {
        for escape in ["\x1b", "#033", "^["] {
            let line = cleaned(&format!("{escape}] Bus error {escape}]8;;http://[::1]/\x07link"));
            assert!(line.ends_with("] Bus error link"), "{line}");
        }
    }
}
