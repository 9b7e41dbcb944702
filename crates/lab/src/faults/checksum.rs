//! Damaged packets. Where a receiver can count them, intact ones are mixed in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use dropsleuth_core::report::Cause;

use super::{Flows, tcp};
use crate::craft::{self, Segment};
use crate::flow::{End, Flow, SERVICE, receiver};
use crate::site::Site;
use crate::{Expected, Family, Link};

/// Sends `count` copies of `packet`, of which every fourth is intact.
fn mostly_spoilt(link: &Link, packet: Vec<u8>, checksum_at: usize, count: u64) -> Result<End> {
    let spoilt = craft::spoil(packet.clone(), checksum_at);
    let choose = move |index: u16| if index.is_multiple_of(4) { &packet } else { &spoilt }.clone();
    craft::packets(&link.near, &link.far, count, choose)
}

fn datagrams(site: &mut Site, size: usize, checksum_at: usize, count: u64) -> Result<Flow> {
    let link = site.link(Family::V4)?;
    let packet = craft::udp(link.near.at(SERVICE), link.far.at(SERVICE), &vec![0x5a; size]);
    let send = mostly_spoilt(&link, packet, checksum_at, count)?;
    Ok(Flow::new(Expected::behind(Cause::BAD_CHECKSUM, &link.far), send, receiver(&link.far)?))
}

pub fn small_udp(site: &mut Site) -> Flows {
    Ok(vec![datagrams(site, 16, craft::UDP_CHECKSUM_AT, 100)?])
}

pub fn ip_header(site: &mut Site) -> Flows {
    Ok(vec![datagrams(site, 16, craft::IP_CHECKSUM_AT, 140)?])
}

/// The kernel checks these only while it copies them to the reader, so reading provokes the loss.
pub fn large_udp(site: &mut Site) -> Flows {
    let Flow { expected, mut send, mut receive } =
        datagrams(site, 1000, craft::UDP_CHECKSUM_AT, 180)?;
    let received = Arc::new(AtomicU64::new(0));
    let tally = received.clone();
    let send = Box::new(move || {
        let sent = send()?;
        tally.store(receive()?, Ordering::Relaxed);
        Ok(sent)
    });
    Ok(vec![Flow {
        expected,
        send,
        receive: Box::new(move || Ok(received.load(Ordering::Relaxed))),
    }])
}

pub fn tcp(site: &mut Site) -> Flows {
    let Link { near, far } = site.link(Family::V4)?;
    let listener = tcp::listen(&far.netns, far.at(SERVICE))?;
    let syn = craft::tcp(near.at(SERVICE), far.at(SERVICE), Segment::OPENING, &[]);
    let spoilt = craft::spoil(syn, craft::TCP_CHECKSUM_AT);
    let send = craft::packets(&near, &far, 65, move |_| spoilt.clone())?;
    let receive = Box::new(move || tcp::accept_all(&listener));
    Ok(vec![Flow::new(Expected::behind(Cause::BAD_CHECKSUM, &far), send, receive)])
}

/// What a sender with broken tunnel offload puts on the wire: only the outer checksum is wrong.
pub fn vxlan(site: &mut Site) -> Flows {
    const PORT: u16 = 4789;
    const NETWORK_42: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 42, 0];
    let link = site.link(Family::V4)?;
    let subnet = site.subnet();
    let sender = site.port("client", "vxlan", subnet, 1)?;
    let tunnel = site.port("server", "vxlan", subnet, 2)?;
    tunnel.netns.ip(&format!(
        "link add {} address {} up type vxlan id 42 dstport {PORT} remote {} dev {}",
        tunnel.device,
        tunnel.mac_text(),
        link.near.address,
        link.far.device,
    ))?;
    tunnel.configure(&[&sender])?;
    let inner = craft::udp(sender.at(SERVICE), tunnel.at(SERVICE), &[0x5a; 500]);
    let inner = craft::ethernet(sender.mac, tunnel.mac, craft::ETHERTYPE_IPV4, &inner);
    let outer =
        craft::udp(link.near.at(50_000), link.far.at(PORT), &[&NETWORK_42[..], &inner].concat());
    let send = mostly_spoilt(&link, outer, craft::UDP_CHECKSUM_AT, 220)?;
    let expected = Expected::behind(Cause::TUNNEL_CHECKSUM_OFFLOAD, &tunnel)
        .or_at(&link.far)
        .without_tracing_only(Cause::BAD_CHECKSUM);
    Ok(vec![Flow::new(expected, send, receiver(&tunnel)?)])
}
