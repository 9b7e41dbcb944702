//! Faults that need a host-wide setting or module, and so a machine that is thrown away after.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig;
use rustix::net::sockopt;

use super::Flows;
use super::tcp::{self, Peer};
use crate::flow::{Flow, SERVICE};
use crate::host::HostSetting;
use crate::site::Site;
use crate::{Expected, Family, Link, traffic, wait_until};

/// The pieces of one segmented send all reach the backlog before the CPU can take any from it.
pub fn softnet_backlog(site: &mut Site) -> Flows {
    const BURSTS: u64 = 10;
    const BURST: u64 = 40;
    const SIZE: u16 = 100;
    let Link { near, far } = site.link(Family::V4)?;
    near.netns.ip(&format!("link set dev {} gso_max_segs 1", near.device))?;
    let socket = traffic::udp_sender(&near.netns, far.at(SERVICE))?;
    rig::set_udp_segment(&socket, SIZE)?;
    site.keep(HostSetting::change("net.core.netdev_max_backlog", 10)?);
    let listener = Arc::new(traffic::listen_udp(&far.netns, far.at(SERVICE))?);
    let received = Arc::new(AtomicU64::new(0));
    let (reader, tally) = (listener.clone(), received.clone());
    let send = Box::new(move || {
        for _ in 0..BURSTS {
            traffic::burst(&near.netns, 1, |_| {
                socket.send_to(&[0; BURST as usize * SIZE as usize], far.at(SERVICE))?;
                // Until then the backlog is full, and would drop the burst's own end marker.
                wait_until("the backlog is served", || {
                    let arrived = traffic::drain(&reader)?;
                    tally.fetch_add(arrived, Ordering::Relaxed);
                    Ok(arrived > 0)
                })
            })?;
            tally.fetch_add(traffic::drain(&reader)?, Ordering::Relaxed);
        }
        Ok(BURSTS * BURST)
    });
    let receive =
        Box::new(move || Ok(received.swap(0, Ordering::Relaxed) + traffic::drain(&listener)?));
    Ok(vec![Flow::new(Expected::on_host(Cause::SOFTNET_BACKLOG_FULL), send, receive)])
}

/// One datagram to each of many addresses, all of which the server answers for.
pub fn neighbour_table(site: &mut Site) -> Flows {
    const NEIGHBOURS: u64 = 150;
    let Link { near, far } = site.link(Family::V4)?;
    // On older kernels loopback needs an entry too, and would not get one.
    near.netns.ip(&format!(
        "route add 10.78.0.0/24 dev {}
         neigh replace 127.0.0.1 dev lo lladdr 00:00:00:00:00:00 nud permanent",
        near.device
    ))?;
    far.netns.ip("route add local 10.78.0.0/24 dev lo")?;
    for (threshold, entries) in [(1, 8), (2, 16), (3, 32)] {
        let key = format!("net.ipv4.neigh.default.gc_thresh{threshold}");
        site.keep(HostSetting::change(&key, entries)?);
    }
    let listener = traffic::listen_udp(&far.netns, (Ipv4Addr::UNSPECIFIED, SERVICE).into())?;
    let socket = traffic::udp_sender(&near.netns, far.at(SERVICE))?;
    let client = near.netns.clone();
    let send = Box::new(move || {
        traffic::burst(&client, NEIGHBOURS, |index| {
            // Some kernels tell the sender of this drop, and some do not.
            let _ = socket.send_to(&[0; 100], (Ipv4Addr::new(10, 78, 0, 1 + index as u8), SERVICE));
            Ok(())
        })?;
        Ok(NEIGHBOURS)
    });
    let expected = Expected::on_host(Cause::NEIGHBOUR_TABLE_OVERFLOW);
    Ok(vec![Flow::new(expected, send, Box::new(move || traffic::drain(&listener)))])
}

pub fn tcp_memory(site: &mut Site) -> Flows {
    let (peer, stream) = Peer::connect(site)?;
    // Elsewhere, so that its stalled connection is no part of what is diagnosed.
    let elsewhere = crate::Netns::new("hog")?;
    let listener = tcp::listen(&elsewhere, (Ipv4Addr::LOCALHOST, SERVICE).into())?;
    let mut hog = elsewhere.enter(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
    sockopt::set_socket_send_buffer_size_force(&hog, 16 << 20)?;
    hog.set_nonblocking(true)?;
    hog.write_all(&vec![0; 8 << 20])?;
    // Closing then frees the memory at once, and leaves no orphan behind.
    sockopt::set_socket_linger(&hog, Some(std::time::Duration::ZERO))?;
    site.keep(HostSetting::change("net.ipv4.tcp_mem", "64 128 256")?);
    site.keep((hog, listener, elsewhere));
    let flow = peer.flood(site, stream, Cause::TCP_MEMORY_PRESSURE)?;
    // The limit is the host's, so naming the socket that ran into it is optional.
    Ok(vec![Flow { expected: Some(Expected::on_host(Cause::TCP_MEMORY_PRESSURE)), ..flow }])
}
