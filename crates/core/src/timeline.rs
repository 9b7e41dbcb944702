//! When the packets of a report were lost.

use std::collections::BTreeMap;

use crate::model::Recording;
use crate::report::Cause;

const MOST_STEPS: usize = 50;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Timeline {
    /// Where each step ends: seconds from the start, or the sample's number if there is no clock.
    pub ends: Vec<f64>,
    pub has_clock: bool,
    /// The packets lost in each step.
    pub lost: BTreeMap<Cause, Vec<u64>>,
}

/// Diagnoses ever longer beginnings of the recording, so that the steps add up to its findings.
pub fn timeline(recording: &Recording) -> Timeline {
    let times: Option<Vec<u64>> =
        recording.snapshots.iter().map(|snapshot| snapshot.time_us).collect();
    let has_clock = times.is_some();
    let at = |index: usize| {
        times
            .as_ref()
            .map_or(index as f64, |times| times[index].saturating_sub(times[0]) as f64 / 1e6)
    };
    let Some(last) = recording.snapshots.len().checked_sub(1).filter(|&last| last > 0) else {
        return Timeline::default();
    };
    let step_of = |index: usize| (at(index) / at(last) * MOST_STEPS as f64).ceil() as usize;
    let cuts: Vec<usize> =
        (1..=last).filter(|&index| index == last || step_of(index) != step_of(index + 1)).collect();

    let mut beginning = recording.clone();
    let mut lost: BTreeMap<Cause, Vec<u64>> = BTreeMap::new();
    for (step, &cut) in cuts.iter().enumerate().rev() {
        beginning.snapshots.truncate(cut + 1);
        for finding in crate::diagnose(&beginning).losses() {
            if cut == last {
                lost.entry(finding.cause).or_insert_with(|| vec![0; cuts.len()]);
            }
            if let Some(so_far) = lost.get_mut(&finding.cause) {
                so_far[step] = so_far[step].saturating_add(finding.packets.unwrap_or(0));
            }
        }
    }
    for so_far in lost.values_mut() {
        for step in (1..so_far.len()).rev() {
            so_far[step - 1] = so_far[step - 1].min(so_far[step]);
            so_far[step] -= so_far[step - 1];
        }
    }
    lost.retain(|_, steps| steps.iter().any(|&packets| packets > 0));
    Timeline { ends: cuts.into_iter().map(at).collect(), has_clock, lost }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::causes::tests::scene::Scene;

    #[test]
    fn each_step_has_what_was_lost_in_it() {
        let mut recording = Scene::counters().protocol("UdpNoPorts", 0).build();
        for (second, total) in [(20, 70), (30, 70), (40, 100)] {
            let mut snapshot =
                Scene::counters().protocol("UdpNoPorts", total).build().snapshots.remove(1);
            snapshot.time_us = Some(second * 1_000_000);
            recording.snapshots.push(snapshot);
        }
        let timeline = timeline(&recording);
        assert_eq!(timeline.ends, [10.0, 20.0, 30.0, 40.0]);
        assert_eq!(timeline.lost[&Cause::UDP_NO_LISTENER], [0, 70, 0, 30]);
    }
}
