//! Takes the messages out of `journalctl -o json` and `-o json-pretty`.
//!
//! The journal's other fields would separate the lines of a traceback by more than a pattern looks back.

use memchr::memmem;
use serde::Deserialize;

/// A longer message is cut into pieces, as a long line is.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

#[derive(Clone, Default)]
pub struct Journal {
    /// A message with a colour code is written as an array of numbers, which may span lines.
    in_array: bool,
    number: Option<u8>,
    message: Vec<u8>,
}

impl Journal {
    /// `None` if `line` is not the journal's. Otherwise the message that ends on this line, which may be empty.
    pub fn message_in(&mut self, line: &[u8]) -> Option<&[u8]> {
        if !self.in_array || self.message.len() >= MAX_MESSAGE_BYTES {
            self.message.clear();
        }
        if self.in_array {
            return self.read_array(line);
        }
        match line.trim_ascii_start() {
            // A line of `json-pretty` with a field such as `_CMDLINE`.
            [b'"', b'_', b'_' | b'A'..=b'Z', b'A'..=b'Z', ..] => return Some(&[]),
            [b'{' | b'"', ..] => {}
            _ => return None,
        }
        let key = b"\"MESSAGE\"";
        let value = line[memmem::find(line, key)? + key.len()..].trim_ascii_start().strip_prefix(b":")?;
        if let Some(numbers) = value.trim_ascii_start().strip_prefix(b"[") {
            return self.read_array(numbers);
        }
        self.message = String::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()?.into();
        Some(&self.message)
    }

    fn read_array(&mut self, text: &[u8]) -> Option<&[u8]> {
        self.in_array = false;
        for &byte in text {
            match byte {
                b'0'..=b'9' => {
                    self.number = Some(self.number.unwrap_or(0).saturating_mul(10).saturating_add(byte - b'0'));
                }
                b',' | b']' => self.message.extend(self.number.take()),
                b' ' | b'\t' => {}
                _ => {
                    self.number = None;
                    return None;
                }
            }
            if byte == b']' {
                return Some(&self.message);
            }
        }
        self.in_array = true;
        Some(if self.message.len() >= MAX_MESSAGE_BYTES { &self.message } else { &[] })
    }
}
