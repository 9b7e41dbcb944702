//! The lines of the input that were not understood.

use dropsleuth_core::parse::text::Unread;
use dropsleuth_core::text::count;
use maud::{Markup, html};
use serde_json::{Value, json};

use super::terminal::{DIM, PLAIN, RISK, Terminal};
use crate::output::Section;

const SHOWN: usize = 5;

pub struct UnreadLines<'a> {
    /// The first of them.
    pub lines: &'a [Unread],
    pub count: u64,
    pub all: bool,
}

impl Section for UnreadLines<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        if self.count == 0 {
            Vec::new()
        } else {
            vec![("not_understood", json!({"count": self.count, "lines": self.lines}))]
        }
    }

    fn text(&self, out: &mut Terminal) {
        let shown = if self.all { self.lines.len() } else { SHOWN };
        if self.count > 0 {
            let more =
                if self.count > shown as u64 && !self.all { " (--all lists more)" } else { "" };
            out.line(&[
                (RISK, "Not understood: "),
                (PLAIN, &count(self.count, "line")),
                (DIM, more),
            ]);
        }
        for line in self.lines.iter().take(shown) {
            out.line(&[(DIM, &format!("  {}  ", line.origin)), (PLAIN, &line.text)]);
        }
    }

    fn html(&self) -> Markup {
        html! {
            @if self.count > 0 {
                h2 { (count(self.count, "line")) " not understood" }
                pre { @for line in self.lines { (line.origin) "  " (line.text) "\n" } }
            }
        }
    }

    fn leads(&self) -> bool {
        false
    }
}
