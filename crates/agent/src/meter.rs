//! Lost packets by the tick, for metrics, incidents and the timeline.
//!
//! A tick can end between a drop and its counter. So the rules see a window of a few ticks that is
//! kept open until trace and counters agree, and each tick gives what that window's count grew by.

use std::collections::BTreeMap;
use std::fmt;

use dropsleuth_core::model::Recording;
use dropsleuth_core::report::{Cause, Finding};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::activity::{Activity, Follower, Span, Totals};
use crate::time::{self, MINUTE, SECOND};

const LONGEST_WINDOW: u64 = MINUTE;
/// Rules need a few seconds to tell a harmless trickle from a drop that nothing explains.
const DOUBT: u64 = 5 * SECOND;

/// A cause of loss at a place.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub cause: Cause,
    pub netns: Option<String>,
    pub device: Option<String>,
}

impl Site {
    pub fn of(finding: &Finding) -> Self {
        let place = &finding.place;
        Self::new(finding.cause, place.netns.clone(), place.device.clone())
    }

    /// Only some of what a TCP socket refuses is traced, and so has a device; it is all one fault.
    pub fn new(cause: Cause, netns: Option<String>, device: Option<String>) -> Self {
        use Cause::{ListenQueueOverflow, TcpMemoryPressure, TcpRcvbufOverflow};
        let is_tcp = matches!(cause, ListenQueueOverflow | TcpRcvbufOverflow | TcpMemoryPressure);
        Self { cause, netns, device: device.filter(|_| !is_tcp) }
    }

    /// `eth0 in netns web`; `the host` when neither is known.
    pub fn place(&self) -> String {
        match (&self.device, &self.netns) {
            (Some(device), Some(netns)) => format!("{device} in netns {netns}"),
            (None, Some(netns)) => format!("netns {netns}"),
            (Some(device), None) => device.clone(),
            (None, None) => "the host".into(),
        }
    }
}

/// Stands for all sites of the cause for which there was no room.
impl From<Cause> for Site {
    fn from(cause: Cause) -> Self {
        Self { cause, netns: Some("(others)".into()), device: None }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.cause, self.place())
    }
}

pub type Losses = Vec<(Site, u64)>;

#[derive(Default)]
struct Window {
    start_us: u64,
    totals: Totals,
    /// What earlier ticks have given out.
    given: BTreeMap<Site, u64>,
}

pub struct Meter {
    blank: Recording,
    ignored: Vec<Cause>,
    window: Option<Window>,
}

impl Meter {
    pub fn new(blank: Recording, ignored: Vec<Cause>) -> Self {
        Self { blank, ignored, window: None }
    }

    /// Follows a clock that was set ahead by `step`.
    pub fn shift(&mut self, step: i64) {
        time::shift(self.window.as_mut().map(|window| &mut window.start_us), step);
    }

    pub fn read(&mut self, tick: Span, activity: &Activity, follower: &Follower) -> Losses {
        if self.window.is_none() && !activity.is_troubled() {
            return Vec::new();
        }
        let fresh = || Window { start_us: tick.start_us, ..Window::default() };
        let mut window = self.window.take().unwrap_or_else(fresh);
        window.totals.settle();
        window.totals.add(activity.clone());
        window.totals.add_context(follower);
        let span = Span { start_us: window.start_us, ..tick };
        let mut report = dropsleuth_core::diagnose(&window.totals.recording(&self.blank, span));
        report.ignore(&self.ignored);

        let mut counts: BTreeMap<Site, u64> = BTreeMap::new();
        for finding in report.losses() {
            let count = counts.entry(Site::of(finding)).or_default();
            *count = count.saturating_add(finding.packets.unwrap_or(0));
        }
        let age = tick.end_us.abs_diff(window.start_us);
        let is_doubtful = |site: &Site| site.cause == Cause::UnexplainedDrop && age < DOUBT;
        let is_open = counts.keys().any(is_doubtful)
            || activity.drops.iter().any(|(_, tally)| tally.while_reading > 0);
        counts.retain(|site, _| !is_doubtful(site));
        let losses = growth(&mut window.given, counts);
        self.window = (is_open && age < LONGEST_WINDOW).then_some(window);
        losses
    }
}

/// What `counts` add to `given`. Packets that only moved to another site of their cause add nothing.
fn growth(given: &mut BTreeMap<Site, u64>, counts: BTreeMap<Site, u64>) -> Losses {
    let mut room: BTreeMap<Cause, u64> = BTreeMap::new();
    for (site, &packets) in &counts {
        let room = room.entry(site.cause).or_default();
        *room = room.saturating_add(packets);
    }
    for (site, &packets) in given.iter() {
        room.entry(site.cause).and_modify(|room| *room = room.saturating_sub(packets));
    }
    let grow = |(site, packets): (Site, u64)| {
        let (room, given) = (room.get_mut(&site.cause)?, given.entry(site.clone()).or_default());
        let more = packets.saturating_sub(*given).min(*room);
        (*room, *given) = (*room - more, *given + more);
        (more > 0).then_some((site, more))
    };
    counts.into_iter().filter_map(grow).collect()
}
