//! Drops seen at the kernel's `kfree_skb` tracepoint.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{CpuSet, NetnsId, Origin, Socket};

/// How drops were traced.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tracing {
    /// `tp_btf` or `raw_tp`.
    pub attachment: String,
    /// Whether this kernel gives drop reasons at all.
    pub reasons: bool,
}

/// What the kernel tallies drops by.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct DropSite {
    /// Without its `SKB_DROP_REASON_` prefix. Unset for `NOT_SPECIFIED` and on old kernels.
    pub reason: Option<String>,
    /// Without compiler suffixes such as `.isra.0`. Empty when it is not known.
    pub function: String,
    pub netns: Option<NetnsId>,
    pub ifindex: Option<u32>,
    /// The inode of the receiving socket.
    pub socket: Option<u64>,
    /// The destination port, only for UDP and TCP packets dropped at a socket, for want of one,
    /// or by the firewall on their way to a service.
    pub port: Option<u16>,
    /// Zero for buffers that are no network packets (netlink, Unix sockets).
    pub ethertype: u16,
    pub ip_protocol: Option<u8>,
    pub audience: Audience,
    /// The tally map was full: only the reason, function and namespace may be known.
    pub overflow: bool,
    /// The ring of the tun, tap or macvtap that the packet was meant for, where it could be read.
    pub ring: Option<RingFill>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RingFill {
    Full,
    /// At least half of it was free.
    HadRoom,
}

/// How the drops at a tap's ring were spread.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RingDrops {
    /// The CPUs that brought the packets.
    pub cpus: CpuSet,
    /// Runs of drops without a pause.
    pub runs: u64,
    /// In events; it stops at 65,535 for each CPU.
    pub longest_run: u64,
}

impl RingDrops {
    pub fn add(&mut self, other: &Self) {
        self.cpus.0.extend(&other.cpus.0);
        self.runs = self.runs.saturating_add(other.runs);
        self.longest_run = self.longest_run.max(other.longest_run);
    }
}

/// A tap's ring at the moment of a drop.
#[skip_serializing_none]
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RingSample {
    pub queue: u32,
    pub queues: u32,
    pub size: u32,
    pub used: u32,
    /// The CPU that brought the newest packet in it.
    pub fed_by_cpu: Option<u32>,
}

/// Whom a frame was addressed to.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Audience {
    #[default]
    Unicast,
    /// Multicast or broadcast, received or sent.
    Group,
    /// Unicast to a link-layer address that is not the receiving device's.
    OtherHost,
}

/// The exact number of drops at one site between two snapshots.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub site: DropSite,
    /// Buffers freed.
    pub events: u64,
    /// Wire packets: a merged buffer counts as its segments.
    pub packets: u64,
    /// Of `events`, those that happened while the snapshot's counters were being read.
    pub while_reading: u64,
    /// In a tally that sums several intervals, the most packets in one of them.
    pub largest_burst: Option<u64>,
    /// The device's name at the time, in case no snapshot saw it.
    pub device: Option<String>,
    /// The first line of a pasted trace that shows the site.
    pub origin: Option<Origin>,
    /// A few of the dropped packets.
    pub examples: Vec<Example>,
    pub ring: Option<RingDrops>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Example {
    pub flow: Option<Flow>,
    /// Bytes from the network header on.
    pub length: u32,
    /// The memory that the packet is charged as.
    pub true_size: u32,
    pub ttl: Option<u8>,
    pub tcp_flags: Option<u8>,
    /// The receiving socket at the moment of the drop.
    pub socket: Option<Socket>,
    /// Whether the application chose the buffer size (`SO_RCVBUF`).
    pub buffer_chosen: Option<bool>,
    pub ring: Option<RingSample>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Flow {
    pub ip_protocol: u8,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Source and destination port.
    pub ports: Option<(u16, u16)>,
}

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_ARP: u16 = 0x0806;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const IP_PROTOCOL_ICMP: u8 = 1;
pub const IP_PROTOCOL_TCP: u8 = 6;
pub const IP_PROTOCOL_UDP: u8 = 17;
pub const IP_PROTOCOL_ICMPV6: u8 = 58;

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip_protocol {
            IP_PROTOCOL_ICMP | IP_PROTOCOL_ICMPV6 => f.write_str("icmp")?,
            IP_PROTOCOL_TCP => f.write_str("tcp")?,
            IP_PROTOCOL_UDP => f.write_str("udp")?,
            other => write!(f, "protocol {other}")?,
        }
        match self.ports {
            Some((from, to)) => write!(
                f,
                " {} > {}",
                SocketAddr::new(self.source, from),
                SocketAddr::new(self.destination, to)
            ),
            None => write!(f, " {} > {}", self.source, self.destination),
        }
    }
}
