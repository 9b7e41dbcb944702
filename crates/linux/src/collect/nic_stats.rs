//! When to ask a NIC for `ethtool -S` again.
//!
//! The kernel holds the lock of all network configuration meanwhile, and many drivers wait for their
//! firmware under it.

use std::time::{Duration, Instant};

use dropsleuth_core::model::{Counters, Device};

const SHORTEST_REST: Duration = Duration::from_secs(5);
/// A NIC that loses nothing holds the lock for at most one part in this many.
const LOCK_SHARE: u32 = 1000;

#[derive(Debug, Default)]
pub struct NicStats {
    pub stats: Counters,
    trouble: u64,
    expiry: Option<Instant>,
}

impl NicStats {
    pub fn new(stats: Counters, device: &Device, read: Instant, took: Duration) -> Self {
        let expiry = Some(read + SHORTEST_REST.max(took * LOCK_SHARE));
        Self { stats, trouble: trouble(device), expiry }
    }

    /// At once when the cheap counters show drops: counted in a later tick, they would count twice.
    pub fn is_due(&self, device: &Device, now: Instant) -> bool {
        self.trouble != trouble(device) || self.expiry.is_none_or(|expiry| now >= expiry)
    }
}

fn trouble(device: &Device) -> u64 {
    let all = device.stats.iter().chain(device.queue_stats.iter());
    let bad = all.filter(|(name, _)| ["drop", "err", "fail"].iter().any(|it| name.contains(it)));
    bad.map(|(_, value)| value).fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_rests_the_longer_the_slower_it_answers_unless_it_drops() {
        let nic = |packets, missed| Device {
            stats: Counters::from_values(
                "",
                [("rx_packets", packets), ("rx_missed_errors", missed)],
            ),
            ..Device::default()
        };
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let [quick, slow] = [1, 20].map(|milliseconds| {
            NicStats::new(
                Counters::default(),
                &nic(0, 7),
                start,
                Duration::from_millis(milliseconds),
            )
        });
        assert!(NicStats::default().is_due(&nic(0, 0), start));
        assert!(!quick.is_due(&nic(900, 7), after(4)) && quick.is_due(&nic(900, 7), after(5)));
        assert!(!slow.is_due(&nic(900, 7), after(19)) && slow.is_due(&nic(900, 8), after(1)));
    }
}
