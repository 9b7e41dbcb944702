//! Known bugs of kernels and drivers that lose packets.

use std::ops::Range;

use crate::model::Cause;
use crate::model::Host;
use crate::tables::kernel::{Kernel, Version};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bug {
    MacvtapFullCheck,
    TunnelGroChecksum,
    NatZeroChecksum,
    ConntrackUdpRace,
    ConntrackLongChains,
    UdpGroMergesTunnels,
    Vmxnet3TunnelPorts,
    Vmxnet3LroGsoType,
    VirtioBadGso,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Affected {
    Yes,
    No,
    /// The kernel is not known, or it is a build that may or may not have the fix.
    Unknown,
}

/// What must be there, besides the kernel and the symptom.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    /// The losing device is of this kind.
    Kind(&'static str),
    /// Some device has this driver.
    Driver(&'static str),
    /// One of these offloads is on, on some device.
    Offload(&'static [&'static str]),
    /// A VXLAN or Geneve device is there.
    Tunnel,
    /// This conntrack counter moved.
    Conntrack(&'static str),
    /// The kernel logged this.
    Logged(&'static str),
}

#[derive(Debug)]
pub struct Known {
    pub bug: Bug,
    /// Completes "consistent with ...".
    pub title: &'static str,
    pub symptoms: &'static [Cause],
    pub signs: &'static [Sign],
    pub fix: &'static str,
    pub workaround: &'static str,
    /// The test that would confirm it.
    pub test: &'static str,
    stable: &'static [Range<Version>],
    /// By series; a series that is not listed is judged by its upstream version.
    ubuntu: &'static [((u32, u32), Range<u32>)],
    /// By major release; one that is not listed is not affected.
    enterprise: &'static [(u32, Range<u32>)],
}

const TUNNEL_SYMPTOMS: &[Cause] = &[
    Cause::TUNNEL_GRO_MERGE,
    Cause::TUNNEL_CHECKSUM_OFFLOAD,
    Cause::BAD_CHECKSUM,
    Cause::PATH_LOSS,
];

pub const KNOWN: &[Known] = &[
    Known {
        bug: Bug::MacvtapFullCheck,
        title: "macvtap's lockless ring check, which races with a second producer and drops while the ring has room",
        symptoms: &[Cause::TAP_QUEUE_FULL, Cause::TAP_PHANTOM_FULL],
        signs: &[Sign::Kind("macvtap")],
        fix: "88fae87327a2",
        workaround: "Make the macvtap's queue count a multiple of the NIC's, so that each ring has one producer.",
        test: "Run `dropsleuth diagnose` as root during the loss: it samples the ring at each drop.",
        stable: &[(4, 8, 0)..(4, 16, 0)],
        ubuntu: &[((4, 15), 0..115)],
        enterprise: &[(7, 1160..u32::MAX)],
    },
    Known {
        bug: Bug::TunnelGroChecksum,
        title: "GRO merging forwarded tunnel packets, which are then cut up with a wrong outer checksum",
        symptoms: TUNNEL_SYMPTOMS,
        signs: &[Sign::Tunnel, Sign::Offload(&["rx-gro"])],
        fix: "5ef31ea5d053 (found by reading, not by bisecting)",
        workaround: "Turn GRO off on the links where the forwarding node receives tunnel traffic.",
        test: "Run `dropsleuth capture` before and after the forwarding node.",
        stable: &[(5, 12, 0)..(6, 6, 31), (6, 7, 0)..(6, 8, 10)],
        ubuntu: &[],
        enterprise: &[],
    },
    Known {
        bug: Bug::NatZeroChecksum,
        title: "NAT corrupting the zero checksum of VXLAN packets, which makes connects take 1 s or 63 s",
        symptoms: &[Cause::TUNNEL_CHECKSUM_OFFLOAD],
        signs: &[],
        fix: "ea64d8d6c675",
        workaround: "Turn checksum offload off on the sender's VXLAN device, or keep NAT off the outer packets.",
        test: "Connect to a service address and to its backend directly: only the one through NAT stalls.",
        stable: &[
            (3, 10, 0)..(4, 14, 181),
            (4, 15, 0)..(4, 19, 123),
            (4, 20, 0)..(5, 4, 41),
            (5, 5, 0)..(5, 6, 13),
        ],
        ubuntu: &[],
        enterprise: &[(7, 0..1160)],
    },
    Known {
        bug: Bug::ConntrackUdpRace,
        title: "conntrack's race between parallel UDP packets, which delays DNS by 5 s",
        symptoms: &[Cause::CONNTRACK_INSERT_RACE],
        signs: &[],
        fix: "ed07d9a021df and 6a757c07e51f",
        workaround: "Add `options single-request-reopen` to resolv.conf, or run a DNS cache on the node.",
        test: "Send parallel A and AAAA queries from one socket: `insert_failed` increases with each slow lookup.",
        stable: &[(3, 0, 0)..(5, 7, 0)],
        ubuntu: &[],
        enterprise: &[(7, 0..u32::MAX)],
    },
    Known {
        bug: Bug::ConntrackLongChains,
        title: "conntrack refusing inserts on hash chains of ordinary length",
        symptoms: &[Cause::CONNTRACK_INSERT_RACE],
        signs: &[Sign::Conntrack("chaintoolong")],
        fix: "c77737b736ce",
        workaround: "Raise net.netfilter.nf_conntrack_buckets to nf_conntrack_max.",
        test: "After that, `chaintoolong` in `conntrack -S` stops rising.",
        stable: &[(5, 15, 0)..(5, 15, 103), (5, 16, 0)..(6, 1, 20)],
        ubuntu: &[((5, 15), 0..72)],
        enterprise: &[],
    },
    Known {
        bug: Bug::UdpGroMergesTunnels,
        title: "UDP GRO merging tunnel packets as if they were plain datagrams",
        symptoms: TUNNEL_SYMPTOMS,
        signs: &[Sign::Tunnel, Sign::Offload(&["rx-gro-list", "rx-udp-gro-forwarding"])],
        fix: "18f25dc39990",
        workaround: "Turn rx-gro-list and rx-udp-gro-forwarding off with ethtool -K.",
        test: "Tunnel throughput recovers at once when they are off.",
        stable: &[(5, 6, 0)..(5, 13, 0)],
        ubuntu: &[],
        enterprise: &[],
    },
    Known {
        bug: Bug::Vmxnet3TunnelPorts,
        title: "vmxnet3 offloading tunnels on ports that the hypervisor does not handle",
        symptoms: TUNNEL_SYMPTOMS,
        signs: &[Sign::Driver("vmxnet3"), Sign::Tunnel],
        fix: "b22580233d47",
        workaround: "Turn tx-udp_tnl-segmentation and tx-udp_tnl-csum-segmentation off on the vmxnet3 device.",
        test: "TCP through the tunnel fails while ping works, and recovers when they are off.",
        stable: &[(5, 8, 0)..(5, 10, 54), (5, 11, 0)..(5, 13, 6)],
        ubuntu: &[],
        enterprise: &[(8, 240..372)],
    },
    Known {
        bug: Bug::Vmxnet3LroGsoType,
        title: "vmxnet3 giving merged (LRO) tunnel packets the wrong GSO type",
        symptoms: &[Cause::PATH_LOSS, Cause::MTU_EXCEEDED, Cause::OTHER_KERNEL_DROP],
        signs: &[Sign::Driver("vmxnet3"), Sign::Offload(&["rx-lro"])],
        fix: "982d30c30eaa",
        workaround: "Turn LRO off on the vmxnet3 device.",
        test: "Forwarded throughput recovers at once when LRO is off.",
        stable: &[(5, 15, 154)..(5, 15, 186)],
        ubuntu: &[],
        enterprise: &[],
    },
    Known {
        bug: Bug::VirtioBadGso,
        title: "virtio's over-strict check of merged packets (\"bad gso: type: 1\")",
        symptoms: &[
            Cause::OTHER_KERNEL_DROP,
            Cause::UNEXPLAINED_DROP,
            Cause::PHYSICAL_LINK_ERRORS,
            Cause::PATH_LOSS,
        ],
        signs: &[Sign::Logged("bad gso: type: 1")],
        fix: "89add40066f9",
        workaround: "Turn rx-gro-hw off on the virtio device with ethtool -K.",
        test: "The \"bad gso\" messages stop when it is off.",
        stable: &[(5, 15, 165)..(5, 15, 167), (6, 6, 44)..(6, 6, 46)],
        ubuntu: &[],
        enterprise: &[],
    },
];

impl Bug {
    pub fn known(self) -> &'static Known {
        KNOWN.iter().find(|known| known.bug == self).expect("a test finds a row for every bug")
    }

    pub fn affects(self, host: &Host) -> Affected {
        let known = self.known();
        let verdict = |is_affected| if is_affected { Affected::Yes } else { Affected::No };
        match Kernel::of(host) {
            None => Affected::Unknown,
            Some(Kernel::Stable(version)) => {
                verdict(known.stable.iter().any(|range| range.contains(&version)))
            }
            Some(Kernel::Series(major, minor)) => known.in_series(major, minor),
            Some(Kernel::Ubuntu(series, build)) => {
                match known.ubuntu.iter().find(|row| row.0 == series) {
                    Some((_, builds)) => verdict(builds.contains(&build)),
                    None => known.in_series(series.0, series.1),
                }
            }
            Some(Kernel::Enterprise(release, build)) => verdict(
                known.enterprise.iter().any(|row| row.0 == release && row.1.contains(&build)),
            ),
        }
    }
}

impl Known {
    fn in_series(&self, major: u32, minor: u32) -> Affected {
        let (first, next) = ((major, minor, 0), (major, minor.saturating_add(1), 0));
        if self.stable.iter().any(|range| range.start <= first && next <= range.end) {
            Affected::Yes
        } else if self.stable.iter().any(|range| range.start < next && first < range.end) {
            Affected::Unknown
        } else {
            Affected::No
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Affected::*;
    use super::Bug::*;
    use super::*;

    #[test]
    fn builds_are_judged_by_their_distribution() {
        for (bug, release, build, expected) in [
            (MacvtapFullCheck, "4.15.0-112-generic", "", Yes),
            (MacvtapFullCheck, "4.15.0-115-generic", "", No),
            (MacvtapFullCheck, "3.10.0-1160.45.1.el7.x86_64", "", Yes),
            (MacvtapFullCheck, "4.18.0-305.el8.x86_64", "", No),
            (MacvtapFullCheck, "4.14.170", "", Yes),
            (TunnelGroChecksum, "6.1.0-59-amd64", "#1 SMP Debian 6.1.195-1 (2026-10-01)", Yes),
            (TunnelGroChecksum, "6.1.0-59-amd64", "", Yes),
            (TunnelGroChecksum, "6.12.122+deb12-amd64", "", No),
            (NatZeroChecksum, "4.19.0-9-amd64", "", Unknown),
            (NatZeroChecksum, "4.19.0-9-amd64", "#1 SMP Debian 4.19.118-2", Yes),
            (NatZeroChecksum, "5.4.41", "", No),
            (ConntrackUdpRace, "5.4.0-150-generic", "", Yes),
            (ConntrackLongChains, "5.15.0-71-generic", "", Yes),
            (ConntrackLongChains, "5.15.0-72-generic", "", No),
            (UdpGroMergesTunnels, "6.12.1", "", No),
            (Vmxnet3TunnelPorts, "4.18.0-348.7.1.el8_5.x86_64", "", Yes),
            (Vmxnet3LroGsoType, "5.15.185", "", Yes),
            (VirtioBadGso, "6.6.45", "", Yes),
            (VirtioBadGso, "unknown", "", Unknown),
        ] {
            let host = Host {
                kernel: Some(release.into()),
                kernel_build: Some(build.into()),
                ..Host::default()
            };
            assert_eq!(bug.affects(&host), expected, "{bug:?} on {release}");
        }
    }
}
