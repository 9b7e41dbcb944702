//! Lays out text for a terminal. Whatever goes in is redacted if that was asked for, and has its
//! control characters spelled out.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use textwrap::core::display_width;

use crate::output::presentable;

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

    /// One line, never wrapped.
    pub fn line(&mut self, spans: &[Span]) {
        self.presented(&present(spans));
    }

    /// One line of text that has been through [`presentable`] already.
    pub fn presented(&mut self, spans: &[(Style, String)]) {
        for (style, text) in spans {
            let _ = write!(self.text, "{style}{text}{style:#}");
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
        let (mut line, right) = (present(left), (right.0, presentable(right.1)));
        let mut taken: usize = line.iter().map(|(_, text)| display_width(text)).sum();
        if !right.1.is_empty() {
            if taken + 2 + display_width(&right.1) > self.width {
                self.presented(&std::mem::take(&mut line));
                taken = 0;
            }
            let padding = self.width.saturating_sub(taken + display_width(&right.1));
            line.extend([(PLAIN, " ".repeat(padding)), right]);
        }
        self.presented(&line);
    }

    /// Wrapped text that hangs from `label`: later lines are indented to the label's width.
    pub fn paragraph(&mut self, label: Span, (style, text): Span) {
        let label = (label.0, presentable(label.1));
        let indent = " ".repeat(display_width(&label.1));
        let options = textwrap::Options::new(self.width.saturating_sub(indent.len()).max(20))
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false);
        for (index, line) in textwrap::wrap(&presentable(text), options).iter().enumerate() {
            let lead = if index == 0 { label.clone() } else { (PLAIN, indent.clone()) };
            self.presented(&[lead, (style, line.to_string())]);
        }
    }

    pub fn table(
        &mut self,
        columns: &[(&str, Align)],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) {
        let header = columns.iter().map(|(title, _)| title.to_string()).collect();
        let rows: Vec<Vec<String>> = (std::iter::once(header).chain(rows))
            .map(|row: Vec<String>| row.iter().map(|cell| presentable(cell)).collect())
            .collect();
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
            self.presented(&[(if index == 0 { BOLD } else { PLAIN }, line.trim_end().to_owned())]);
        }
    }
}

fn present(spans: &[Span]) -> Vec<(Style, String)> {
    spans.iter().map(|(style, text)| (*style, presentable(text))).collect()
}
