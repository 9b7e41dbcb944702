//! Reports as terminal text and as web pages.

pub mod captures;
mod chart;
pub mod diff;
pub mod document;
pub mod fleet;
pub mod history;
pub mod html;
pub mod report;
pub mod terminal;
pub mod timeline;
pub mod top;
pub mod unread;
mod wording;

/// What most sections use.
pub mod prelude {
    pub(crate) use dropsleuth_core::text::{count, list, number};
    pub(crate) use serde_json::{Value, json};

    pub(crate) use super::document::Align::{Left, Right};
    pub(crate) use super::document::Tone::{self, Bold, Dim, Good, Loss, Plain, Risk};
    pub(crate) use super::document::{Document, Section, Table};
}
