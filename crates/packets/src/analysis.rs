//! From capture files to a report.

use std::io::{self, Read};

use dropsleuth_core::report::Report;

use crate::decode::Decoder;
use crate::file::ReadError;
use crate::scan::Scan;
use crate::summary::{Capture, Hop, Sketch};
use crate::{flows, path};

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

/// Looks for loss in one capture, or between several of one path, given in path order.
pub fn analyse(sources: &[Source], options: &Options) -> Result<Analysis, Error> {
    let mut analysis = match sources {
        [source] => single(source, options)?,
        _ if (2..=MOST_CAPTURES).contains(&sources.len()) => path::compare(sources, options)?,
        _ => return Err(Error::Count),
    };
    let crossed = |hop: &Hop| hop.forward.packets + hop.reverse.packets > 0;
    let nothing = match &analysis.captures[..] {
        all if all.iter().all(|capture| capture.packets == 0) => Some("no packet was captured"),
        [_] => None,
        _ => (!analysis.hops.iter().any(crossed))
            .then_some("no packet could be followed from point to point"),
    };
    if let Some(why) = nothing.filter(|_| !analysis.report.has_loss()) {
        analysis.report.checked_nothing(why);
    }
    analysis.report.rank();
    Ok(analysis)
}

fn single(source: &Source, options: &Options) -> Result<Analysis, Error> {
    let mut scan = Scan::open(source, &options.decoder)?;
    let mut tracker = flows::Tracker::new(1);
    while scan.next(|frame, packet| tracker.add(frame, packet))?.is_some() {}
    let totals = tracker.finish();
    let mut analysis = Analysis::default();
    scan.conclude(&totals, &mut analysis);
    analysis.report.findings = flows::findings(&totals, source);
    if analysis.captures[0].tcp_packets == 0 {
        analysis.report.unchecked.push(dropsleuth_core::report::Unchecked::new(
            "loss in this capture, which holds no TCP",
            "a second capture of the same packets, further along their path",
        ));
    }
    if let Some(&(flow, from_frame)) = totals.to_draw.as_ref().filter(|_| options.sketch) {
        let scan = Scan::open(source, &options.decoder)?;
        analysis.sketch = Some(flows::sketch(scan, flow, from_frame)?);
    }
    Ok(analysis)
}
