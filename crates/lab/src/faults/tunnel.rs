//! A Geneve tunnel across a router that merges what it forwards.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dropsleuth_core::report::Cause;

use super::{Flows, tcp};
use crate::flow::{Flow, SERVICE};
use crate::site::Site;
use crate::wait::PATIENCE;
use crate::{Expected, Family, traffic, wait_until};

const BYTES: usize = 40_000;

/// Only a real sender's bursts get merged. It repeats what is lost, so the truth is counted in
/// packets: those that left the client, and those that came out of the server's tunnel.
pub fn gro_merge(site: &mut Site) -> Flows {
    let route = site.route(Family::V4)?;
    for port in [&route.client, &route.router_in, &route.router_out, &route.server] {
        // As on a wire: each packet leaves on its own, with its checksums filled in.
        let gro = if port.device == route.router_in.device { "on" } else { "off" };
        port.netns.run(&format!("ethtool -K {} tx off rx off tso off gro {gro}", port.device))?;
    }
    let subnet = site.subnet();
    let near = site.port("client", "geneve", subnet, 1)?;
    let far = site.port("server", "geneve", subnet, 2)?;
    // It carries nothing. Its socket is what makes the router's GRO look inside Geneve.
    let idle = site.port("router", "geneve", subnet, 3)?;
    for (end, remote) in [(&near, &route.server), (&far, &route.client), (&idle, &route.server)] {
        end.netns.ip(&format!(
            "link add {} address {} up type geneve id 42 remote {} udpcsum",
            end.device,
            end.mac_text(),
            remote.address
        ))?;
    }
    near.configure(&[&far])?;
    far.configure(&[&near])?;

    let expected = Expected::behind(Cause::TUNNEL_GRO_MERGE, &route.server).unless_fixed();
    let listener = tcp::listen(&far.netns, far.at(SERVICE))?;
    let received = Arc::new(AtomicU64::new(0));
    let tally = received.clone();
    let (mut open, mut before) = (Vec::new(), (0, 0));
    let send = Box::new(move || {
        let to = far.at(SERVICE);
        let mut client = near.netns.enter(|| Ok(TcpStream::connect_timeout(&to, PATIENCE)?))?;
        let mut server = listener.accept()?.0;
        for stream in [&client, &server] {
            stream.set_read_timeout(Some(PATIENCE))?;
        }
        rustix::net::sockopt::set_socket_send_buffer_size_force(&client, 4 * BYTES)?;
        client.write_all(&[0x5a; BYTES])?;
        server.read_exact(&mut [0; BYTES])?;
        // The answer acknowledges everything, so no burst follows it.
        server.write_all(&[0])?;
        client.read_exact(&mut [0])?;
        open.extend([client, server]);
        let mut counts = (0, 0);
        wait_until("the tunnel is quiet", || {
            traffic::burst(&near.netns, 1, |_| Ok(()))?;
            let now = (route.client.counter("tx_packets")?, far.counter("rx_packets")?);
            Ok(std::mem::replace(&mut counts, now) == now)
        })?;
        let before = std::mem::replace(&mut before, counts);
        tally.store(counts.1 - before.1, Ordering::Relaxed);
        Ok(counts.0 - before.0)
    });
    Ok(vec![Flow::new(expected, send, Box::new(move || Ok(received.load(Ordering::Relaxed))))])
}
