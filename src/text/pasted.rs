//! Recognises characters from word processors and web pages that look like plain ones.

pub const CURLY_QUOTES: [char; 6] = ['“', '”', '„', '‘', '’', '‚'];
pub const INVISIBLE_CHARACTERS: [char; 4] = ['\u{a0}', '\u{202f}', '\u{200b}', '\u{feff}'];

/// The likely cause of a syntax error in a pasted line. A parser's own message would not name the cause.
pub fn paste_error(line: &str) -> Option<String> {
    if line.trim_start().starts_with("```") {
        return Some("the line is a Markdown fence; remove it".into());
    }
    if line.contains(CURLY_QUOTES) {
        return Some("the line has curly quotes; use straight ones".into());
    }
    let invisible = line.chars().find(|character| INVISIBLE_CHARACTERS.contains(character))?;
    Some(format!("the line has the invisible character U+{:04X}; use a plain space", u32::from(invisible)))
}
