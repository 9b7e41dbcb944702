//! Undoes what editors, terminals, mail and ticket systems do to text.

use std::borrow::Cow;

/// How much of a file is looked at to tell its encoding.
const SNIFFED: usize = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    /// Counted from 1.
    pub number: usize,
    /// Indentation is kept; a line that was only markup is empty.
    pub text: String,
}

/// Text in UTF-8, UTF-16 or Latin-1, with or without a byte order mark. `None` for binary data.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    };
    let start = &bytes[..bytes.len().min(SNIFFED)];
    let is_mostly_zero = |offset: usize| {
        start.iter().skip(offset).step_by(2).filter(|&&byte| byte == 0).count() * 5
            > start.len() * 2
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => Cow::Owned(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => Cow::Owned(utf16(rest, u16::from_be_bytes)),
        _ if is_mostly_zero(1) => Cow::Owned(utf16(bytes, u16::from_le_bytes)),
        _ if is_mostly_zero(0) => Cow::Owned(utf16(bytes, u16::from_be_bytes)),
        _ => utf8_or_latin1(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)),
    };
    let is_binary = |c: &char| c.is_ascii_control() && !"\t\n\r\x1b\x07\x08\x0c\x0f".contains(*c);
    let (seen, binary) = text
        .chars()
        .take(SNIFFED)
        .fold((0, 0), |(seen, binary), c| (seen + 1, binary + usize::from(is_binary(&c))));
    (binary * 25 <= seen).then_some(text)
}

fn utf8_or_latin1(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = std::str::from_utf8(bytes) {
        return Cow::Borrowed(text);
    }
    let chunks = bytes.utf8_chunks();
    Cow::Owned(
        chunks
            .flat_map(|chunk| {
                chunk.valid().chars().chain(chunk.invalid().iter().map(|&byte| char::from(byte)))
            })
            .collect(),
    )
}

/// The lines of a text, without line ends, colour codes, quoting, fences or arrows.
pub fn lines(text: &str) -> impl Iterator<Item = Line> {
    let end = if text.contains('\n') { '\n' } else { '\r' };
    text.split_terminator(end)
        .enumerate()
        .map(|(index, line)| Line { number: index + 1, text: clean(line) })
}

/// One line, cleaned as by [`lines`].
pub fn clean(line: &str) -> String {
    let plain = without_terminal_codes(line);
    let unescaped = without_html(plain);
    let unmarked = without_markdown(without_quoting(&unescaped));
    without_arrows(&unmarked).trim_end().to_owned()
}

fn without_terminal_codes(line: &str) -> String {
    let mut plain = String::with_capacity(line.len());
    let mut characters = line.trim_end_matches('\r').chars();
    while let Some(character) = characters.next() {
        match character {
            '\x1b' => match characters.next() {
                Some('[') => drop(characters.find(|c| ('@'..='~').contains(c))),
                Some(']') => drop(characters.find(|c| matches!(c, '\x07' | '\\'))),
                Some('(' | ')') => drop(characters.next()),
                _ => {}
            },
            '\x08' => drop(plain.pop()),
            '\r' => plain.clear(),
            '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{ad}' => {}
            '\u{2010}'..='\u{2013}' | '\u{2212}' => plain.push('-'),
            '\u{201c}' | '\u{201d}' => plain.push('"'),
            '\t' => plain.push('\t'),
            other if other.is_whitespace() => plain.push(' '),
            other if other.is_control() => {}
            other => plain.push(other),
        }
    }
    plain
}

fn without_html(line: String) -> String {
    const MARKUP: &[(&str, &str)] = &[
        ("<pre>", ""),
        ("</pre>", ""),
        ("<code>", ""),
        ("</code>", ""),
        ("<br>", ""),
        ("<br/>", ""),
        ("<br />", ""),
        ("&nbsp;", " "),
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&#39;", "'"),
        ("&amp;", "&"),
    ];
    if !line.contains(['&', '<']) {
        return line;
    }
    MARKUP.iter().fold(
        line,
        |line, (markup, plain)| {
            if line.contains(markup) { line.replace(markup, plain) } else { line }
        },
    )
}

fn without_quoting(mut line: &str) -> &str {
    while let Some(rest) = line.trim_start_matches(' ').strip_prefix('>') {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

fn without_markdown(line: &str) -> Cow<'_, str> {
    let trimmed = line.trim();
    let fenced = trimmed.strip_prefix("```").or(trimmed.strip_prefix("~~~"));
    let is_fence = fenced.is_some_and(|language| !language.trim().contains(' '));
    let is_wiki_fence = trimmed.ends_with('}')
        && ["{code", "{noformat", "{quote"].iter().any(|tag| trimmed.starts_with(tag));
    if is_fence || is_wiki_fence {
        Cow::Borrowed("")
    } else if line.contains('`') || line.contains("**") || line.contains("\\_") {
        Cow::Owned(line.replace('`', "").replace("**", "").replace("\\_", "_"))
    } else {
        Cow::Borrowed(line)
    }
}

/// Cuts `<---- this one` off the end, and `---->` off the start.
fn without_arrows(line: &str) -> &str {
    const POINTING_LEFT: &[&str] = &["<-", "<=", "<<", "←", "⬅", "👈"];
    if line.trim().chars().all(|c| matches!(c, '^' | '~' | ' ' | '↑')) {
        return "";
    }
    let arrows = POINTING_LEFT.iter().filter(|_| line.contains('<') || !line.is_ascii());
    // ftrace writes a function's caller as `<-name`.
    let is_drawn = |at: &usize| {
        !line[*at..].strip_prefix("<-").is_some_and(|rest| rest.starts_with(char::is_alphabetic))
    };
    let line = &line[..arrows
        .filter_map(|arrow| line.find(arrow))
        .filter(is_drawn)
        .min()
        .unwrap_or(line.len())];
    let shaft = line.trim_start();
    let head = shaft.trim_start_matches(['-', '=']);
    match head.strip_prefix('>').filter(|_| head.len() < shaft.len()).or(shaft.strip_prefix('→'))
    {
        Some(rest) => rest.trim_start_matches('>'),
        None => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let text = "rx_dropped: 48\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [
            [b"\xef\xbb\xbf", text.as_bytes()].concat(),
            [b"\xff\xfe", &little[..]].concat(),
            [b"\xfe\xff", &big[..]].concat(),
            little,
            big,
        ] {
            assert_eq!(decode(&bytes).unwrap(), text);
        }
        assert_eq!(decode(b"caf\xe9").unwrap(), "café");
        assert_eq!(decode(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0>\0"), None);
    }

    #[test]
    fn decoration_comes_off() {
        for line in [
            "> > rx_dropped: 48\r",
            "\x1b[01;31m\x1b[Krx_dropped\x1b[m\x1b[K: 48",
            "rx_dropped:\u{a0}**48**   <------- here",
            "`rx_dropped: 48`",
            "&gt; rx\\_dropped:&nbsp;48<br>",
            "---> rx_dropped: 48 ← this",
        ] {
            assert_eq!(clean(line).trim(), "rx_dropped: 48", "{line:?}");
        }
        assert_eq!(clean("```bash"), "");
        assert_eq!(clean("2: eth0: <UP,LOWER_UP> mtu 1500"), "2: eth0: <UP,LOWER_UP> mtu 1500");
    }
}
