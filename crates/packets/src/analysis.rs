//! What an analysis of captures is given, and what it gives back.

use std::io::{self, Read};

use dropsleuth_core::report::Report;

use crate::decode::Decoder;
use crate::file::ReadError;
use crate::summary::{Capture, Hop, Sketch};

pub const MOST_CAPTURES: usize = 16;

/// One capture, and what is known of where it was taken.
pub struct Source {
    pub file: String,
    /// A short name for the point.
    pub name: String,
    pub netns: Option<String>,
    pub device: Option<String>,
    /// Reads it from the start. Called once for a single capture without a sketch, else repeatedly.
    pub open: Box<dyn Fn() -> io::Result<Box<dyn Read>>>,
}

#[derive(Debug, Clone)]
pub struct Options {
    pub decoder: Decoder,
    /// Keep a stretch of the most telling flow for drawing.
    pub sketch: bool,
    /// The captures were taken together on one host, and in a known order.
    pub one_clock: bool,
    /// How many packets to compare at a time. It changes the speed and not the result.
    pub batch: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { decoder: Decoder::default(), sketch: false, one_clock: false, batch: 12_000 }
    }
}

#[derive(Debug, Default)]
pub struct Analysis {
    pub report: Report,
    /// In path order, which is the order given unless a warning says otherwise.
    pub captures: Vec<Capture>,
    pub hops: Vec<Hop>,
    pub sketch: Option<Sketch>,
    /// Doubts about the input itself.
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{file}: {why}")]
    Unreadable { file: String, why: ReadError },
    #[error("give between 1 and {MOST_CAPTURES} captures")]
    Count,
    #[error("the captures share no flow: {0}")]
    NothingShared(String),
}
