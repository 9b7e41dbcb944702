//! Connection tracking and NAT.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, bail};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig::TunMode;

use super::Flows;
use crate::craft::{self, Segment};
use crate::flow::{Flow, SERVICE, receiver};
use crate::netfilter::{Conntrack, Entries, Queue};
use crate::site::{Route, Site, create_tun};
use crate::{Expected, Family, Link, Port, traffic};

const FIRST_SOURCE_PORT: u16 = 20_000;

/// One datagram from each of `count` source ports, the first being number `first`.
fn new_flows(from: &Port, to: SocketAddr, first: u64, count: u64) -> Result<u64> {
    traffic::burst(&from.netns, count, |index| {
        let port = FIRST_SOURCE_PORT + (first + index) as u16;
        UdpSocket::bind(from.at(port))?.send_to(&[0; 100], to)?;
        Ok(())
    })?;
    Ok(count)
}

pub fn table_full(site: &mut Site) -> Flows {
    let Link { near, far } = site.link(Family::V4)?;
    Conntrack::start(&far.netns)?.fill(Entries::Assured)?;
    let (expected, receive) =
        (Expected::behind(Cause::CONNTRACK_TABLE_FULL, &far), receiver(&far)?);
    Ok(vec![Flow::new(
        expected,
        Box::new(move || new_flows(&near, far.at(SERVICE), 0, 125)),
        receive,
    )])
}

pub fn full_of_closed(site: &mut Site) -> Flows {
    const FLOWS: u64 = 135;
    const ATTEMPTS: u64 = 10;
    let Link { near, far } = site.link(Family::V4)?;
    let mut table = Conntrack::start(&far.netns)?;
    table.fill(Entries::Closed)?;
    let (expected, receive) =
        (Expected::behind(Cause::CONNTRACK_TABLE_FULL, &far), receiver(&far)?);
    // The kernel's collector evicts some closed entries from full tables. If that let the new
    // flows in, try again.
    let send = Box::new(move || {
        for attempt in 0..ATTEMPTS {
            table.fill(Entries::Closed)?;
            new_flows(&near, far.at(SERVICE), attempt * FLOWS, FLOWS)?;
            if table.room()? == 0 {
                return Ok((attempt + 1) * FLOWS);
            }
        }
        bail!("the conntrack table does not stay full")
    });
    Ok(vec![Flow::new(expected, send, receive)])
}

pub fn eviction(site: &mut Site) -> Flows {
    const FLOWS: u64 = 200;
    const ATTEMPTS: u64 = 10;
    /// One eviction empties one hash bucket, which holds far fewer entries than this.
    const ROOM_FROM_EVICTION: u32 = 64;
    let Link { near, far } = site.link(Family::V4)?;
    let mut table = Conntrack::start(&far.netns)?;
    table.fill(Entries::Unanswered)?;
    let expected = Expected::behind(Cause::CONNTRACK_EVICTION, &far).harmless();
    let receive = receiver(&far)?;
    // Once any namespace's table has refused a packet, the kernel's collector thins out all full
    // tables. If it got to this one first, the new flows evicted nothing: try again.
    let send = Box::new(move || {
        let mut sent = 0;
        for _ in 0..ATTEMPTS {
            table.fill(Entries::Unanswered)?;
            let room_before = table.room()?;
            sent += new_flows(&near, far.at(SERVICE), sent, FLOWS)?;
            if room_before == 0 && table.room()? < ROOM_FROM_EVICTION {
                return Ok(sent);
            }
        }
        bail!("the conntrack table does not stay full")
    });
    Ok(vec![Flow::new(expected, send, receive)])
}

pub fn nat_ports(site: &mut Site) -> Flows {
    let Route { client, router_in, router_out, server } = site.route(Family::V4)?;
    router_out.netns.nft(&format!(
        "table ip nat {{ chain postrouting {{ type nat hook postrouting priority srcnat
         oifname {} meta l4proto udp snat to {}:2000-2009; }}; }}",
        router_out.device, router_out.address
    ))?;
    router_out.netns.sysctl("net.netfilter.nf_conntrack_udp_timeout", 3600)?;
    let expected = Expected::behind(Cause::NAT_PORT_EXHAUSTION, &router_out).or_at(&router_in);
    let receive = receiver(&server)?;
    let send = Box::new(move || new_flows(&client, server.at(SERVICE), 0, 100));
    Ok(vec![Flow::new(expected, send, receive)])
}

/// A netfilter queue holds two SYNs of each connection between the lookup, which finds no entry,
/// and the insert, which the second then loses. A tun receives them, so that nothing answers.
pub fn insert_race(site: &mut Site) -> Flows {
    const PACKETS: u32 = 2 * 45;
    let router = site.netns("router")?;
    router.forward()?;
    let Link { near, far } = site.link_between(Family::V4, "client", "router")?;
    let subnet = site.subnet();
    let sink = site.port("router", "tun", subnet, 2)?;
    let tun = create_tun(&sink, TunMode::Tun, 1000)?;
    router.ip(&format!("route add {} dev {}", sink.address, sink.device))?;
    router.run("iptables-legacy --wait -A FORWARD -m conntrack --ctstate NEW -j NFQUEUE")?;
    let mut queue = Queue::bind(&router)?;
    let (source, to) = (near.address, sink.at(SERVICE));
    let mut syns = craft::packets(&near, &far, PACKETS.into(), move |index| {
        craft::tcp((source, FIRST_SOURCE_PORT + index / 2).into(), to, Segment::OPENING, &[])
    })?;
    let send = Box::new(move || {
        let sent = syns()?;
        queue.release(PACKETS)?;
        Ok(sent)
    });
    let expected = Expected::behind(Cause::CONNTRACK_INSERT_RACE, &sink).or_at(&far);
    Ok(vec![Flow::new(expected, send, Box::new(move || traffic::drain(&tun)))])
}
