//! Makes names that users choose safe to print.

use std::borrow::Cow;
use std::fmt::Write;

/// Converts bytes to a string, with `\xNN` for each byte that is not valid UTF-8.
pub fn from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text.into()
}

/// Escapes control and text-direction characters, so that the text stays on one line and cannot control a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let needs_escape = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        if needs_escape(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

/// Keeps only the start and the end of a long message, such as one that quotes a huge value.
pub fn shortened(message: &str) -> Cow<'_, str> {
    const KEPT_BYTES: usize = 400;
    if message.len() <= 2 * KEPT_BYTES {
        return message.into();
    }
    let (head, tail) =
        (message.floor_char_boundary(KEPT_BYTES), message.ceil_char_boundary(message.len() - KEPT_BYTES));
    format!("{} ... {}", &message[..head], &message[tail..]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_bytes_and_control_characters_are_escaped() {
        assert_eq!(from_bytes(b"caf\xc3\xa9\xff"), "café\\xff");
        assert_eq!(printable("a\nb\x1b[2J\u{9b}\u{202e}é"), "a\\nb\\u{1b}[2J\\u{9b}\\u{202e}é");
    }
}
