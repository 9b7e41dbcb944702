//! Counters take a merged (GSO or GRO) buffer for one packet. Only the trace counts what it holds.

use crate::causes::prelude::*;
use crate::report::Evidence;
use crate::view::{Delta, DeviceView};

/// IP counts buffers in these, and the packets that they hold in the next.
const BUFFERS: &[&str] = &["IpInReceives", "Ip6InReceives"];
#[rustfmt::skip]
const PACKETS: &[&str] = &[
    "IpExtInNoECTPkts", "IpExtInECT0Pkts", "IpExtInECT1Pkts", "IpExtInCEPkts",
    "Ip6InNoECTPkts", "Ip6InECT0Pkts", "Ip6InECT1Pkts", "Ip6InCEPkts",
];
#[rustfmt::skip]
const SEEN_BY_UDP: &[&str] = &[
    "UdpInDatagrams", "UdpInErrors", "UdpNoPorts", "Udp6InDatagrams", "Udp6InErrors", "Udp6NoPorts",
];
/// About the most full-size segments in a buffer of 64 KiB.
const MOST_SEGMENTS: u64 = 48;
/// Link headers, with room for VLAN tags.
const OVER_MTU: u64 = 64;

/// Turns a count into a lower bound where merged buffers came by.
pub fn qualify(view: &View, findings: &mut [Finding]) {
    if view.is_traced() {
        return;
    }
    for finding in findings.iter_mut().filter(|finding| finding.severity == Severity::Loss) {
        let Some((packets, sign)) = finding.packets.zip(sign(view, finding)) else { continue };
        finding.at_least = true;
        finding.out_of = None;
        if sign.bears_on_loss {
            finding.confidence = finding.confidence.max(Confidence::Likely);
        }
        finding.summary += &format!(
            " That is at least {} on the wire: counters take a merged (GSO or GRO) buffer for one.",
            count(packets, "packet"),
        );
        finding.evidence.push(sign.evidence);
        if !finding.next_steps.iter().any(|step| step.is(&Change::Diagnose)) {
            finding.diagnose_next("Trace the drops, as root, for the exact number.");
        }
    }
}

struct Sign {
    evidence: Evidence,
    /// False where the merged buffers may well be other traffic than the lost.
    bears_on_loss: bool,
}

fn sign(view: &View, finding: &Finding) -> Option<Sign> {
    let exposure = crate::causes::rule(finding.cause)?.meets_merged;
    let place = finding.facts.spot.filter(|&spot| spot != view.nowhere());
    let device = place.filter(|&spot| view.device_name(spot).is_some());
    let mut spots = view.namespace_spots().filter(|it| place.is_none_or(|at| at.netns == it.netns));
    spots.find_map(|spot| match exposure {
        Merged::None => None,
        Merged::ReceivedUdp => received(view, spot, true),
        Merged::Received => received(view, spot, false),
        Merged::Any => {
            let devices = view.devices_in(spot).filter(|(it, _)| device.is_none_or(|at| at == *it));
            let mut devices =
                devices.flat_map(|(at, device)| [Some(at), device.link, device.master]);
            let on_device = devices.find_map(|at| carried(view.device(at?)?));
            let evidence = on_device.or_else(|| sent(view, spot));
            let sign = evidence.map(|evidence| Sign { evidence, bears_on_loss: true });
            sign.or_else(|| received(view, spot, false))
        }
    })
}

fn sum<'a>(view: &View<'a>, spot: Spot, names: &[&str]) -> Option<Delta<'a>> {
    Delta::sum(names.iter().filter_map(|name| view.namespace(spot).protocols.get(name)))
}

fn received(view: &View, spot: Spot, only_udp: bool) -> Option<Sign> {
    // A paste may hold the packets of one IP version and the buffers of the other.
    let versions = [(&BUFFERS[..1], &PACKETS[..4]), (&BUFFERS[1..], &PACKETS[4..])];
    let pairs = versions
        .into_iter()
        .filter_map(|(buffers, packets)| sum(view, spot, buffers).zip(sum(view, spot, packets)));
    let (buffers, packets): (Vec<_>, Vec<_>) = pairs.unzip();
    let (buffers, packets) = (Delta::sum(buffers)?.value(), Delta::sum(packets)?);
    let value = |names| sum(view, spot, names).map_or(0, |change| change.value());
    // UDP cuts a buffer up for a socket that did not ask for merged ones, and counts each piece.
    let (by_udp, by_tcp) = (value(SEEN_BY_UDP), value(&["TcpInSegs"]));
    let counted = if only_udp { buffers.max(by_udp.saturating_add(by_tcp)) } else { buffers };
    let hidden = packets.value().saturating_sub(counted);
    let text =
        format!("IP received {} in {}", count(packets.value(), "packet"), count(buffers, "buffer"));
    (hidden > view.skew(buffers).max(buffers / 1000)).then(|| Sign {
        evidence: Evidence { text, origin: packets.origin.to_owned() },
        bears_on_loss: !packets.is_total()
            && (!only_udp || by_udp <= buffers && hidden > by_tcp.saturating_mul(MOST_SEGMENTS)),
    })
}

