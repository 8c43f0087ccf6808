//! Figures and names as people read and write them.

mod decode;
mod escape;
mod format;
mod parse;

pub use decode::decode;
pub use escape::{from_bytes, printable};
pub use format::{bytes, counted, duration, number, percent};
pub use parse::{closest, parse_bytes, parse_duration};
