//! The causes of loss, under the names that scripts rely on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! causes {
    ($($variant:ident = $name:literal, $title:literal;)*) => {
        /// Why packets were lost, in the order of a packet's way from the wire to the socket.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Cause {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Cause {
            pub const ALL: &[Cause] = &[$(Cause::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Cause::$variant => $name,)* }
            }

            /// A few words for a heading.
            pub fn title(self) -> &'static str {
                match self { $(Cause::$variant => $title,)* }
            }
        }
    };
}

causes! {
    PhysicalLinkErrors = "physical-link-errors", "damaged frames on the link";
    NicRingOverflow = "nic-ring-overflow", "NIC receive ring overflow";
    BondLacpDown = "bond-lacp-down", "bond port without LACP";
    CloudAllowanceExceeded = "cloud-allowance-exceeded", "cloud allowance exceeded";
    SoftnetBacklogFull = "softnet-backlog-full", "CPU backlog queue full";
    QdiscDrop = "qdisc-drop", "dropped by a qdisc";
    BpfProgramDrop = "bpf-program-drop", "dropped by an XDP or tc program";
    TapQueueFull = "tap-queue-full", "tap queue full";
    TapPhantomFull = "tap-phantom-full", "tap dropped with room in its ring";
    BridgeDrop = "bridge-drop", "dropped by a bridge";
    OvsUpcallLost = "ovs-upcall-lost", "Open vSwitch upcalls lost";
    OvsFlowDrop = "ovs-flow-drop", "dropped by an Open vSwitch flow";
    TunnelGroMerge = "tunnel-gro-merge", "tunnel packets merged by GRO";
    TunnelChecksumOffload = "tunnel-checksum-offload", "bad checksum on tunnel packets";
    MtuExceeded = "mtu-exceeded", "packet larger than the MTU";
    NoRoute = "no-route", "no route";
    TtlExceeded = "ttl-exceeded", "TTL expired";
    RpFilter = "rp-filter", "reverse-path filter";
    BadChecksum = "bad-checksum", "bad checksum";
    IpReassemblyFailure = "ip-reassembly-failure", "fragments not reassembled";
    NeighbourUnresolved = "neighbour-unresolved", "neighbour does not answer";
    NeighbourTableOverflow = "neighbour-table-overflow", "neighbour table full";
    FirewallDrop = "firewall-drop", "dropped by the firewall";
    ConntrackTableFull = "conntrack-table-full", "conntrack table full";
    ConntrackInsertRace = "conntrack-insert-race", "conntrack insert failed";
    NatPortExhaustion = "nat-port-exhaustion", "NAT out of ports";
    UdpRcvbufOverflow = "udp-rcvbuf-overflow", "UDP receive buffer full";
    UdpNoListener = "udp-no-listener", "no UDP listener";
    TcpRcvbufOverflow = "tcp-rcvbuf-overflow", "TCP receive buffer full";
    ListenQueueOverflow = "listen-queue-overflow", "listen queue full";
    TcpMemoryPressure = "tcp-memory-pressure", "TCP out of memory";
    PathLoss = "path-loss", "lost on the path";
    OtherKernelDrop = "other-kernel-drop", "other kernel drop";
    UnexplainedDrop = "unexplained-drop", "unexplained drop";
    UnhandledProtocol = "unhandled-protocol", "frames of an unused protocol";
    InactiveBondSlave = "inactive-bond-slave", "frames on a standby bond port";
    FecCorrectedBits = "fec-corrected-bits", "bit errors repaired by FEC";
    ConntrackEviction = "conntrack-eviction", "idle conntrack entries evicted";
    UnusedPort = "unused-port", "frames at an unused port";
}

impl Cause {
    /// Whether an operator may well want these drops. They rank below all other loss.
    pub fn may_be_intended(self) -> bool {
        matches!(self, Cause::FirewallDrop | Cause::UdpNoListener | Cause::OvsFlowDrop)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "unknown cause {given:?}; the closest is {closest}, and `dropsleuth explain` lists them all"
)]
pub struct UnknownCause {
    given: String,
    closest: Cause,
}

impl FromStr for Cause {
    type Err = UnknownCause;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let wanted = text.trim().to_lowercase().replace('_', "-").replace("neighbor", "neighbour");
        let likeness = |cause: &Cause| strsim::sorensen_dice(cause.name(), &wanted);
        Cause::ALL.iter().copied().find(|cause| cause.name() == wanted).ok_or_else(|| {
            let closest =
                Cause::ALL.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            UnknownCause {
                given: text.to_owned(),
                closest: closest.unwrap_or(Cause::UnexplainedDrop),
            }
        })
    }
}
