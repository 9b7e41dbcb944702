//! IPv4 packets that no socket would send: damaged, incomplete or never repeated.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use dropsleuth_linux::rig;

use crate::flow::End;
use crate::{Port, traffic};

pub(crate) const ETHERTYPE_IPV4: u16 = 0x0800;
pub(crate) const IP_HEADER: usize = 20;
pub(crate) const IP_CHECKSUM_AT: usize = 10;
pub(crate) const UDP_CHECKSUM_AT: usize = IP_HEADER + 6;
pub(crate) const TCP_CHECKSUM_AT: usize = IP_HEADER + 16;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const ACK: u8 = 0x10;
const TCP: u8 = 6;
const UDP: u8 = 17;
const MORE_FRAGMENTS: u16 = 0x2000;

/// Sends `count` frames out of `from`, each made from its index.
pub(crate) fn frames(
    from: &Port,
    count: u64,
    frame: impl Fn(u16) -> Vec<u8> + Send + Sync + 'static,
) -> Result<End> {
    let netns = from.netns.clone();
    let socket = netns.enter(|| Ok(rig::frame_sender(&from.device)?))?;
    Ok(Box::new(move || {
        traffic::burst(&netns, count, |index| {
            rustix::io::write(&socket, &frame(index as u16))?;
            Ok(())
        })?;
        Ok(count)
    }))
}

/// [`frames`] that carry IPv4 packets to the neighbour `to`.
pub(crate) fn packets(
    from: &Port,
    to: &Port,
    count: u64,
    packet: impl Fn(u16) -> Vec<u8> + Send + Sync + 'static,
) -> Result<End> {
    let (source, destination) = (from.mac, to.mac);
    frames(from, count, move |index| ethernet(source, destination, ETHERTYPE_IPV4, &packet(index)))
}

pub(crate) fn ethernet(from: [u8; 6], to: [u8; 6], ethertype: u16, payload: &[u8]) -> Vec<u8> {
    [&to[..], &from, &ethertype.to_be_bytes(), payload].concat()
}

pub(crate) fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let length = (8 + payload.len() as u16).to_be_bytes();
    transport(from, to, UDP, UDP_CHECKSUM_AT, &[&length[..], &[0, 0], payload].concat())
}

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub flags: u8,
    pub sequence: u32,
    pub acknowledged: u32,
}

impl Segment {
    pub const OPENING: Self = Self { flags: SYN, sequence: 0, acknowledged: 0 };
}

pub(crate) fn tcp(from: SocketAddr, to: SocketAddr, segment: Segment, payload: &[u8]) -> Vec<u8> {
    tcp_with_options(from, to, segment, &[], payload)
}

/// The timestamp option, padded to whole words.
pub(crate) fn timestamp(value: u32) -> Vec<u8> {
    [[1, 1, 8, 10], value.to_be_bytes(), [0; 4]].concat()
}

pub(crate) fn tcp_with_options(
    from: SocketAddr,
    to: SocketAddr,
    segment: Segment,
    options: &[u8],
    payload: &[u8],
) -> Vec<u8> {
    let words = 5 + options.len() as u8 / 4;
    let after_ports = [
        &segment.sequence.to_be_bytes()[..],
        &segment.acknowledged.to_be_bytes(),
        &[words << 4, segment.flags],
        &u16::MAX.to_be_bytes(),
        &[0; 4],
        options,
        payload,
    ];
    transport(from, to, TCP, TCP_CHECKSUM_AT, &after_ports.concat())
}

/// The first `bytes` of a packet's payload as a fragment; `bytes` is a multiple of 8.
pub(crate) fn first_fragment(packet: &[u8], id: u16, bytes: usize) -> Vec<u8> {
    let mut fragment = packet[..IP_HEADER + bytes].to_vec();
    put(&mut fragment, 4, id);
    put(&mut fragment, 6, MORE_FRAGMENTS);
    seal(fragment)
}

/// Makes the checksum at `offset` wrong, and never zero, which to UDP would mean "none".
pub(crate) fn spoil(mut packet: Vec<u8>, offset: usize) -> Vec<u8> {
    let right = u16::from_be_bytes([packet[offset], packet[offset + 1]]);
    put(&mut packet, offset, if right == 0x0bad { 0xbad0 } else { 0x0bad });
    packet
}

fn transport(
    from: SocketAddr,
    to: SocketAddr,
    protocol: u8,
    checksum_at: usize,
    after_ports: &[u8],
) -> Vec<u8> {
    let addresses = [octets(from), octets(to)].concat();
    let body = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), after_ports].concat();
    let pseudo_header =
        [&addresses[..], &[0, protocol], &(body.len() as u16).to_be_bytes()].concat();
    let sum = checksum(&[&pseudo_header[..], &body].concat());
    let mut packet =
        [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0], &addresses[..], &body].concat();
    put(&mut packet, checksum_at, if sum == 0 { u16::MAX } else { sum });
    seal(packet)
}

/// Fills in the IP header's length and checksum.
fn seal(mut packet: Vec<u8>) -> Vec<u8> {
    let length = packet.len() as u16;
    put(&mut packet, 2, length);
    put(&mut packet, IP_CHECKSUM_AT, 0);
    let sum = checksum(&packet[..IP_HEADER]);
    put(&mut packet, IP_CHECKSUM_AT, sum);
    packet
}

fn octets(address: SocketAddr) -> [u8; 4] {
    match address.ip() {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(_) => unreachable!("the lab crafts packets only on its IPv4 links"),
    }
}

fn put(packet: &mut [u8], offset: usize, value: u16) {
    packet[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}

fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u32 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}
