//! Latencies, kept to three digits from a tenth of a microsecond to hours.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

const TICKS_PER_US: u64 = 10;

pub(crate) struct Latencies(Histogram<u64>);

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bucket {
    pub from_us: u64,
    pub to_us: u64,
    pub count: u64,
    /// Of `count`, those that waited for a retransmission timer.
    pub stalls: u64,
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.record(ticks(latency)).expect("the histogram grows as needed");
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the histogram grows as needed");
    }

    pub(crate) fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / TICKS_PER_US as f64;
        Percentiles { p50: at(0.5), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }

    /// From the fastest to the slowest, cut at 1, 2 and 4 of each decade, where TCP's timers lie.
    pub fn buckets(&self, stalls: &[Duration]) -> Vec<Bucket> {
        let edges: Vec<u64> = std::iter::once(0)
            .chain((0..11).flat_map(|decade| [1, 2, 4].map(|step| step * 10u64.pow(decade))))
            .collect();
        let empty = |pair: &[u64]| Bucket { from_us: pair[0], to_us: pair[1], count: 0, stalls: 0 };
        let mut buckets: Vec<_> = edges.windows(2).map(empty).collect();
        let index = |ticks: u64| {
            let micros = self.0.highest_equivalent(ticks) / TICKS_PER_US;
            (edges.partition_point(|&edge| edge <= micros) - 1).min(edges.len() - 2)
        };
        for value in self.0.iter_recorded() {
            buckets[index(value.value_iterated_to())].count += value.count_at_value();
        }
        stalls.iter().for_each(|&stall| buckets[index(ticks(stall))].stalls += 1);
        buckets.truncate(
            buckets.iter().rposition(|bucket| bucket.count > 0).map_or(0, |last| last + 1),
        );
        buckets.into_iter().skip_while(|bucket| bucket.count == 0).collect()
    }
}

fn ticks(latency: Duration) -> u64 {
    latency.as_nanos() as u64 / (1000 / TICKS_PER_US)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_timers_fall_into_buckets_of_their_own() {
        let mut latencies = Latencies::default();
        let stalls = [204, 412].map(Duration::from_millis);
        (0..998).for_each(|_| latencies.record(Duration::from_micros(30)));
        stalls.iter().for_each(|&stall| latencies.record(stall));
        let mut buckets = latencies.buckets(&stalls);
        buckets.retain(|bucket| bucket.count > 0);
        let rows: Vec<_> =
            buckets.iter().map(|bucket| (bucket.from_us, bucket.count, bucket.stalls)).collect();
        assert_eq!(rows, [(20, 998, 0), (200_000, 1, 1), (400_000, 1, 1)]);
        let percentiles = latencies.percentiles();
        assert_eq!(percentiles.p99, 30.0);
        assert!((percentiles.max / 412e3 - 1.0).abs() < 0.001);
    }
}
