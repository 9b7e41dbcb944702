//! The baseline of one cause at one place, and its incident if it has one.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Incident, Kind, Step};
use crate::meter::LossKey;
use crate::time::{self, HOUR, MINUTE, SECOND};

/// Baselines follow about this many of the last minutes.
const MEMORY: f64 = 360.0;
/// A surge is this many times the usual rate, and this many deviations above it.
const SURGE_FACTOR: f64 = 3.0;
const SURGE_DEVIATIONS: f64 = 6.0;
/// Drops that may be intended come with scans and probes, so they must stand out this much more.
const INTENDED_FACTOR: f64 = 10.0;
/// Drops that may be intended are taken as normal if they are there this soon after the first start.
const LEARNING_MINUTES: u64 = 10;
/// Drops that may be intended become the normal after this long.
const INTENDED_SETTLES: u64 = 30 * MINUTE;
/// An incident older than this can give way to a surge on top of it.
const ESTABLISHED: u64 = 30 * MINUTE;
/// A trickle has loss in this many minutes of an hour.
const TRICKLE_MINUTES: usize = 8;
const QUIET_ENDS_BURST: u64 = 2 * MINUTE;
const QUIET_ENDS_TRICKLE: u64 = HOUR;
/// After its first minute, an incident's growth is reported this often.
const GROWTH_EVERY: u64 = 10 * SECOND;

type Steps = Vec<(Step, Incident)>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Track {
    /// Packets a minute, and their variance, over `minutes`.
    mean: f64,
    variance: f64,
    minutes: u64,
    /// It was there when the agent first started, so how it compares with the past is not known.
    inherited: bool,
    this_minute: u64,
    last_loss_us: u64,
    /// The ticks of the last minute.
    recent: VecDeque<(u64, u64)>,
    /// The minutes of the last hour with loss outside an incident.
    drips: VecDeque<(u64, u64)>,
    open: Option<Open>,
}

#[derive(Serialize, Deserialize)]
struct Open {
    incident: Incident,
    opened_us: u64,
    reported_us: u64,
    /// Its packets, with those since the rate last was unusual.
    packets: u64,
}

fn sum(losses: &VecDeque<(u64, u64)>) -> u64 {
    losses.iter().map(|(_, packets)| *packets).fold(0, u64::saturating_add)
}

impl Track {
    pub fn new(minutes_watched: u64) -> Self {
        Self { inherited: minutes_watched <= LEARNING_MINUTES, ..Self::default() }
    }

    pub fn shift(&mut self, step: i64) {
        let losses = self.recent.iter_mut().chain(&mut self.drips).map(|(time, _)| time);
        time::shift(losses.chain([&mut self.last_loss_us]), step);
        if let Some(open) = &mut self.open {
            time::shift([&mut open.opened_us, &mut open.reported_us], step);
            open.incident.shift(step);
        }
    }

    pub fn incident(&self) -> Option<&Incident> {
        self.open.as_ref().map(|open| &open.incident)
    }

    /// Its incident, if that was found no longer than `age` ago.
    pub fn young(&mut self, now_us: u64, age: u64) -> Option<&mut Incident> {
        let open = self.open.as_mut().filter(|open| now_us.abs_diff(open.opened_us) <= age)?;
        Some(&mut open.incident)
    }

    pub fn is_remembered(&self, now_us: u64, span: u64) -> bool {
        self.open.is_some() || now_us.abs_diff(self.last_loss_us) < span
    }

    /// The packets in a minute from which loss stands out.
    fn threshold(&self, key: &LossKey, least: u64) -> f64 {
        let usual =
            (self.mean * SURGE_FACTOR).max(self.mean + SURGE_DEVIATIONS * self.variance.sqrt());
        let factor = if key.cause.may_be_intended() { INTENDED_FACTOR } else { 1.0 };
        // A trickle has its bunches, which are no new incident.
        let is_trickling = self.incident().is_some_and(|incident| incident.kind == Kind::Trickle);
        let least = least as f64 * if is_trickling { SURGE_FACTOR } else { factor };
        usual.max(self.mean * factor).max(least)
    }

    fn is_learning(&self, key: &LossKey) -> bool {
        key.cause.may_be_intended() && self.inherited && self.minutes < LEARNING_MINUTES
    }

