//! Bytes to text.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Gives valid UTF-8. The source is UTF-8 too, unless a byte-order mark says UTF-16.
pub fn decoded(source: impl Read) -> impl Read {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(source)
}

/// Whether it begins with more control characters than a terminal's log has.
pub(crate) fn is_binary(text: &str) -> bool {
    let start = || text.chars().take(4096);
    let is_odd = |c: &char| c.is_ascii_control() && !"\t\n\r\x1b\x07\x08\x0c\x0f".contains(*c);
    start().filter(is_odd).count() * 25 > start().count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let read = |bytes: &[u8]| std::io::read_to_string(decoded(bytes)).unwrap();
        let text = "café: 48\r\n";
        let marked = format!("\u{feff}{text}");
        let wide = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let (little, big): (Vec<u8>, _) = (wide(u16::to_le_bytes), wide(u16::to_be_bytes));
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(read(bytes), text);
        }
        assert!(!is_binary(&read(b"caf\xe9\x1b[m")));
        assert!(is_binary(&read(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0>\0")));
    }
}
