//! Reports as terminal text and as web pages.

pub mod captures;
pub mod chart;
pub mod history;
pub mod html;
pub mod report;
pub mod terminal;
pub mod top;
mod wording;
