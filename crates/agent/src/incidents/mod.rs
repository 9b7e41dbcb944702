//! Groups loss into incidents: new loss, loss above a baseline, and slow trickles.

#[cfg(test)]
mod simulation;
mod track;

use std::collections::{BTreeMap, VecDeque};

use dropsleuth_core::changes::SettingChange;
use dropsleuth_core::model::is_default;
use dropsleuth_core::text::count;
use serde::{Deserialize, Serialize};

use crate::activity::pairs;
use crate::meter::{LossKey, Losses};
use crate::time::{self, DAY, MINUTE, SECOND};
use track::Track;

/// Further keys are followed by their cause alone.
const MOST_KEYS: usize = 1000;
const FORGOTTEN_AFTER: u64 = 7 * DAY;
/// How long before an incident a change may have been made to be named with it.
const JUST_BEFORE: u64 = 15 * MINUTE;
/// Some settings are read only twice a minute, so a change can be noticed after its effect.
const NOTICED_WITHIN: u64 = 35 * SECOND;
const CHANGES_KEPT: usize = 200;
const CHANGES_NAMED: usize = 5;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// This cause was not seen at this place in the last week.
    New,
    /// Well above the baseline of this cause at this place.
    Surge,
    /// Too little to stand out in any one minute, but it keeps coming.
    Trickle,
    /// From a newer version, and kept as it is.
    #[serde(untagged)]
    Unknown(String),
}

impl Kind {
    pub fn name(&self) -> &str {
        match self {
            Kind::New => "new",
            Kind::Surge => "surge",
            Kind::Trickle => "trickle",
            Kind::Unknown(name) => name,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub kind: Kind,
    #[serde(flatten)]
    pub key: LossKey,
    pub start_unix_s: f64,
    /// While it goes on, the time of the latest loss.
    pub end_unix_s: f64,
    pub ongoing: bool,
    pub packets: u64,
    /// The baseline when it began.
    pub usual_per_minute: f64,
    /// What changed just before; those that bear on the cause come first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub changes: Vec<Change>,
}

impl Incident {
    pub fn start_us(&self) -> u64 {
        time::from_seconds(self.start_unix_s)
    }

    pub fn end_us(&self) -> u64 {
        time::from_seconds(self.end_unix_s)
    }

    pub(crate) fn shift(&mut self, step: i64) {
        let changes = self.changes.iter_mut().map(|change| &mut change.time_unix_s);
        time::shift_seconds(changes.chain([&mut self.start_unix_s, &mut self.end_unix_s]), step);
    }

    /// One or two sentences.
    pub fn summary(&self) -> String {
        let why = match &self.kind {
            Kind::New => "for the first time".to_owned(),
            Kind::Surge if self.usual_per_minute < 1.0 => {
                "against a baseline of almost none".to_owned()
            }
            Kind::Surge => format!("against a baseline of {:.0} a minute", self.usual_per_minute),
            Kind::Trickle => "in a slow trickle".to_owned(),
            Kind::Unknown(name) => format!("({name})"),
        };
        let is_suspect = |it: &&Change| it.what.bears_on(self.key.cause) || it.what.is_kernel();
        let change = self
            .changes
            .iter()
            .find(is_suspect)
            .map(|change| format!(" Just before, {}.", change.what));
        let (packets, change) = (count(self.packets, "packet"), change.unwrap_or_default());
        format!("{packets} lost at {} {why}: {}.{change}", self.key.place(), self.key.cause.title())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// When it was noticed.
    pub time_unix_s: f64,
    #[serde(flatten)]
    pub what: SettingChange,
}

/// What a tick did to an incident.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Began,
    Grew,
    Ended,
}

/// Saved in the state folder, so that baselines and open incidents outlive a restart.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Detector {
    /// The start of the minute that baselines will learn from next.
    minute_us: u64,
    minutes_watched: u64,
    #[serde(with = "pairs")]
    tracks: BTreeMap<LossKey, Track>,
    changes: VecDeque<Change>,
}

impl Detector {
    /// Follows a clock that was set ahead by `step`.
    pub fn shift(&mut self, step: i64) {
        time::shift([&mut self.minute_us], step);
        time::shift_seconds(self.changes.iter_mut().map(|change| &mut change.time_unix_s), step);
        self.tracks.values_mut().for_each(|track| track.shift(step));
    }

    pub fn note(&mut self, now_us: u64, changes: &[SettingChange]) {
        let time_unix_s = time::seconds(now_us);
        self.changes.extend(changes.iter().map(|what| Change { time_unix_s, what: what.clone() }));
        self.changes.drain(..self.changes.len().saturating_sub(CHANGES_KEPT));
    }

    pub fn tick(&mut self, now_us: u64, losses: &Losses, least: u64) -> Vec<(Step, Incident)> {
        let mut steps = Vec::new();
        if now_us.abs_diff(self.minute_us) >= MINUTE {
            self.minute_us = now_us;
            self.minutes_watched += 1;
            for (key, track) in &mut self.tracks {
                track.end_minute(key, now_us, least, &mut steps);
            }
            self.tracks.retain(|_, track| track.is_remembered(now_us, FORGOTTEN_AFTER));
        }
        for (key, packets) in losses {
            let has_room = self.tracks.len() < MOST_KEYS || self.tracks.contains_key(key);
            let key = if has_room { key.clone() } else { key.cause.into() };
            let track =
                self.tracks.entry(key.clone()).or_insert_with(|| Track::new(self.minutes_watched));
            track.lose(&key, now_us, *packets, least, &mut steps);
        }
        self.name_changes(now_us, &mut steps);
        steps
    }

    fn name_changes(&mut self, now_us: u64, steps: &mut Vec<(Step, Incident)>) {
        if self.changes.is_empty() {
            return;
        }
        for incident in
            self.tracks.values_mut().filter_map(|track| track.young(now_us, NOTICED_WITHIN))
        {
            let around = incident.start_us().saturating_sub(JUST_BEFORE)
                ..incident.start_us() + NOTICED_WITHIN;
            let bears = |change: &Change| change.what.bears_on(incident.key.cause);
            let is_near = |change: &&Change| {
                let is_here =
                    change.what.netns.is_none() || change.what.netns == incident.key.netns;
                around.contains(&time::from_seconds(change.time_unix_s))
                    && (is_here || bears(change))
            };
            let mut near: Vec<_> = self.changes.iter().rev().filter(is_near).cloned().collect();
            near.sort_by_key(|change| {
                (!bears(change), change.what.netns != incident.key.netns, !change.what.is_kernel())
            });
            near.truncate(CHANGES_NAMED);
            if near != incident.changes {
                incident.changes = near;
                steps.push((Step::Grew, incident.clone()));
            }
        }
    }

    pub fn ongoing(&self) -> impl Iterator<Item = &Incident> {
        self.tracks.values().filter_map(Track::incident)
    }
}
