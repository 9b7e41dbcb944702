//! `bulk`: TCP throughput, one direction after the other.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Session, rate_ruled_out};
use crate::net::{self, GiveUp};
use crate::pour::{DRAIN_TIME, pour};
use crate::wire::{Notes, Poured, Purpose};

/// Congestion control probes for bandwidth by causing some loss, so little of it is no fault.
const LEAST_SHARE: f64 = 0.01;
const LEAST_SEGMENTS: u64 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// From the client to the server.
    Up,
    Down,
}

#[derive(Debug, Clone)]
pub struct Options {
    pub streams: u16,
    /// Each at most once. They share the session's time.
    pub ways: Vec<Way>,
    /// Over all streams.
    pub bits_per_second: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bulk {
    pub streams: u16,
    pub directions: Vec<Throughput>,
    pub loss_rate_ruled_out: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Throughput {
    pub direction: Way,
    /// What the receiver acknowledged.
    pub bytes: u64,
    pub bits_per_second: f64,
    pub segments: u64,
    pub retransmissions: u64,
    /// Retransmissions that the receiver did not report as duplicates.
    pub lost: u64,
    /// Of one stream.
    pub mean_cwnd_bytes: u64,
    pub max_cwnd_bytes: u64,
    pub rtt_us: u64,
}

impl Throughput {
    /// Whether more was lost than congestion control accounts for.
    pub fn is_lossy(&self) -> bool {
        let share = self.lost as f64 / self.segments.max(1) as f64;
        // On a path that passes nothing, the timers allow only a few attempts.
        (self.lost >= LEAST_SEGMENTS && share >= LEAST_SHARE) || (self.lost >= 3 && share >= 0.1)
    }

    fn of(direction: Way, streams: &[Poured]) -> Self {
        let sum =
            |field: fn(&Poured) -> u64| streams.iter().map(field).fold(0, u64::saturating_add);
        let mean = |field| sum(field) / streams.len().max(1) as u64;
        let seconds = streams.iter().map(|stream| stream.seconds).fold(1e-6, f64::max);
        let bytes = sum(|stream| stream.bytes);
        Self {
            direction,
            bytes,
            bits_per_second: bytes as f64 * 8.0 / seconds,
            segments: sum(|stream| stream.segments.into()),
            retransmissions: sum(|stream| stream.retransmissions.into()),
            lost: sum(|stream| stream.retransmissions.saturating_sub(stream.duplicates).into()),
            mean_cwnd_bytes: mean(|stream| stream.mean_window_bytes),
            max_cwnd_bytes: streams
                .iter()
                .map(|stream| stream.largest_window_bytes)
                .max()
                .unwrap_or(0),
            rtt_us: mean(|stream| stream.rtt_us),
        }
    }
}

pub fn run(session: Session, options: &Options, stop: GiveUp) -> Result<(Bulk, Notes)> {
    let time = session.time / options.ways.len().max(1) as u32;
    let bits_per_second =
        options.bits_per_second.map_or(0, |all| (all / u64::from(options.streams)).max(1));
    let (mut sent, mut ways) = (Vec::new(), Vec::new());
    for &way in options.ways.iter().take_while(|_| !stop()) {
        let dialled = net::in_parallel(0..options.streams, |_| net::dial(None, session.address))?;
        let streams = dialled.into_iter().collect::<Result<Vec<_>, _>>();
        let streams =
            streams.with_context(|| format!("cannot open a stream to {}", session.address))?;
        let poured = net::in_parallel(streams, |stream| {
            let too_late = net::after(time + 3 * DRAIN_TIME);
            let purpose = match way {
                Way::Up => Purpose::Sink,
                Way::Down => Purpose::Source { millis: time.as_millis() as u64, bits_per_second },
            };
            net::send(&stream, &session.opening(purpose), &too_late).ok()?;
            if way == Way::Up {
                return Some(pour(&stream, time, bits_per_second, stop));
            }
            // The sender measures, also a stream that breaks.
            let _ = net::drain(&stream, &|| too_late() || stop());
            None
        })?;
        sent.extend(poured.into_iter().flatten());
        ways.push(way);
    }
    let notes = session.finish()?;
    let measure = |way| Throughput::of(way, if way == Way::Up { &sent } else { &notes.poured });
    let directions: Vec<_> = ways.into_iter().map(measure).collect();
    let segments = directions.iter().map(|way| way.segments).sum();
    let is_clean = directions.iter().all(|way| way.lost == 0);
    let loss_rate_ruled_out = rate_ruled_out(segments).filter(|_| is_clean);
    Ok((Bulk { streams: options.streams, directions, loss_rate_ruled_out }, notes))
}
