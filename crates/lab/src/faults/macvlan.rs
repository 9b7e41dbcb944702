//! The queue in which multicast waits for the macvlans of a device.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig;

use super::Flows;
use crate::flow::{Flow, SERVICE};
use crate::site::Site;
use crate::{Expected, Link, traffic, wait_until};

/// The pieces of one segmented send arrive faster than the kernel's worker can wake up.
pub fn broadcast_queue(site: &mut Site) -> Flows {
    const BURSTS: u64 = 10;
    const BURST: u64 = 60;
    const SIZE: u16 = 100;
    /// Every host is a member, so no report has to be sent.
    const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
    let subnet = site.subnet();
    let client = site.port("client", "out", subnet, 1)?;
    let Link { near, far } = Link::bare(client, site.port("server", "in", subnet, 254)?)?;
    let member = site.port("guest", "macvlan", subnet, 2)?;
    far.netns.ip(&format!(
        "link add link {} name {} netns {} type macvlan mode bridge bcqueuelen 2",
        far.device,
        member.device,
        member.netns.name(),
    ))?;
    member.netns.ip(&format!("link set dev {} up", member.device))?;
    member.configure(&[])?;
    near.configure(&[])?;
    near.netns.ip(&format!(
        "link set dev {0} gso_max_segs 1\nroute add {ALL_HOSTS} dev {0}",
        near.device
    ))?;
    let group = SocketAddr::from((ALL_HOSTS, SERVICE));
    let listener = traffic::listen_udp(&member.netns, group)?;
    let socket = traffic::udp_sender(&near.netns, group)?;
    socket.set_multicast_loop_v4(false)?;
    rig::set_udp_segment(&socket, SIZE)?;

    let expected = Expected::at_device(Cause::OTHER_KERNEL_DROP, &far).saying("macvlans");
    let received = Arc::new(AtomicU64::new(0));
    let tally = received.clone();
    let send = Box::new(move || {
        let dropped_before = far.counter("rx_dropped")?;
        let bytes = BURST as usize * usize::from(SIZE);
        for _ in 0..BURSTS {
            traffic::send_udp_with(&near.netns, &socket, group, 1, bytes)?;
        }
        wait_until("the kernel's worker has emptied the queue", || {
            tally.fetch_add(traffic::drain(&listener)?, Ordering::Relaxed);
            let dropped = far.counter("rx_dropped")? - dropped_before;
            Ok(tally.load(Ordering::Relaxed) + dropped >= BURSTS * BURST)
        })?;
        Ok(BURSTS * BURST)
    });
    Ok(vec![Flow::new(expected, send, Box::new(move || Ok(received.swap(0, Ordering::Relaxed))))])
}
