//! Reads a saved log: plain or gzipped, UTF-8 or UTF-16.

use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;

use super::{Log, LogScanner};

const PACKED: [(&[u8], &str); 4] =
    [(b"\x28\xb5\x2f\xfd", "zstdcat"), (b"\xfd7zXZ\0", "xzcat"), (b"BZh91AY", "bzcat"), (b"PK\x03\x04", "unzip -p")];

/// What the input holds, and the error that cut it short, if one did.
pub fn read(input: impl Read) -> (Log, io::Result<()>) {
    let mut scanner = LogScanner::new();
    let outcome = peek(input).and_then(|(start, input)| {
        if let Some((_, tool)) = PACKED.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(io::Error::other(format!("it is compressed; try: {tool} FILE | shmwarden explain")));
        }
        if start.starts_with(b"\x1f\x8b") {
            feed(&mut scanner, MultiGzDecoder::new(input))
        } else {
            feed(&mut scanner, input)
        }
    });
    (scanner.log(), outcome)
}

/// The first bytes, and a reader that still has them. An error among them is left for that reader to meet.
fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    let outcome = input.by_ref().take(1024).read_to_end(&mut start);
    if start.is_empty() {
        outcome?;
    }
    // A terminal would wait for a second Ctrl-D.
    let rest = input.take(if start.len() < 1024 { 0 } else { u64::MAX });
    Ok((start.clone(), Cursor::new(start).chain(rest)))
}

fn feed(scanner: &mut LogScanner, input: impl Read) -> io::Result<()> {
    let (start, mut input) = peek(input)?;
    let utf16 = utf16_order(&start);
    let mut buffer = vec![0; 256 << 10];
    let mut held = 0;
    loop {
        let length = match input.read(&mut buffer[held..]) {
            Ok(0) => return Ok(()),
            Ok(length) => held + length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        let Some(unit) = utf16 else {
            scanner.feed(&buffer[..length]);
            continue;
        };
        let units = buffer[..length].chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
        let text: String = char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
        scanner.feed(text.as_bytes());
        held = length % 2;
        buffer[0] = buffer[length - 1];
    }
}

/// Without a byte-order mark, UTF-16 shows as zeros in every other byte.
fn utf16_order(start: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    let mostly =
        |is_ascii: fn(&[u8]) -> bool| start.chunks_exact(2).filter(|pair| is_ascii(pair)).count() * 8 > start.len();
    if start.starts_with(b"\xff\xfe") {
        Some(u16::from_le_bytes)
    } else if start.starts_with(b"\xfe\xff") || mostly(|pair| matches!(pair, [0, 1..=255])) {
        Some(u16::from_be_bytes)
    } else {
        mostly(|pair| matches!(pair, [1..=255, 0])).then_some(u16::from_le_bytes as _)
    }
}
