//! Sending and counting packets, with no reliance on timing.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::Netns;
use crate::wait::{PATIENCE, unless_stopped};

/// Far below the 1,000 that a CPU's backlog holds, even with many labs at work.
const PACKETS_IN_FLIGHT: u64 = 32;
/// The most times that a lab packet and its answer pass through a backlog queue.
const MOST_HOPS: usize = 6;
const ROOMY_BUFFER: usize = 16 << 20;

/// Calls `send` `count` times inside `netns`, and returns once the kernel has delivered, queued
/// or dropped all that was sent. The namespace's loopback device must work.
pub fn burst(
    netns: &Netns,
    count: u64,
    mut send: impl FnMut(u64) -> Result<()> + Send,
) -> Result<()> {
    netns.enter(|| {
        let barrier = Barrier::on_this_cpu()?;
        for index in 0..count {
            send(index)?;
            if (index + 1) % PACKETS_IN_FLIGHT == 0 || index + 1 == count {
                barrier.pass()?;
            }
        }
        Ok(())
    })
}

/// veth and loopback hand packets to the sending CPU's backlog, which is first in, first out and
/// shared by all namespaces. So when a loopback datagram arrives, all that this CPU sent before it
/// has gone one hop further.
pub struct Barrier(UdpSocket);

impl Barrier {
    /// Pins the calling thread to its CPU.
    pub fn on_this_cpu() -> Result<Self> {
        let mut only = CpuSet::new();
        only.set(sched_getcpu());
        sched_setaffinity(None, &only)?;
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(socket))
    }

    pub fn pass(&self) -> Result<()> {
        for _ in 0..MOST_HOPS {
            self.0.send(&[0])?;
            rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut [0]))
                .context("a loopback datagram did not arrive")?;
        }
        unless_stopped()
    }
}

/// An unconnected socket for sending to `to`, so that ICMP errors do not fail later sends.
pub fn udp_sender(netns: &Netns, to: SocketAddr) -> Result<UdpSocket> {
    let any: SocketAddr = if to.is_ipv6() {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    };
    let socket = netns.enter(|| Ok(UdpSocket::bind(any)?))?;
    // Datagrams that wait in a qdisc or for a neighbour are charged to their sender.
    sockopt::set_socket_send_buffer_size_force(&socket, ROOMY_BUFFER)?;
    Ok(socket)
}

/// Sends `count` datagrams of `size` bytes, as a [`burst`].
pub fn send_udp(netns: &Netns, to: SocketAddr, count: u64, size: usize) -> Result<()> {
    send_udp_with(netns, &udp_sender(netns, to)?, to, count, size)
}

/// [`send_udp`] through a socket with options of its own.
pub fn send_udp_with(
    netns: &Netns,
    socket: &UdpSocket,
    to: SocketAddr,
    count: u64,
    size: usize,
) -> Result<()> {
    let payload = vec![0x5a; size];
    burst(netns, count, |_| {
        socket.send_to(&payload, to).map(drop).with_context(|| format!("cannot send to {to}"))
    })
}

/// A receiver with room for many thousands of datagrams.
pub fn listen_udp(netns: &Netns, at: SocketAddr) -> Result<UdpSocket> {
    let socket = bind_udp(netns, at)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, ROOMY_BUFFER)?;
    Ok(socket)
}

/// A receiver that asks for `bytes` of buffer as applications do, so that `rmem_max` applies.
pub fn listen_udp_with_buffer(netns: &Netns, at: SocketAddr, bytes: usize) -> Result<UdpSocket> {
    let socket = bind_udp(netns, at)?;
    sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
    Ok(socket)
}

fn bind_udp(netns: &Netns, at: SocketAddr) -> Result<UdpSocket> {
    netns.enter(|| UdpSocket::bind(at).with_context(|| format!("cannot bind {at}")))
}

/// Reads a datagram socket or a tap until it is empty, and counts the packets.
pub fn drain(queue: impl AsFd) -> Result<u64> {
    rustix::io::ioctl_fionbio(&queue, true)?;
    let mut buffer = vec![0; 1 << 16];
    let mut packets = 0;
    loop {
        match rustix::io::read(&queue, &mut buffer[..]) {
            Ok(_) => packets += 1,
            Err(Errno::AGAIN) => return Ok(packets),
            Err(error) => return Err(error).context("cannot read what was received"),
        }
    }
}
