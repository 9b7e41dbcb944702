//! From a [`model::Recording`] to a [`report::Report`], with no system call and no clock.
#![forbid(unsafe_code)]

pub mod model;
pub mod parse;
pub mod report;
pub mod text;
