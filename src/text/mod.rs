//! Formats, parses and escapes the text that people read and write.

mod decode;
mod escape;
mod format;
mod parse;
mod pasted;

pub use decode::{decode, encoding_error};
pub use escape::{from_bytes, printable, shortened};
pub use format::{bytes, counted, duration, number, percent};
pub use parse::{closest, parse_bytes, parse_duration};
pub use pasted::{CURLY_QUOTES, INVISIBLE_CHARACTERS, paste_error};
