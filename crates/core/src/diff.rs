//! Two reports side by side: which losses came and went, and which changes bear on them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::changes::SettingChange;
use crate::report::{Cause, Finding, Report};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trend {
    Appeared,
    Grew,
    Went,
    Shrank,
    /// One input has the loss, and the other lacks what would show it.
    Unknown,
    Stayed,
}

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct LossChange {
    pub cause: Cause,
    pub trend: Trend,
    /// The devices, sockets or hops.
    pub places: BTreeSet<String>,
    /// Packets; unset where there was loss of unknown size.
    pub before: Option<u64>,
    pub after: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct RankedChange {
    #[serde(flatten)]
    pub change: SettingChange,
    /// The changed losses that it can explain.
    pub bears_on: Vec<Cause>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Diff {
    pub losses: Vec<LossChange>,
    /// Those that bear on a changed loss come first, then the kernel.
    pub changes: Vec<RankedChange>,
}

/// Between hosts, and between runs, only these stay the same of a place.
fn location(finding: &Finding) -> Option<String> {
    let place = &finding.place;
    let hop = place.from.as_ref().zip(place.to.as_ref()).map(|(from, to)| format!("{from} > {to}"));
    place.site.clone().or(hop).or(place.socket.clone()).or(place.device.clone())
}

pub fn diff(before: &Report, after: &Report, changes: Vec<SettingChange>) -> Diff {
    let causes: BTreeSet<Cause> =
        before.losses().chain(after.losses()).map(|finding| finding.cause).collect();
    let mut losses: Vec<LossChange> =
        causes.into_iter().flat_map(|cause| compare(cause, [before, after])).collect();
    losses.sort_by_key(|loss| (loss.trend, Reverse(loss.after.max(loss.before))));

    let changed: BTreeSet<Cause> =
        losses.iter().filter(|loss| loss.trend != Trend::Stayed).map(|loss| loss.cause).collect();
    let rank = |change: SettingChange| {
        let bears_on = changed
            .iter()
            .copied()
            .filter(|&cause| change.is_kernel() || change.bears_on(cause))
            .collect();
        RankedChange { change, bears_on }
    };
    let mut changes: Vec<RankedChange> = changes.into_iter().map(rank).collect();
    let is_elsewhere = |change: &SettingChange| {
        change
            .device
            .as_ref()
            .is_some_and(|device| !losses.iter().any(|loss| loss.places.contains(device)))
    };
    changes.sort_by_key(|ranked| {
        (ranked.bears_on.is_empty(), is_elsewhere(&ranked.change), ranked.change.is_kernel())
    });
    Diff { losses, changes }
}

fn compare(cause: Cause, reports: [&Report; 2]) -> Vec<LossChange> {
    let sides = reports
        .map(|report| report.losses().filter(|finding| finding.cause == cause).collect::<Vec<_>>());
    // An input that cannot tell places apart is compared as a whole.
    let by_place = sides.iter().flatten().all(|finding| location(finding).is_some());
    let mut groups: BTreeMap<Option<String>, [Vec<&Finding>; 2]> = BTreeMap::new();
    for (side, findings) in sides.iter().enumerate() {
        for &finding in findings {
            groups.entry(location(finding).filter(|_| by_place)).or_default()[side].push(finding);
        }
    }
    let seconds =
        reports.map(|report| report.coverage.as_ref().and_then(|coverage| coverage.seconds));
    let is_blind = |report: &Report| report.unchecked.iter().any(|gap| gap.causes.contains(&cause));
    let change = |sides: [Vec<&Finding>; 2]| {
        let packets = |findings: &Vec<&Finding>| {
            findings
                .iter()
                .try_fold(0u64, |sum, finding| Some(sum.saturating_add(finding.packets?)))
        };
        let [before, after] = [packets(&sides[0]), packets(&sides[1])];
        let trend = match (sides[0].is_empty(), sides[1].is_empty()) {
            (true, _) if is_blind(reports[0]) => Trend::Unknown,
            (_, true) if is_blind(reports[1]) => Trend::Unknown,
            (true, _) => Trend::Appeared,
            (_, true) => Trend::Went,
            _ => before
                .zip(after)
                .map_or(Trend::Stayed, |(before, after)| trend([before, after], seconds)),
        };
        LossChange {
            cause,
            trend,
            places: sides.iter().flatten().filter_map(|finding| location(finding)).collect(),
            before,
            after,
        }
    };
    groups.into_values().map(change).collect()
}

/// Windows are compared by rate, and must differ clearly. Of two totals, any rise is new loss.
fn trend([before, after]: [u64; 2], seconds: [Option<f64>; 2]) -> Trend {
    const CLEARLY: f64 = 1.5;
    let (ratio, margin) = match seconds {
        _ if before == after => return Trend::Stayed,
        [Some(first), Some(second)] => (after as f64 * first / (before as f64 * second), CLEARLY),
        _ => (after as f64 / before as f64, 1.0),
    };
    match ratio {
        _ if ratio > margin => Trend::Grew,
        _ if ratio < 1.0 / margin => Trend::Shrank,
        _ => Trend::Stayed,
    }
}
