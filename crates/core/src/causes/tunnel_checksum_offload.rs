//! Tunnel packets arrived with a wrong outer UDP checksum.

use super::prelude::*;
use super::shared::tunnels;
use crate::model::LogLine;

rule! {
    TUNNEL_CHECKSUM_OFFLOAD = "tunnel-checksum-offload",
    title: "bad checksum on tunnel packets",
    needs: &[Need::Protocols],
    log_lines: &["UDP: bad checksum"],
    overlaps: &[&[UDP_IN_ERRORS]],
    outranks: &[Cause::BAD_CHECKSUM],
    settings: &["offload"],
}

const DOC: &str = "\
VXLAN or Geneve packets reached this host with a wrong outer UDP checksum, so the tunnel \
never saw them. Most often the cause is on the sender: a NIC or driver that cannot offload the \
checksum of tunnel packets, or NAT that rewrites a packet whose checksum was left to the \
hardware.

It shows as UDP_CSUM on a tunnel port in the trace, in `UdpInCsumErrors`, and as \"UDP: bad \
checksum\" in the kernel log.

Turn checksum offload off on the sender's tunnel device. If only bulk transfers suffer, see \
`tunnel-gro-merge`: a node on the way leaves the same traces here.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let ports = tunnels::ports(view);
    let all_logged = view.logged("UDP: bad checksum");
    let logged: Vec<_> = all_logged
        .iter()
        .copied()
        .filter(|line| logged_port(line).is_some_and(|port| ports.contains(&port)))
        .collect();
    let only_tunnels_logged =
        !logged.is_empty() && logged.len() == all_logged.len() && !view.recording.scoped;
    let all_counted = only_tunnels_logged && !view.is_traced();

    for spot in view.namespace_spots() {
        let Some(loss) = tunnels::claim_bad_checksums(view, ledger, spot, &ports, all_counted)
        else {
            continue;
        };
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_after(loss.spot, "tunnel UDP checksum");
        describe(finding, &count(loss.packets, "tunnel packet"), &logged);
    }
    if !logged.is_empty() && log_stands_alone(view, ledger, RULE.cause, Protocol("UdpInCsumErrors"))
    {
        describe(
            ledger.remark(RULE.cause, Confidence::Likely, view.nowhere()),
            "Tunnel packets",
            &logged,
        );
    }
}

/// The destination port of `UDP: bad checksum. From a:1 to b:8472 ulen 75`.
fn logged_port(line: &LogLine) -> Option<u16> {
    line.text.split_once(" to ")?.1.split_whitespace().next()?.rsplit_once(':')?.1.parse().ok()
}

fn describe(finding: &mut Finding, packets: &str, logged: &[&LogLine]) {
    // The checksum is surely wrong; that offload broke it is only the usual reason.
    finding.confidence = Confidence::Likely;
    finding.place.direction = Some(Direction::Ingress);
    finding.summary = format!(
        "{packets} arrived with a wrong outer UDP checksum, most often the work of the sender's checksum offload."
    );
    cite_log(finding, logged);
    finding.remedy(
        "On the sending host, turn checksum offload off on the tunnel device (`tx-checksum-ip-generic off` in ethtool -K). It costs a little CPU.",
        None,
    );
    finding.next_step(
        "If ping works and only bulk transfers suffer, a node on the way may be merging them instead (tunnel-gro-merge). Run this on each node that forwards the tunnel.",
        command!("dropsleuth diagnose"),
    );
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::traced()
                    .protocol("UdpInCsumErrors", 6)
                    .protocol("UdpInErrors", 6)
                    .drops("UDP_CSUM", "udp_queue_rcv_one_skb", 6)
                    .port(4789),
                Some(6),
            ),
            (
                Scene::pasted()
                    .log("UDP: bad checksum. From 10.0.0.1:27503 to 10.0.0.2:8472 ulen 75"),
                None,
            ),
        ],
        near_miss: vec![
            Scene::traced()
                .protocol("UdpInCsumErrors", 6)
                .drops("UDP_CSUM", "udp_queue_rcv_one_skb", 6)
                .port(53),
            Scene::pasted().log("UDP: bad checksum. From 10.0.0.1:8472 to 10.0.0.2:53 ulen 75"),
        ],
    }
}
