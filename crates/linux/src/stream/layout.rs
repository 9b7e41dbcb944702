//! The structs shared with `bpf/stream.bpf.c` and its headers.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};
use dropsleuth_core::model::{Audience, DropSite, NetnsId};

use super::{Frame, Queue};

pub const MAX_CHOICES: usize = 8;
pub const MAX_SNAP: u32 = 9216;
pub const STACK_BYTES: u32 = 32 * 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settings {
    pub interval_ns: u64,
    pub burst_ns: u64,
    pub hosts: [[u8; 16]; MAX_CHOICES],
    pub masks: [[u8; 16]; MAX_CHOICES],
    /// In network order, unlike the tunnels' ports.
    pub ports: [u16; MAX_CHOICES],
    pub vxlan_ports: [u16; MAX_CHOICES],
    pub geneve_ports: [u16; MAX_CHOICES],
    pub protocols: [u8; MAX_CHOICES],
    pub host_count: u32,
    pub port_count: u32,
    pub protocol_count: u32,
    pub filter_netns: u32,
    pub filter_devices: u32,
    pub withhold_reasons: u32,
    pub snap_length: u32,
    pub stack_bytes: u32,
    pub full_percent: u32,
    pub padding: u32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Kind {
    pub location: u64,
    pub reason: u32,
    pub netns: u32,
    pub ifindex: u32,
    pub ethertype: u16,
    pub ip_protocol: u8,
    audience: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    pub time: u64,
    pub buffer: u64,
    pub started: u64,
    pub kind: Kind,
    pub device: [u8; 16],
    source: [u8; 16],
    destination: [u8; 16],
    pub cpu: u32,
    length: u32,
    pub segments: u32,
    pub socket: u32,
    pub queued: u32,
    pub limit: u32,
    true_size: u32,
    pub port: u16,
    pub step: u8,
    has_ethernet: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct KindTotal {
    pub drops: u64,
    pub packets: u64,
    paid_until: u64,
    pub function: [u8; 64],
    pub device: [u8; 16],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counters {
    pub has_begun: u64,
    kinds: u64,
    pub unsorted_drops: u64,
    paid_until: u64,
    pub not_followed: u64,
    pub lost_steps: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Crowding {
    pub times: u64,
    pub fullest: Record,
}

impl Kind {
    pub fn netns(&self) -> Option<NetnsId> {
        (self.netns != 0).then_some(self.netns.into())
    }

    pub fn site(&self, reason: Option<String>, function: String) -> DropSite {
        DropSite {
            reason,
            function,
            ethertype: self.ethertype,
            ip_protocol: (self.ip_protocol != 0).then_some(self.ip_protocol),
            audience: match self.audience {
                1 => Audience::Group,
                2 => Audience::OtherHost,
                _ => Audience::Unicast,
            },
            ..DropSite::default()
        }
    }
}

impl Record {
    /// Source and destination of the outermost IP header.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let address = |bytes| Ipv6Addr::from(bytes).to_canonical();
        (self.destination != [0; 16]).then(|| (address(self.source), address(self.destination)))
    }

    /// A packet without an Ethernet header gets one with empty addresses.
    pub fn frame(&self, captured: &[u8]) -> Frame {
        let mut bytes = Vec::new();
        if self.has_ethernet == 0 && self.kind.ethertype != 0 {
            bytes.resize(12, 0);
            bytes.extend(self.kind.ethertype.to_be_bytes());
        }
        let length = self.length.saturating_add(bytes.len() as u32);
        bytes.extend(captured);
        Frame { bytes, length, outer: self.addresses() }
    }

    pub fn queue(&self) -> Option<Queue> {
        let Self { queued, true_size, limit, .. } = *self;
        (limit != 0).then_some(Queue { queued, true_size, limit })
    }
}

/// A C string, unless it is empty.
pub fn text(bytes: &[u8]) -> Option<String> {
    let text = bytes.split(|&byte| byte == 0).next().filter(|text| !text.is_empty())?;
    Some(String::from_utf8_lossy(text).into_owned())
}
