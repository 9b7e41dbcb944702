//! Reports as terminal text and as web pages.

pub mod captures;
pub mod html;
pub mod report;
pub mod terminal;
mod wording;
