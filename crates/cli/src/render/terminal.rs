//! Lays out text for a terminal. Whatever goes in has its control characters spelled out.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use dropsleuth_core::text::printable;
use textwrap::core::display_width;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const LOSS: Style = AnsiColor::Red.on_default().bold();
pub const RISK: Style = AnsiColor::Yellow.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const COMMAND: Style = AnsiColor::Cyan.on_default();

const WIDEST: usize = 100;
const NARROWEST: usize = 50;

pub type Span<'a> = (Style, &'a str);

#[derive(Clone, Copy, PartialEq)]
pub enum Align {
    Left,
    Right,
}

pub struct Terminal {
    text: String,
    width: usize,
}

impl Terminal {
    pub fn new() -> Self {
        let columns = rustix::termios::tcgetwinsize(std::io::stdout()).map(|size| size.ws_col);
        let width = columns.ok().filter(|&columns| columns > 0).map_or(WIDEST, usize::from);
        Self { text: String::new(), width: width.clamp(NARROWEST, WIDEST) }
    }

    pub fn finish(self) -> String {
        self.text.trim_end().to_owned() + "\n"
    }

    /// Adds another's text, passing what lies between its colour codes through `rewrite`.
    pub fn append(&mut self, other: Terminal, mut rewrite: impl FnMut(&str) -> String) {
        for (index, piece) in other.text.split('\x1b').enumerate() {
            let code = if index == 0 { 0 } else { piece.find('m').map_or(0, |at| at + 1) };
            self.text.extend([
                if index == 0 { "" } else { "\x1b" },
                &piece[..code],
                &rewrite(&piece[code..]),
            ]);
        }
    }

    /// One line, never wrapped.
    pub fn line(&mut self, spans: &[Span]) {
        for (style, text) in spans {
            let _ = write!(self.text, "{style}{}{style:#}", printable(text));
        }
        self.text.push('\n');
    }

    /// An empty line, unless there is one already.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// `left`, with `right` at the right margin, or on a line of its own if both do not fit.
    pub fn spread(&mut self, left: &[Span], right: Span) {
        let width =
            |spans: &[Span]| spans.iter().map(|(_, text)| display_width(text)).sum::<usize>();
        if right.1.is_empty() {
            self.line(left);
        } else if width(left) + 2 + width(&[right]) <= self.width {
            let padding = " ".repeat(self.width - width(left) - width(&[right]));
            self.line(&[left, &[(PLAIN, &padding), right]].concat());
        } else {
            self.line(left);
            self.line(&[(PLAIN, &" ".repeat(self.width.saturating_sub(width(&[right])))), right]);
        }
    }

    /// Wrapped text that hangs from `label`: later lines are indented to the label's width.
    pub fn paragraph(&mut self, label: Span, (style, text): Span) {
        let indent = " ".repeat(display_width(label.1));
        let options = textwrap::Options::new(self.width.saturating_sub(indent.len()).max(20))
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false);
        for (index, line) in textwrap::wrap(&printable(text), options).iter().enumerate() {
            self.line(&[if index == 0 { label } else { (PLAIN, &indent) }, (style, line)]);
        }
    }

    pub fn table(
        &mut self,
        columns: &[(&str, Align)],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) {
        let header = columns.iter().map(|(title, _)| title.to_string()).collect();
        let rows: Vec<Vec<String>> = std::iter::once(header).chain(rows).collect();
        let width_of = |column: usize| {
            let cells = rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell| display_width(cell)).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..columns.len()).map(width_of).collect();
        for (index, row) in rows.iter().enumerate() {
            let mut line = String::new();
            for ((cell, width), (_, align)) in row.iter().zip(&widths).zip(columns) {
                let padding = " ".repeat(width - display_width(cell));
                let _ = match align {
                    Align::Left => write!(line, "{cell}{padding}  "),
                    Align::Right => write!(line, "{padding}{cell}  "),
                };
            }
            self.line(&[(if index == 0 { BOLD } else { PLAIN }, line.trim_end())]);
        }
    }
}