/// What IP sent was on average larger than any device allows, and was not cut into fragments.
fn sent(view: &View, spot: Spot) -> Option<Evidence> {
    let bytes = sum(view, spot, &["IpExtOutOctets", "Ip6OutOctets"])?;
    let names = ["IpOutRequests", "Ip6OutRequests", "IpForwDatagrams", "Ip6OutForwDatagrams"];
    let mut sent = (bytes.value(), sum(view, spot, &names)?.value());
    let mut mtu = None;
    for (_, device) in view.devices_in(spot) {
        if device.is_kind("loopback") {
            sent.0 = sent.0.saturating_sub(device.stats.or_zero("tx_bytes"));
            sent.1 = sent.1.saturating_sub(device.stats.or_zero("tx_packets"));
        } else if device.facts.up != Some(false) {
            mtu = mtu.max(device.facts.mtu);
        }
    }
    let is_cut = sum(view, spot, &["IpFragOKs", "Ip6FragOKs"]).is_some_and(|cut| cut.value() > 0);
    let mean = sent.0.checked_div(sent.1).filter(|_| !is_cut && view.is_live())?;
    let text =
        format!("IP sent buffers of {} bytes on average, more than any MTU here", number(mean));
    (mean > u64::from(mtu?) + OVER_MTU).then(|| Evidence { text, origin: bytes.origin.to_owned() })
}

/// A software device counts buffers, so they show as frames above its MTU, or as fewer than its
/// qdisc passed to it.
fn carried(device: &DeviceView) -> Option<Evidence> {
    let (name, stats) = (&device.facts.name, &device.stats);
    let oversized = [("rx_bytes", "rx_packets"), ("tx_bytes", "tx_packets")].into_iter().find_map(
        |(bytes, packets)| {
            let bytes = stats.get(bytes)?;
            let mean = bytes.value().checked_div(stats.or_zero(packets))?;
            let text = format!(
                "{name} carried buffers of {} bytes on average, more than its MTU",
                number(mean)
            );
            (mean > u64::from(device.facts.mtu?) + OVER_MTU)
                .then(|| Evidence { text, origin: bytes.origin.to_owned() })
        },
    );
    oversized.or_else(|| {
        let root = device.qdiscs.iter().find(|qdisc| qdisc.facts.parent.is_none())?;
        let packets = root.stats.get("packets").filter(|packets| !packets.is_total())?;
        // A tap counts a packet only once it is read.
        let buffers = stats.get("tx_packets").filter(|_| device.is_kind("veth"))?.value();
        let buffers = buffers.saturating_add(stats.or_zero("tx_dropped"));
        let text = format!(
            "{name} sent {} in {}",
            count(packets.value(), "packet"),
            count(buffers, "buffer")
        );
        (packets.value() > buffers.saturating_add(buffers / 10 + 1))
            .then(|| Evidence { text, origin: packets.origin.to_owned() })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(scene: Scene) -> (bool, Confidence) {
        let report = crate::diagnose(&scene.build());
        let [finding] = &report.findings[..] else { panic!("{report:#?}") };
        assert_eq!(finding.at_least, finding.summary.contains("at least 40 packets"));
        (finding.at_least, finding.confidence)
    }

    fn receiving(counter: &'static str, buffers: u64, packets: u64) -> Scene {
        let scene = Scene::counters().protocol(counter, 40).protocol("IpInReceives", buffers);
        scene.protocol("IpExtInNoECTPkts", packets)
    }

    #[test]
    fn a_count_of_merged_buffers_is_a_lower_bound() {
        let shaped =
            || Scene::counters().veth(1500, 1500).qdisc("tbf", None, 40).link("tx_packets", 5);
        for scene in [
            receiving("UdpRcvbufErrors", 50, 500),
            receiving("TcpExtTCPRcvQDrop", 50, 500),
            shaped().link("tx_bytes", 50_000),
            shaped().with(|device| device.qdiscs[0].stats.set("packets", 50)),
            shaped().protocol("IpOutRequests", 45).protocol("IpExtOutOctets", 450_000),
        ] {
            assert_eq!(verdict(scene), (true, Confidence::Likely));
        }
        let beside_tcp = receiving("UdpRcvbufErrors", 1050, 20_050).protocol("TcpInSegs", 1000);
        assert_eq!(verdict(beside_tcp), (true, Confidence::Confirmed));
    }

    #[test]
    fn other_counts_stay_exact() {
        let cut_up = receiving("UdpRcvbufErrors", 5, 50).protocol("UdpInErrors", 40);
        for scene in [
            receiving("UdpRcvbufErrors", 50, 50),
            cut_up.protocol("UdpInDatagrams", 10),
            receiving("TcpExtListenOverflows", 50, 500),
        ] {
            assert_eq!(verdict(scene), (false, Confidence::Confirmed));
        }
    }
}