    pub fn lose(
        &mut self,
        key: &LossKey,
        now_us: u64,
        packets: u64,
        least: u64,
        steps: &mut Steps,
    ) {
        self.recent.retain(|(time, _)| now_us.abs_diff(*time) < MINUTE);
        self.recent.push_back((now_us, packets));
        self.this_minute = self.this_minute.saturating_add(packets);
        self.last_loss_us = now_us;
        let rate = sum(&self.recent) as f64;
        let stands_out = rate >= self.threshold(key, least) && !self.is_learning(key);
        let gives_way = |open: &Open| {
            open.incident.kind == Kind::Trickle || now_us.abs_diff(open.opened_us) >= ESTABLISHED
        };
        if stands_out && self.open.as_ref().is_none_or(gives_way) {
            let kind = if self.minutes <= 1 { Kind::New } else { Kind::Surge };
            let ended = self.incident().map_or(0, Incident::end_us);
            self.close(steps);
            // It starts with the first tick that is itself unusual.
            let mut ticks = self.recent.clone();
            let usual = self.mean * SURGE_FACTOR / 60.0;
            let first = ticks.iter().position(|&(time, lost)| time > ended && lost as f64 > usual);
            ticks.drain(..first.unwrap_or(ticks.len() - 1));
            self.begin(kind, key, &ticks, now_us, steps);
        } else if let Some(open) = &mut self.open {
            open.packets = open.packets.saturating_add(packets);
            let usual = open.incident.usual_per_minute;
            if open.incident.kind == Kind::Trickle || rate > 2.0 * usual + 3.0 * usual.sqrt() {
                (open.incident.end_unix_s, open.incident.packets) =
                    (time::seconds(now_us), open.packets);
                if now_us.abs_diff(open.opened_us) < MINUTE
                    || now_us.abs_diff(open.reported_us) >= GROWTH_EVERY
                {
                    open.reported_us = now_us;
                    steps.push((Step::Grew, open.incident.clone()));
                }
            }
        }
    }

    pub fn end_minute(&mut self, key: &LossKey, now_us: u64, least: u64, steps: &mut Steps) {
        let packets = std::mem::take(&mut self.this_minute);
        self.learn(key, packets as f64, now_us, least);
        self.recent.retain(|(time, _)| now_us.abs_diff(*time) < MINUTE);
        self.drips.retain(|(time, _)| now_us.abs_diff(*time) < HOUR);
        if let Some(open) = &self.open {
            let is_slight = open.incident.kind == Kind::Trickle;
            let quiet = if is_slight { QUIET_ENDS_TRICKLE } else { QUIET_ENDS_BURST };
            let has_settled =
                key.cause.may_be_intended() && now_us.abs_diff(open.opened_us) >= INTENDED_SETTLES;
            if has_settled {
                (self.mean, self.variance) =
                    (self.mean.max(packets as f64), self.variance.max(packets as f64));
            }
            if has_settled || now_us.abs_diff(open.incident.end_us()) >= quiet {
                self.close(steps);
            }
        } else if packets > 0 && !key.cause.may_be_intended() && self.mean < least as f64 {
            self.drips.push_back((self.last_loss_us, packets));
            if self.drips.len() >= TRICKLE_MINUTES {
                let drips = std::mem::take(&mut self.drips);
                self.begin(Kind::Trickle, key, &drips, now_us, steps);
            }
        }
    }

    fn learn(&mut self, key: &LossKey, packets: f64, now_us: u64, least: u64) {
        let age =
            self.open.as_ref().map(|open| (&open.incident.kind, now_us.abs_diff(open.opened_us)));
        self.minutes += 1;
        match age {
            // A burst must not become the baseline and hide the next one.
            Some((Kind::New | Kind::Surge, age)) if age < ESTABLISHED - 5 * MINUTE => return,
            // Loss that lasts does, so that a surge on top of it shows.
            Some((Kind::New | Kind::Surge, age)) if age < ESTABLISHED + MINUTE => {
                self.mean = self.mean.max(packets);
                return;
            }
            _ => {}
        }
        let packets =
            if self.is_learning(key) { packets } else { packets.min(self.threshold(key, least)) };
        // What falls is followed faster, so that a past incident does not blind the baseline.
        let is_over = packets == 0.0 && self.mean >= least as f64;
        let weight = if is_over { 0.2 } else { 1.0 / (self.minutes as f64).min(MEMORY) };
        let error = packets - self.mean;
        self.mean += weight * error;
        self.variance =
            (1.0 - weight) * (self.variance + if is_over { 0.0 } else { weight * error * error });
    }

    fn begin(
        &mut self,
        kind: Kind,
        key: &LossKey,
        losses: &VecDeque<(u64, u64)>,
        now_us: u64,
        steps: &mut Steps,
    ) {
        let usual = if kind == Kind::Surge { (self.mean * 10.0).round() / 10.0 } else { 0.0 };
        let incident = Incident {
            kind,
            key: key.clone(),
            start_unix_s: time::seconds(losses.front().map_or(now_us, |(time, _)| *time)),
            end_unix_s: time::seconds(self.last_loss_us),
            ongoing: true,
            packets: sum(losses),
            usual_per_minute: usual,
            changes: Vec::new(),
        };
        steps.push((Step::Began, incident.clone()));
        let packets = incident.packets;
        self.open = Some(Open { incident, opened_us: now_us, reported_us: now_us, packets });
    }

    fn close(&mut self, steps: &mut Steps) {
        let ended = self.open.take().map(|open| Incident { ongoing: false, ..open.incident });
        steps.extend(ended.map(|incident| (Step::Ended, incident)));
    }
}
