//! Firewalls. Their rules stand before connection tracking, so they also act on a full table.

use dropsleuth_core::report::Cause;

use super::Flows;
use crate::flow::{Flow, SERVICE};
use crate::site::Site;
use crate::{Expected, Family, Link};

pub fn nft_rule(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.nft(&format!(
        "table inet lab {{ chain screen {{ type filter hook prerouting priority raw
         iifname {} udp dport {SERVICE} drop; }}; }}",
        link.far.device
    ))?;
    blocked(&link, 70)
}

pub fn nft_policy(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.nft(
        "table inet lab { chain input { type filter hook input priority filter; policy drop
         tcp dport 22 accept; }; }",
    )?;
    blocked(&link, 85)
}

pub fn legacy_rule(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.run(&format!(
        "iptables-legacy --wait -t raw -A PREROUTING -i {} -p udp --dport {SERVICE} -j DROP",
        link.far.device
    ))?;
    blocked(&link, 95)
}

fn blocked(Link { near, far }: &Link, count: u64) -> Flows {
    let expected = Expected::behind(Cause::FirewallDrop, far).needs_tracing();
    Ok(vec![Flow::udp(expected, &near.netns, far, count, 100)?])
}
