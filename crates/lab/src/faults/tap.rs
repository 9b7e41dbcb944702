//! Full rings of tap, tun and macvtap devices.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, bail};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig::TunMode;

use super::Flows;
use crate::flow::{Flow, SERVICE, datagrams, queue_of};
use crate::site::{Site, create_tun, route_via};
use crate::{Expected, Family, Link, Owner, Port, Unsupported, traffic};

const RING: u32 = 100;
const QUEUES: usize = 7;

pub fn bridged_tap(site: &mut Site) -> Flows {
    let (client, guest, file) = open_bridged_tap(site, RING)?;
    overflow(&client, &guest, file)
}

/// The client's port, a tap that it reaches through a bridge, and the tap's file.
pub(super) fn open_bridged_tap(site: &mut Site, slots: u32) -> Result<(Port, Port, File)> {
    let subnet = site.subnet();
    let guest = site.port("server", "tap", subnet, 2)?;
    let file = create_tun(&guest, TunMode::Tap, slots)?;
    Ok((bridge_to(site, &guest)?, guest, file))
}

/// Connects the client to a tap, and returns the client's port.
pub(super) fn bridge_to(site: &mut Site, guest: &Port) -> Result<Port> {
    let (link, bridge) = site.link_to_bridge(guest.subnet())?;
    guest.netns.ip(&format!("link set dev {} master {bridge}", guest.device))?;
    guest.netns.run(&format!(
        "bridge fdb add {} dev {} master static",
        guest.mac_text(),
        guest.device
    ))?;
    link.near.configure(&[guest])?;
    Ok(link.near)
}

pub fn routed_tun(site: &mut Site) -> Flows {
    site.netns("router")?.forward()?;
    let link = site.link_between(Family::V4, "client", "router")?;
    let subnet = site.subnet();
    let peer = site.port("router", "tun", subnet, 2)?;
    let file = create_tun(&peer, TunMode::Tun, RING)?;
    peer.netns.ip(&format!("route add {} dev {}", peer.address, peer.device))?;
    route_via(&link.near, &peer, &link.far)?;
    overflow(&link.near, &peer, file)
}

pub fn macvtap(site: &mut Site) -> Flows {
    let (client, guest, file) = open_macvtap(site, RING)?;
    overflow(&client, &guest, file)
}

/// The client's port, a macvtap that it reaches, and one queue of that.
pub(super) fn open_macvtap(site: &mut Site, slots: u32) -> Result<(Port, Port, File)> {
    let subnet = site.subnet();
    let client = site.port("client", "out", subnet, 1)?;
    let link = Link::bare(client, site.port("server", "in", subnet, 254)?)?;
    let guest = site.port("server", "macvtap", subnet, 2)?;
    let index = unique_ifindex();
    guest.netns.ip(&format!(
        "link add link {} name {} index {index} address {} txqueuelen {slots} up type macvtap",
        link.far.device,
        guest.device,
        guest.mac_text(),
    ))?;
    let node = format!("/dev/tap{index}");
    let file = match guest.netns.enter(|| Ok(File::open(&node)))? {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(Unsupported(format!("{node} did not appear: /dev is no devtmpfs")))
        }
        opened => opened.with_context(|| format!("cannot open {node}"))?,
    };
    link.near.configure(&[&guest])?;
    Ok((link.near, guest, file))
}

pub fn multiqueue_tap(site: &mut Site) -> Flows {
    let subnet = site.subnet();
    let guest = site.port("server", "tap", subnet, 2)?;
    let queues = (0..QUEUES).map(|_| create_tun(&guest, TunMode::MultiqueueTap, RING));
    let queues = queues.collect::<Result<_>>()?;
    overflow_one_of(&bridge_to(site, &guest)?, &guest, queues)
}

pub fn multiqueue_macvtap(site: &mut Site) -> Flows {
    let (client, guest, file) = open_macvtap(site, RING)?;
    let node = format!("/proc/self/fd/{}", file.as_raw_fd());
    let more = (1..QUEUES).map(|_| guest.netns.enter(|| Ok(File::open(&node)?)));
    let mut queues = more.collect::<Result<Vec<_>>>()?;
    queues.push(file);
    overflow_one_of(&client, &guest, queues)
}

/// One flow fills one ring, so a diagnosis that looks into another finds it empty.
fn overflow_one_of(client: &Port, tap: &Port, queues: Vec<File>) -> Flows {
    let send = datagrams(&client.netns, tap.at(SERVICE), 470, 200)?;
    let receive = Box::new(move || queues.iter().map(traffic::drain).sum());
    Ok(vec![Flow::new(Expected::at_device(Cause::TAP_QUEUE_FULL, tap), send, receive)])
}

/// A macvtap's node is `/dev/tapINDEX` whatever its namespace, so no two may share an index.
fn unique_ifindex() -> u32 {
    static SERIAL: AtomicU8 = AtomicU8::new(0);
    1 << 30 | std::process::id() << 8 | u32::from(SERIAL.fetch_add(1, Ordering::Relaxed))
}

fn overflow(client: &Port, tap: &Port, file: File) -> Flows {
    let owner = Owner::of(&tap.netns, file)?;
    let expected = Expected::at_device(Cause::TAP_QUEUE_FULL, tap)
        .owned_by(&owner)
        .saying("stopped taking packets");
    let send = datagrams(&client.netns, tap.at(SERVICE), 500, 200)?;
    Ok(vec![Flow::new(expected, send, queue_of(owner))])
}
