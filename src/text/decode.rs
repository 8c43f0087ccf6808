/// The text of a small file as editors save it: UTF-8 or UTF-16, with or without a byte-order
/// mark. Stray bytes of an older encoding become U+FFFD, which is harmless in a comment.
pub fn decode(file: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match file {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(file, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(file, u16::from_be_bytes),
        _ => String::from_utf8_lossy(file).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let windows = "\u{feff}a = \"é\"\r\nb\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for file in [windows.as_bytes(), &little, &big, &little[2..], &big[2..]] {
            assert_eq!(decode(file), "a = \"é\"\nb\n");
        }
    }
}
