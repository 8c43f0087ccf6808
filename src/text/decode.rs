//! Decodes a small text file, whichever editor saved it.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytes;

/// Decodes UTF-8, or UTF-16 with a byte-order mark, and converts line ends to `\n`. Invalid bytes become U+FFFD,
/// which is harmless in a comment.
pub fn decode(file: &[u8]) -> String {
    let mut utf8 = Vec::new();
    // Reading from a slice cannot fail.
    let _ = DecodeReaderBytes::new(file).read_to_end(&mut utf8);
    String::from_utf8_lossy(&utf8).replace("\r\n", "\n").replace('\r', "\n")
}

/// The offset of the first NUL byte, and a message. UTF-16 without a byte-order mark is decoded as UTF-8 full of them.
pub fn encoding_error(text: &str) -> Option<(usize, &'static str)> {
    Some((text.find('\0')?, "the file has NUL bytes, as UTF-16 does; save it as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let windows = "\u{feff}a = \"é\"\r\nb\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for file in [windows.as_bytes(), &little, &big, &windows.as_bytes()[3..]] {
            assert_eq!(decode(file), "a = \"é\"\nb\n");
        }
        assert_eq!(decode(b"# caf\xe9\r"), "# caf\u{fffd}\n");
    }
}
