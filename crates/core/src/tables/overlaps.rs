//! Which counters move for the same lost packet.

use crate::ledger::Counter::{self, Link, Protocol};
use crate::model::Device;
use crate::report::Cause;

/// Where, seen from the place of a loss, an overlapping counter lives.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reach {
    /// The same device; any in the namespace if the loss has none.
    Here,
    /// The other end of a veth.
    Peer,
    /// Devices that send through another one and count its refusals as their own.
    Stacked,
}

impl Reach {
    pub fn covers(self, device: &Device) -> bool {
        const STACKED: &[&str] = &[
            "bond",
            "geneve",
            "gre",
            "gretap",
            "ip6gre",
            "ip6tnl",
            "ipip",
            "ipvlan",
            "macvlan",
            "macvtap",
            "sit",
            "team",
            "vlan",
            "vxlan",
            "wireguard",
        ];
        match self {
            Reach::Here => true,
            Reach::Peer => device.kind.as_deref() == Some("veth"),
            Reach::Stacked => device.kind.as_deref().is_some_and(|kind| STACKED.contains(&kind)),
        }
    }
}

/// Each lost packet moves at most one of these counters.
#[derive(Debug)]
pub struct Overlap(pub Reach, pub &'static [Counter]);

const OUT_DISCARDS: &[Counter] = &[Protocol("IpOutDiscards"), Protocol("Ip6OutDiscards")];
const SEND_ERRORS: &[Counter] = &[Protocol("UdpSndbufErrors"), Protocol("Udp6SndbufErrors")];

const RX_DROPPED: Overlap = Overlap(Reach::Here, &[Link("rx_dropped")]);
const RX_ERRORS: Overlap = Overlap(Reach::Here, &[Link("rx_errors")]);
const TX_DROPPED: Overlap = Overlap(Reach::Here, &[Link("tx_dropped")]);
const TX_ERRORS: Overlap = Overlap(Reach::Here, &[Link("tx_errors")]);
pub const UDP_IN_ERRORS: Overlap =
    Overlap(Reach::Here, &[Protocol("UdpInErrors"), Protocol("Udp6InErrors")]);
pub const HEADER_ERRORS: Overlap =
    Overlap(Reach::Here, &[Protocol("IpInHdrErrors"), Protocol("Ip6InHdrErrors")]);
const PEER_RX_DROPPED: Overlap = Overlap(Reach::Peer, &[Link("rx_dropped")]);

/// The refusal of a packet travels back up to whoever sent it.
const SENDER: &[Overlap] = &[
    Overlap(Reach::Here, OUT_DISCARDS),
    Overlap(Reach::Here, SEND_ERRORS),
    Overlap(Reach::Stacked, &[Link("tx_dropped"), Link("tx_errors")]),
];

/// The same, for a packet that was refused on the far side of a veth.
const SENDER_ACROSS_VETH: &[Overlap] = &[
    Overlap(Reach::Peer, &[Link("tx_dropped")]),
    Overlap(Reach::Peer, OUT_DISCARDS),
    Overlap(Reach::Peer, SEND_ERRORS),
];

/// What a device may count of a drop whose details are not known.
const DEVICE: &[Overlap] = &[RX_DROPPED, RX_ERRORS, TX_DROPPED, TX_ERRORS, PEER_RX_DROPPED];

/// What a namespace may count of it.
const STACK: &[Overlap] = &[
    UDP_IN_ERRORS,
    HEADER_ERRORS,
    Overlap(Reach::Here, &[Protocol("IpInDiscards")]),
    Overlap(Reach::Here, &[Protocol("TcpExtListenDrops")]),
];

const BY_CAUSE: &[(Cause, &[&[Overlap]])] = &[
    (Cause::PhysicalLinkErrors, &[&[RX_ERRORS, TX_ERRORS]]),
    (Cause::NicRingOverflow, &[&[RX_DROPPED, RX_ERRORS]]),
    (Cause::SoftnetBacklogFull, &[&[RX_DROPPED], SENDER, SENDER_ACROSS_VETH]),
    (Cause::QdiscDrop, &[SENDER]),
    (Cause::BpfProgramDrop, &[&[RX_DROPPED, UDP_IN_ERRORS], SENDER]),
    (Cause::TapQueueFull, &[&[RX_DROPPED, RX_ERRORS, TX_DROPPED, TX_ERRORS], SENDER]),
    (Cause::TapPhantomFull, &[&[RX_DROPPED, RX_ERRORS, TX_DROPPED], SENDER]),
    (Cause::BridgeDrop, &[&[RX_DROPPED, TX_DROPPED]]),
    (Cause::TunnelGroMerge, &[&[UDP_IN_ERRORS]]),
    (Cause::TunnelChecksumOffload, &[&[UDP_IN_ERRORS]]),
    (Cause::MtuExceeded, &[&[TX_DROPPED, PEER_RX_DROPPED], SENDER]),
    (Cause::NeighbourUnresolved, &[SENDER]),
    (Cause::NeighbourTableOverflow, &[SENDER]),
    (Cause::FirewallDrop, &[SENDER]),
    (Cause::ConntrackTableFull, &[SENDER]),
    (Cause::ConntrackInsertRace, &[SENDER]),
    (Cause::NatPortExhaustion, &[SENDER]),
    (Cause::UdpRcvbufOverflow, &[&[UDP_IN_ERRORS]]),
    (Cause::ListenQueueOverflow, &[&[Overlap(Reach::Here, &[Protocol("TcpExtListenDrops")])]]),
    (Cause::OtherKernelDrop, &[DEVICE, STACK, SENDER, SENDER_ACROSS_VETH]),
    (Cause::UnhandledProtocol, &[&[RX_DROPPED]]),
    (Cause::InactiveBondSlave, &[&[RX_DROPPED]]),
];

/// Unexplained counters that explain each other: one on the left stands for those on the right.
const AMONG_UNEXPLAINED: &[(Counter, &[&[Overlap]])] = &[
    (Link("tx_dropped"), &[&[PEER_RX_DROPPED, TX_ERRORS], SENDER]),
    (Link("tx_errors"), &[SENDER]),
    (Link("rx_dropped"), &[&[RX_ERRORS]]),
    (Protocol("UdpSndbufErrors"), &[&[Overlap(Reach::Here, OUT_DISCARDS)]]),
];

/// A bond shows the sum of its ports' counters, plus its own.
pub const SUMMED_BY_BONDS: &[Counter] =
    &[Link("rx_dropped"), Link("rx_errors"), Link("tx_dropped"), Link("tx_errors")];

fn lookup<K: PartialEq>(
    table: &'static [(K, &[&[Overlap]])],
    key: K,
) -> impl Iterator<Item = &'static Overlap> {
    table.iter().filter(move |row| row.0 == key).flat_map(|row| row.1).copied().flatten()
}

pub fn of(cause: Cause) -> impl Iterator<Item = &'static Overlap> {
    lookup(BY_CAUSE, cause)
}

pub fn of_unexplained(counter: Counter) -> impl Iterator<Item = &'static Overlap> {
    lookup(AMONG_UNEXPLAINED, counter)
}
