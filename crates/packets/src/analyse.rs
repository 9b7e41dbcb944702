//! From capture files to a report.

use crate::analysis::{Analysis, Error, MOST_CAPTURES, Options, Source};
use crate::scan::Scan;
use crate::summary::Hop;
use crate::{flows, path};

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
    scan.conclude(totals.capture(), &mut analysis);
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
