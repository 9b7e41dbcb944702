//! Reports as terminal text and as web pages.

pub mod html;
pub mod report;
pub mod terminal;
mod wording;
