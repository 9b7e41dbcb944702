//! Firewalls. Single rules stand before connection tracking, so they also act on a full table.

use anyhow::Result;
use dropsleuth_core::report::Cause;

use super::Flows;
use crate::flow::{Flow, SERVICE, datagrams};
use crate::site::Site;
use crate::{Expected, Family, Link, traffic};

pub fn nft_rule(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.nft(&format!(
        "table inet lab {{ chain screen {{ type filter hook prerouting priority raw
         iifname {} udp dport {SERVICE} drop; }}; }}",
        link.far.device
    ))?;
    Ok(vec![uncounted(blocked(&link, SERVICE, 70, "nft inet lab screen handle 2:")?)])
}

pub fn nft_policy(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.nft(
        "table inet lab { chain input { type filter hook input priority filter; policy drop
         tcp dport 22 accept; udp dport 53 drop; }; }",
    )?;
    Ok(vec![uncounted(blocked(&link, SERVICE, 85, "nft inet lab input policy")?)])
}

pub fn legacy_rule(site: &mut Site) -> Flows {
    let link = site.link(Family::V4)?;
    link.far.netns.run(&format!(
        "iptables-legacy --wait -t raw -A PREROUTING -i {} -p udp --dport {SERVICE} -j DROP",
        link.far.device
    ))?;
    let device = &link.far.device;
    let rule =
        format!("iptables-legacy raw PREROUTING rule 1: iifname {device} udp dport 9000 drop");
    Ok(vec![blocked(&link, SERVICE, 95, &rule)?])
}

/// A rule in a chain of the user's and the policy drop packets of the same device and protocol.
pub fn rule_and_policy(site: &mut Site, tool: &str, family: Family) -> Flows {
    let link = site.link(family)?;
    let rules = "*filter\n:INPUT DROP\n:screen -\n-A INPUT -i lo -j ACCEPT\n-A INPUT -p udp -j screen\n\
        -A screen -p udp --dport 53 -j DROP\n\
        -A screen -p udp -m multiport --dports 80,9001:9005 -m comment --comment why -j DROP\nCOMMIT\n";
    link.far.netns.enter(|| crate::program::run(&format!("{tool}-restore --wait"), rules))?;
    let (rule, policy) = match family {
        Family::V4 => {
            ("nft ip filter screen handle".to_owned(), "nft ip filter INPUT policy".into())
        }
        Family::V6 => (
            format!("{tool} filter screen rule 2: udp dport 80,9001-9005 drop comment \"why\""),
            format!("{tool} filter INPUT policy"),
        ),
    };
    Ok(vec![blocked(&link, SERVICE + 2, 48, &rule)?, blocked(&link, SERVICE, 37, &policy)?])
}

/// Two rules with counters and one without share a link; a fourth is reached through a map.
pub fn several_rules(site: &mut Site) -> Flows {
    let (first, second) = (site.link(Family::V4)?, site.link(Family::V6)?);
    first.far.netns.nft(&format!(
        "table inet lab {{
            set strangers {{ type ipv4_addr; flags interval; elements = {{ 192.0.2.0/24 }}; }}
            set friends {{ type ipv6_addr; flags interval; elements = {{ fd77::/16 }}; }}
            chain one {{ udp dport 9001 counter drop; }}
            chain two {{ udp dport 9002-9003 counter drop; }}
            chain three {{ udp dport {{ 7, 9000 }} drop; }}
            chain four {{ ip6 saddr @friends counter udp dport > 8000 drop; }}
            chain decoys {{ ip saddr @strangers drop; udp dport {{ 7, 9 }} drop; tcp dport 9000 drop; }}
            chain input {{
                type filter hook input priority filter
                jump decoys
                iifname vmap {{ lo : accept, {} : goto four }}
                jump one; jump two; jump three
            }}
            chain forward {{ type filter hook forward priority filter; policy drop; }}
        }}",
        second.far.device
    ))?;
    Ok(vec![
        blocked(&first, SERVICE + 1, 21, "nft inet lab one handle")?,
        blocked(&first, SERVICE + 2, 34, "nft inet lab two handle")?,
        // So many that samples cannot miss them among the others.
        uncounted(blocked(&first, SERVICE, 400, "nft inet lab three handle")?),
        uncounted(blocked(&second, SERVICE, 57, "nft inet lab four handle")?),
    ])
}

fn blocked(Link { near, far }: &Link, port: u16, count: u64, rule: &str) -> Result<Flow> {
    let expected = Expected::behind(Cause::FIREWALL_DROP, far).by_rule(rule);
    let socket = traffic::listen_udp(&far.netns, far.at(port))?;
    let send = datagrams(&near.netns, far.at(port), count, 100)?;
    Ok(Flow::new(expected, send, Box::new(move || traffic::drain(&socket))))
}

fn uncounted(flow: Flow) -> Flow {
    Flow { expected: flow.expected.map(Expected::needs_tracing), ..flow }
}
