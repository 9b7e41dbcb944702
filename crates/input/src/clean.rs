//! Undoes what editors, terminals, mail and ticket systems do to text.

use std::borrow::Cow;
use std::rc::Rc;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Line {
    /// Counted from 1.
    pub number: usize,
    /// Indentation is kept; a line that was only markup is empty.
    pub text: String,
    /// The host that its prefix named.
    pub host: Option<Rc<str>>,
}

/// The lines of a text, without line ends, colour codes, quoting, fences or arrows.
pub fn lines(text: &str) -> impl Iterator<Item = Line> {
    plain_lines(text).map(|line| Line { text: without_markup(&line.text), ..line })
}

/// The first half of [`lines`]: what may stand before a logger's prefix comes off.
pub(crate) fn plain_lines(text: &str) -> impl Iterator<Item = Line> {
    let end = if text.contains('\n') { '\n' } else { '\r' };
    text.split_terminator(end).enumerate().map(|(index, line)| Line {
        number: index + 1,
        text: plain(line),
        host: None,
    })
}

/// One line, cleaned as by [`lines`].
pub fn clean(line: &str) -> String {
    without_markup(&plain(line))
}

fn plain(line: &str) -> String {
    let mut line = without_wiki_tags(without_html(without_terminal_codes(line)));
    line.drain(..line.len() - without_quoting(&line).len());
    line
}

pub(crate) fn without_markup(line: &str) -> String {
    without_arrows(&without_markdown(without_quoting(line))).trim_end().to_owned()
}

/// Jira's tags may share a line with the text that they enclose.
fn without_wiki_tags(line: String) -> String {
    const TAGS: &[&str] = &["code", "noformat", "quote", "panel", "color"];
    if !line.contains('{') {
        return line;
    }
    let mut parts = line.split('{');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_tag = |(tag, _): &(&str, &str)| TAGS.contains(&tag.split(':').next().unwrap_or(tag));
        match part.split_once('}').filter(is_tag) {
            Some((_, rest)) => plain.push_str(rest),
            None => plain.extend(["{", part]),
        }
    }
    plain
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
            // Characters without width.
            '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{ad}' => {}
            '\u{2010}'..='\u{2013}' | '\u{2212}' => plain.push('-'),
            '\u{201c}' | '\u{201d}' => plain.push('"'),
            '\t' => plain.push('\t'),
            // Among counters, a byte that is not UTF-8 is nearly always Windows' no-break space.
            char::REPLACEMENT_CHARACTER => plain.push(' '),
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
    if is_fence {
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
    // An awk program compares with `<=`.
    let may_point = (line.contains('<') || !line.is_ascii()) && !line.contains("awk ");
    let arrows = POINTING_LEFT.iter().filter(|_| may_point);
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
    fn decoration_comes_off() {
        for line in [
            "> > rx_dropped: 48\r",
            "\x1b[01;31m\x1b[Krx_dropped\x1b[m\x1b[K: 48",
            "rx_dropped:\u{a0}**48**   <------- here",
            "`rx_dropped: 48`",
            "{code:java}rx_dropped: {color:red}48{color}{code}",
            "rx_dropped: 48{noformat}",
            "rx_dropped:\u{fffd}48",
            "&gt; rx\\_dropped:&nbsp;48<br>",
            "---> rx_dropped: 48 ← this",
        ] {
            assert_eq!(clean(line).trim(), "rx_dropped: 48", "{line:?}");
        }
        assert_eq!(clean("```bash"), "");
        assert_eq!(clean("2: eth0: <UP,LOWER_UP> mtu 1500"), "2: eth0: <UP,LOWER_UP> mtu 1500");
    }
}
