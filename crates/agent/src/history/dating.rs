//! Puts the segments on the reader's clock, whatever the host's was set to when they were written.

use dropsleuth_linux::clock::Clock;

use crate::recorder::LONGEST_SEGMENT;
use crate::recorder::folder::SegmentFile;
use crate::time::SECOND;

/// Starts are known to the second, and an agent writes on while it is read.
const HARMLESS_OVERLAP: u64 = 2 * SECOND;

pub struct Dated<'a> {
    pub segment: &'a SegmentFile,
    /// What to add to its times.
    pub step: i64,
}

impl Dated<'_> {
    pub fn start_us(&self) -> u64 {
        self.segment.start_us.saturating_add_signed(self.step)
    }
}

/// The segments that reach past `since_us`, oldest first.
///
/// Those of one boot go by its last setting of the clock. Of earlier boots only the order is
/// certain, so they move just as far as keeps it. `end_of` reads a segment, and is asked seldom.
pub fn date(
    segments: &[SegmentFile],
    since_us: u64,
    (now_us, present): (u64, Clock),
    end_of: impl Fn(&SegmentFile) -> u64,
) -> Vec<Dated<'_>> {
    let newest = segments.last().and_then(|newest| newest.clock);
    let mut reference = Some(newest.map_or(present, |newest| present.or_same(newest)));
    let (mut next_us, mut dated) = (now_us, Vec::new());
    for segment in segments.iter().rev() {
        let latest_us = next_us.saturating_add(HARMLESS_OVERLAP);
        if latest_us < since_us {
            break;
        }
        let in_same_boot = reference.zip(segment.clock).and_then(|(it, own)| it.ahead_of(own));
        let step = in_same_boot.unwrap_or_else(|| {
            // Between two segments without a clock, a step back shows in their starts.
            let reach = if reference.or(segment.clock).is_some() { LONGEST_SEGMENT } else { 0 };
            let may_overlap = segment.start_us + reach > latest_us;
            let end_us = may_overlap.then(|| end_of(segment)).filter(|&end| end > latest_us);
            end_us.map_or(0, |end_us| next_us.wrapping_sub(end_us) as i64)
        });
        reference =
            segment.clock.map(|own| Clock { booted_us: own.booted_us.saturating_add(step), ..own });
        let placed = Dated { segment, step };
        next_us = placed.start_us();
        dated.push(placed);
    }
    dated.reverse();
    dated
}
