//! Parses YAML within limits. An error names the line and the key, but never a value, which may be a secret.

use serde::de::DeserializeOwned;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle};
use serde_saphyr::{Error, ExternalMessageSource, MessageFormatter, UserMessageFormatter};

use crate::text;

/// A web config needs three levels.
const MAX_NESTING: usize = 16;
/// These three stop a small file from expanding into a huge one. An alias counts in full at each use.
const MAX_ALIASES: usize = 1000;
const MAX_NODES: usize = 50_000;
const MAX_TEXT_BYTES: usize = 2 << 20;

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    if let Some((offset, message)) = text::encoding_error(text) {
        return Err(format!("line {}: {message}", text[..offset].matches('\n').count() + 1));
    }
    let text = without_empty_last_documents(text);
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_NESTING,
            flow_nesting_limit: MAX_NESTING,
            max_aliases: MAX_ALIASES,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut track = serde_path_to_error::Track::new();
    let result = serde_saphyr::with_deserializer_from_str_with_options(text, options, |deserializer| {
        T::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
    });
    result.map_err(|error| {
        let number = error.location().map_or(1, |location| location.line() as usize).max(1);
        let key = track.path().to_string();
        let key = key.trim_end_matches(['.', '?']);
        // In `{ada:secret}` the secret is a part of the key.
        if let Some((key, _)) = key.split_once(':') {
            return format!("line {number}: {key}: put a space after the colon");
        }
        match line_error(text, number).filter(|_| is_syntax_error(&error)) {
            Some(cause) => cause,
            None if key.is_empty() => format!("line {number}: {}", describe(&error)),
            None => format!("line {number}: {key}: {}", describe(&error)),
        }
    })
}

/// Templates often end in `---`. A second document with content is still an error, since the toolkit would ignore it.
fn without_empty_last_documents(text: &str) -> &str {
    let is_empty = |line: &&str| line.trim_end() == "---" || line.trim().is_empty() || line.starts_with('#');
    let empty_bytes: usize = text.split_inclusive('\n').rev().take_while(is_empty).map(str::len).sum();
    &text[..text.len() - empty_bytes]
}

/// Names the first line with curly quotes or an invisible character. YAML treats them as part of an unquoted word, so
/// `“ada”` defines a user who cannot log in.
pub fn pasted_characters(text: &str) -> Option<String> {
    let is_pasted = |word: &str| word.starts_with(text::CURLY_QUOTES) || word.contains(text::INVISIBLE_CHARACTERS);
    let mut events = Parser::new_from_str(text).map_while(Result::ok);
    let lines = events.find_map(|(event, span)| match event {
        Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } if is_pasted(&value) => {
            Some(span.start.line()..=span.end.line())
        }
        _ => None,
    });
    let errors = text.lines().zip(1..).filter(|(_, number)| lines.as_ref().is_some_and(|lines| lines.contains(number)));
    errors.filter_map(|(line, number)| Some(format!("line {number}: {}", text::paste_error(line)?))).next()
}

fn line_error(text: &str, number: usize) -> Option<String> {
    let line = text.lines().nth(number - 1)?;
    let has_tab = line.trim_start_matches(' ').starts_with('\t');
    let cause =
        if has_tab { "the line is indented with a tab; YAML needs spaces".into() } else { text::paste_error(line)? };
    Some(format!("line {number}: {cause}"))
}

fn is_syntax_error(error: &Error) -> bool {
    matches!(error, Error::ExternalMessage { .. })
}

fn describe(error: &Error) -> String {
    let too_deep = || format!("lists and mappings are nested more than {MAX_NESTING} deep");
    let too_many = |count: usize, what| format!("the file has more than {} {what}", text::number(count as u64));
    match error.original_error() {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep(),
        Error::Budget { breach: BudgetBreach::Aliases { .. }, .. } => too_many(MAX_ALIASES, "aliases"),
        Error::Budget { breach: BudgetBreach::Nodes { .. }, .. } => {
            too_many(MAX_NODES, "keys and values, with its aliases expanded")
        }
        Error::Budget { breach: BudgetBreach::ScalarBytes { .. }, .. } => {
            format!("the file has more than {} of text, with its aliases expanded", text::bytes(MAX_TEXT_BYTES as u64))
        }
        Error::SerdeUnknownField { field, expected, .. } => match text::closest(field, expected.iter().copied()) {
            Some(choice) => format!("the key is not supported; did you mean {choice}?"),
            None => format!("the key is not supported; use one of {}", expected.join(", ")),
        },
        Error::DuplicateMappingKey { key: Some(key), .. } => format!("the key {key} is given twice"),
        Error::Unexpected { expected: "mapping start", .. } => "expected indented lines of `key: value`".into(),
        Error::Unexpected { expected: "sequence start", .. } => "expected a list, such as [a, b]".into(),
        Error::Unexpected { expected: "string scalar", .. } => "expected a single value".into(),
        Error::ExternalMessage { source, .. } if is_nesting_error(source) => too_deep(),
        other => UserMessageFormatter.format_message(other).into_owned(),
    }
}

fn is_nesting_error(source: &ExternalMessageSource) -> bool {
    matches!(source, ExternalMessageSource::Parser(error) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded))
}
