//! Parses a config's TOML within limits, and converts its keys to lower case. Strings are not changed.

use std::collections::BTreeMap;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use crate::text;

/// A config needs four levels. The toml crate allows 80, each with 80 dotted keys, which can overflow the stack.
const MAX_NESTING: usize = 8;
/// Limits the time to load a config: each value may need a user lookup, or a pattern to be compiled.
const MAX_VALUES: u64 = 20_000;

pub struct SyntaxError {
    /// The error's byte offset in the text.
    pub offset: usize,
    pub message: String,
}

pub fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, SyntaxError> {
    if let Some((offset, message)) = text::encoding_error(text) {
        return Err(SyntaxError { offset, message: message.into() });
    }
    check_limits(text)?;
    let written = DeTable::parse(text).map_err(|error| describe(&error, text))?;
    Ok(Spanned::new(written.span(), with_lower_case_keys(written.into_inner())?))
}

fn check_limits(text: &str) -> Result<(), SyntaxError> {
    let (mut nesting, mut values) = (0_usize, 0);
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => nesting += 1,
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => nesting = nesting.saturating_sub(1),
            TokenKind::Equals | TokenKind::Comma => values += 1,
            _ => {}
        }
        let refuse = |message| Err(SyntaxError { offset: token.span().start(), message });
        if nesting > MAX_NESTING {
            return refuse(format!("brackets are nested more than {MAX_NESTING} deep"));
        }
        if values > MAX_VALUES {
            return refuse(format!("the config has more than {}", text::counted(MAX_VALUES, "value")));
        }
    }
    Ok(())
}

fn describe(error: &toml::de::Error, text: &str) -> SyntaxError {
    let offset = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let line_start = text[..offset].rfind('\n').map_or(0, |end| end + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    let cause = text::paste_error(line).unwrap_or_else(|| error.message().into());
    SyntaxError { offset, message: format!("{cause}, in: {:.80}", line.trim()) }
}

type Entry<'a> = (Spanned<DeString<'a>>, Spanned<DeValue<'a>>);

fn with_lower_case_keys<'a>(entries: impl IntoIterator<Item = Entry<'a>>) -> Result<DeTable<'a>, SyntaxError> {
    let mut by_key: BTreeMap<String, Vec<Entry>> = BTreeMap::new();
    for entry in entries {
        by_key.entry(entry.0.get_ref().to_ascii_lowercase()).or_default().push(entry);
    }
    let mut table = DeTable::new();
    for (key, mut spellings) in by_key {
        spellings.sort_by_key(|(key, _)| key.span().start);
        let (keys, values): (Vec<_>, Vec<_>) = spellings.into_iter().unzip();
        if keys.len() > 1 && !can_merge(&values) {
            return Err(SyntaxError {
                offset: keys[1].span().start,
                message: format!("{key}: the key is given twice"),
            });
        }
        table.insert(Spanned::new(keys[0].span(), key.into()), merged(values)?);
    }
    Ok(table)
}

/// `[GC]` and `[[gc.rules]]` name the same table.
fn can_merge(values: &[Spanned<DeValue>]) -> bool {
    let is_table = |value: &Spanned<DeValue>| value.get_ref().is_table();
    values.iter().all(is_table) || values.iter().all(|value| value.get_ref().get(0).is_some_and(is_table))
}

/// `values` is one value, or several that pass [`can_merge`].
fn merged(values: Vec<Spanned<DeValue<'_>>>) -> Result<Spanned<DeValue<'_>>, SyntaxError> {
    let (span, is_table) = (values[0].span(), values[0].get_ref().is_table());
    let (mut entries, mut items) = (Vec::new(), Vec::new());
    for value in values {
        match value.into_inner() {
            DeValue::Table(table) => entries.extend(table),
            DeValue::Array(array) => items.extend(array),
            scalar => return Ok(Spanned::new(span, scalar)),
        }
    }
    if is_table {
        return Ok(Spanned::new(span, DeValue::Table(with_lower_case_keys(entries)?)));
    }
    // Rules apply in the order of the file.
    items.sort_by_key(|item| item.span().start);
    let items = items.into_iter().map(|item| merged(vec![item])).collect::<Result<_, _>>()?;
    Ok(Spanned::new(span, DeValue::Array(items)))
}
