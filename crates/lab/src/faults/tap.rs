//! Full rings of tap, tun and macvtap devices.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, bail};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig::TunMode;

use super::Flows;
use crate::flow::{Flow, SERVICE, datagrams, queue_of};
use crate::site::{Site, create_tun, route_via};
use crate::{Expected, Family, Link, Owner, Port, Unsupported};

const RING: u32 = 100;

pub fn bridged_tap(site: &mut Site) -> Flows {
    let subnet = site.subnet();
    let (link, bridge) = site.link_to_bridge(subnet)?;
    let guest = site.port("server", "tap", subnet, 2)?;
    let file = create_tun(&guest, TunMode::Tap, RING)?;
    guest.netns.ip(&format!("link set dev {} master {bridge}", guest.device))?;
    guest.netns.run(&format!(
        "bridge fdb add {} dev {} master static",
        guest.mac_text(),
        guest.device
    ))?;
    link.near.configure(&[&guest])?;
    overflow(&link.near, &guest, file)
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

/// A macvtap's node is `/dev/tapINDEX` whatever its namespace, so no two may share an index.
fn unique_ifindex() -> u32 {
    static SERIAL: AtomicU8 = AtomicU8::new(0);
    1 << 30 | std::process::id() << 8 | u32::from(SERIAL.fetch_add(1, Ordering::Relaxed))
}

fn overflow(client: &Port, tap: &Port, file: File) -> Flows {
    let owner = Owner::of(&tap.netns, file)?;
    let expected = Expected::at_device(Cause::TapQueueFull, tap).owned_by(&owner);
    let send = datagrams(&client.netns, tap.at(SERVICE), 500, 200)?;
    Ok(vec![Flow::new(expected, send, queue_of(owner))])
}
