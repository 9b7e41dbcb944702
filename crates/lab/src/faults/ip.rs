//! Loss in routing, reassembly and neighbour resolution.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use dropsleuth_core::report::Cause;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};

use super::Flows;
use crate::flow::{Flow, SERVICE, datagrams_through, nobody, receiver};
use crate::site::{Route, Site};
use crate::{Expected, Family, Link, Netns, craft, traffic, wait_until};

pub fn too_big(site: &mut Site, family: Family) -> Flows {
    let route = site.route(family)?;
    let narrow = &route.router_out;
    narrow.netns.ip(&format!("link set dev {} mtu 1300", narrow.device))?;
    let expected = Expected::behind(Cause::MTU_EXCEEDED, narrow).or_at(&route.router_in);
    // As if the router's ICMP were filtered: the sender keeps its size, and keeps DF set.
    routed(expected, &route, 120, 1400, |socket| match family {
        Family::V4 => sockopt::set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::PROBE),
        Family::V6 => sockopt::set_ipv6_mtu_discover(socket, Ipv6PathMtuDiscovery::PROBE),
    })
}

pub fn ttl(site: &mut Site, family: Family) -> Flows {
    let route = site.route(family)?;
    let expected = Expected::behind(Cause::TTL_EXCEEDED, &route.router_in);
    routed(expected, &route, 90, 100, |socket| match family {
        Family::V4 => sockopt::set_ip_ttl(socket, 1),
        Family::V6 => sockopt::set_ipv6_unicast_hops(socket, Some(1)),
    })
}

pub fn no_route(site: &mut Site, family: Family) -> Flows {
    let route = site.route(family)?;
    let exit = &route.router_out;
    let version = if family == Family::V6 { "-6" } else { "-4" };
    exit.netns.run(&format!("ip {version} route flush dev {}", exit.device))?;
    routed(Expected::behind(Cause::NO_ROUTE, &route.router_in), &route, 80, 100, |_| Ok(()))
}

fn routed(
    expected: Expected,
    Route { client, server, .. }: &Route,
    count: u64,
    size: usize,
    prepare: impl Fn(&UdpSocket) -> rustix::io::Result<()>,
) -> Flows {
    let socket = traffic::udp_sender(&client.netns, server.at(SERVICE))?;
    prepare(&socket)?;
    let send = datagrams_through(&client.netns, socket, server.at(SERVICE), count, size);
    Ok(vec![Flow::new(expected, send, receiver(server)?)])
}

/// Packets come in by one link, while the way back to their source is another.
pub fn rp_filter(site: &mut Site) -> Flows {
    let (Link { near, far }, way_back) = (site.link(Family::V4)?, site.link(Family::V4)?);
    far.netns.sysctl(&format!("net.ipv4.conf.{}.rp_filter", far.device), 1)?;
    let socket = near.netns.enter(|| Ok(UdpSocket::bind(way_back.near.at(0))?))?;
    let send = datagrams_through(&near.netns, socket, far.at(SERVICE), 170, 100);
    Ok(vec![Flow::new(Expected::behind(Cause::RP_FILTER, &far), send, receiver(&far)?)])
}

/// One fragment of each datagram, so that fragments and datagrams lost are the same number.
pub fn lone_fragments(site: &mut Site) -> Flows {
    let Link { near, far } = site.link(Family::V4)?;
    let server = far.netns.clone();
    server.sysctl("net.ipv4.ipfrag_time", 1)?;
    let whole = craft::udp(near.at(SERVICE), far.at(SERVICE), &[0; 2000]);
    let mut fragments =
        craft::packets(&near, &far, 50, move |id| craft::first_fragment(&whole, id, 1200))?;
    let send = Box::new(move || {
        let sent = fragments()?;
        wait_until("the fragments time out", || {
            Ok(server.read("/proc/thread-self/net/sockstat")?.contains("FRAG: inuse 0 memory 0"))
        })?;
        Ok(sent)
    });
    Ok(vec![Flow::new(Expected::behind(Cause::IP_REASSEMBLY_FAILURE, &far), send, receiver(&far)?)])
}

/// Some datagrams overflow the queue that waits for an answer; the rest go when none comes.
pub fn silent_neighbour(site: &mut Site, family: Family) -> Flows {
    const COUNT: u64 = 180;
    let Link { near, far } = site.link(family)?;
    let protocol = if family == Family::V6 { "ipv6" } else { "ipv4" };
    let settings = format!("net.{protocol}.neigh.{}", near.device);
    near.netns.sysctl(&format!("{settings}.retrans_time_ms"), 100)?;
    near.netns.sysctl(&format!("{settings}.unres_qlen_bytes"), 30_000)?;
    let absent = SocketAddr::new(family.address(far.subnet(), 99), SERVICE);
    let (client, socket) = (near.netns.clone(), traffic::udp_sender(&near.netns, absent)?);
    let send = Box::new(move || {
        traffic::send_udp_with(&client, &socket, absent, COUNT, 100)?;
        wait_until("the neighbour is given up", || has_nothing_in_flight(&client, &socket))?;
        Ok(COUNT)
    });
    let expected = Expected::behind(Cause::NEIGHBOUR_UNRESOLVED, &near).needs_tracing();
    Ok(vec![Flow::new(expected, send, nobody())])
}

/// Whether the kernel has let go of all that this socket sent.
fn has_nothing_in_flight(netns: &Netns, socket: &UdpSocket) -> Result<bool> {
    const QUEUES: usize = 4;
    const INODE: usize = 9;
    let table = if socket.local_addr()?.is_ipv6() { "udp6" } else { "udp" };
    let table = netns.read(format!("/proc/thread-self/net/{table}"))?;
    let inode = rustix::fs::fstat(socket).context("cannot identify a socket")?.st_ino.to_string();
    Ok(table.lines().any(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        columns.get(INODE) == Some(&&*inode) && columns[QUEUES].starts_with("00000000:")
    }))
}
