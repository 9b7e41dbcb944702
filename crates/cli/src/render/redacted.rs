//! Any section, with its addresses and host names replaced.

use std::cell::RefCell;

use dropsleuth_core::redact::Redactor;
use maud::{Markup, PreEscaped};
use serde_json::Value;

use super::terminal::Terminal;
use crate::output::Section;

pub struct Redacted<'a> {
    pub section: &'a dyn Section,
    pub redactor: &'a RefCell<Redactor>,
}

impl Section for Redacted<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let mut keys = self.section.json();
        keys.iter_mut().for_each(|(_, value)| self.redactor.borrow_mut().json(value));
        keys
    }

    fn text(&self, out: &mut Terminal) {
        let mut own = Terminal::new();
        self.section.text(&mut own);
        out.append(own, |text| self.redactor.borrow_mut().text(text));
    }

    /// Only the text between tags is touched: a path's numbers can look like an address.
    fn html(&self) -> Markup {
        let redact = |piece: &str| match piece.split_once('<') {
            Some((text, tag)) => format!("{}<{tag}", self.redactor.borrow_mut().text(text)),
            None => self.redactor.borrow_mut().text(piece),
        };
        PreEscaped(self.section.html().0.split_inclusive('>').map(redact).collect())
    }

    fn leads(&self) -> bool {
        self.section.leads()
    }
}
