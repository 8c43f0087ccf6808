//! Reads a saved log: plain or gzipped, in UTF-8 or in UTF-16 with a byte-order mark.

use std::io::{self, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{Log, LogScanner};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// The magic number of each format that is not supported, and a command that unpacks the format.
const UNSUPPORTED_FORMATS: [(&[u8], &str); 4] =
    [(b"\x28\xb5\x2f\xfd", "zstdcat"), (b"\xfd7zXZ\0", "xzcat"), (b"BZh91AY", "bzcat"), (b"PK\x03\x04", "unzip -p")];
/// Enough for every magic number above.
const MAGIC_BYTES: usize = 8;
/// Large reads need few system calls.
const BUFFER_BYTES: usize = 256 << 10;

/// Returns what was found, even if an error ended the input early.
pub fn read_log(input: impl Read) -> (Log, io::Result<()>) {
    let mut scanner = LogScanner::default();
    let outcome = unpack(input, &mut scanner);
    (scanner.log(), outcome)
}

fn unpack(mut input: impl Read, scanner: &mut LogScanner) -> io::Result<()> {
    let mut start = Vec::new();
    input.by_ref().take(MAGIC_BYTES as u64).read_to_end(&mut start)?;
    if let Some((_, tool)) = UNSUPPORTED_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(io::Error::other(format!("the log is compressed; try: {tool} FILE | shmwarden explain")));
    }
    // A short input has ended, and another read from a terminal would wait for a second Ctrl-D.
    let rest = input.take(if start.len() < MAGIC_BYTES { 0 } else { u64::MAX });
    let input = Cursor::new(&start).chain(rest);
    if start.starts_with(GZIP_MAGIC) { decode(MultiGzDecoder::new(input), scanner) } else { decode(input, scanner) }
}

fn decode(input: impl Read, scanner: &mut LogScanner) -> io::Result<()> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, text), scanner).map(drop)
}
