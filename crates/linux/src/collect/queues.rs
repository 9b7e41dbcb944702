//! The per-queue statistics that have the same names on every driver (Linux 6.9 and later).

use std::io;
use std::sync::OnceLock;

use dropsleuth_core::model::Counters;

use super::links::{self, Link};
use crate::netlink::{Netlink, Request};

const QSTATS_GET: u8 = 12;
const IFINDEX: u16 = 1;
const COUNTERS: [(u16, &str); 10] = [
    (12, "rx_alloc_fail"),
    (13, "rx_hw_drops"),
    (14, "rx_hw_drop_overruns"),
    (18, "rx_csum_bad"),
    (23, "rx_hw_drop_ratelimits"),
    (24, "tx_hw_drops"),
    (25, "tx_hw_drop_errors"),
    (32, "tx_hw_drop_ratelimits"),
    (33, "tx_stop"),
    (34, "tx_wake"),
];

/// Gives each device the sums over its queues.
pub fn add(links: &mut [Link]) -> io::Result<()> {
    static FAMILY: OnceLock<Option<u16>> = OnceLock::new();
    let mut netlink = Netlink::generic()?;
    if FAMILY.get().is_none() {
        let family = netlink.family_id("netdev")?;
        FAMILY.get_or_init(|| family);
    }
    let Some(&Some(family)) = FAMILY.get() else { return Ok(()) };
    let dumped = netlink.dump_each(&Request::new(family, &[QSTATS_GET, 1, 0, 0]), |message| {
        let attributes = message.attributes_after(4);
        let ifindex = attributes.get(IFINDEX).and_then(|ifindex| ifindex.u32_at(0));
        if let Some(device) = ifindex.and_then(|ifindex| links::find(links, ifindex)) {
            let values =
                COUNTERS.iter().filter_map(|&(kind, n)| Some((n, attributes.get(kind)?.uint()?)));
            device.queue_stats = Counters::from_values("netlink: queue statistics", values);
        }
    });
    match dumped {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        other => other.map(drop),
    }
}
