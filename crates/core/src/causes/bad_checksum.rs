//! Packets whose IP, TCP, UDP or ICMP checksum was wrong.

use super::prelude::*;

rule! {
    BAD_CHECKSUM = "bad-checksum",
    title: "bad checksum",
    needs: &[Need::Protocols],
    signatures: &[UDP, TCP, IP, ICMP],
    outranks: &[
        Cause::RP_FILTER,
        Cause::TTL_EXCEEDED,
        Cause::UDP_RCVBUF_OVERFLOW,
        Cause::TCP_MEMORY_PRESSURE,
    ],
    settings: &["offload"],
    is_everyday: true,
}

const DOC: &str = "\
The packet's contents did not match its checksum. Ethernet's own CRC catches damage on the \
wire, so this points at something that handles packets in between: a faulty offload on the \
sender, a NAT or tunnel that rewrites them wrongly, or bad memory in a router.

It shows in `TcpInCsumErrors`, `UdpInCsumErrors` and `IpExtInCsumErrors`, and as TCP_CSUM, \
UDP_CSUM or IP_CSUM in the trace. A large UDP datagram is checked only when it is read. \
\"Incorrect\" checksums in a capture on the sender prove nothing: offload fills them in later.

Find out whether the packets share a sender or a path, and turn checksum offload off there.";

pub(super) const UDP: Signature = Signature {
    sites: &[Site::reason("UDP_CSUM")],
    shared_sites: &[
        Site::function("udp*"),
        Site::function("__udp*_lib_rcv"),
        Site::function("*first_packet_length"),
    ],
    counters: &[Protocol("UdpInCsumErrors"), Protocol("Udp6InCsumErrors")],
    hints: &[],
};
const TCP: Signature = Signature {
    sites: &[Site::reason("TCP_CSUM")],
    shared_sites: &[Site::function("tcp_v*_rcv"), Site::function("tcp_rcv_established")],
    counters: &[Protocol("TcpInCsumErrors")],
    hints: &[],
};
const IP: Signature = Signature {
    sites: &[Site::reason("IP_CSUM")],
    shared_sites: &[Site::function("ip_rcv"), Site::function("ip_rcv_core")],
    counters: &[Protocol("IpExtInCsumErrors")],
    hints: &[],
};
const ICMP: Signature = Signature { sites: &[Site::reason("ICMP_CSUM")], ..Signature::NONE };

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (protocol, signature) in [("UDP", UDP), ("TCP", TCP), ("IP", IP), ("ICMP", ICMP)] {
        for loss in ledger.claim_everywhere(&signature) {
            match protocol {
                "UDP" => ledger.settle(loss.spot, loss.packets, &[&[UDP_IN_ERRORS]]),
                "IP" => ledger.settle(loss.spot, loss.packets, &[&[HEADER_ERRORS]]),
                _ => {}
            }
            let finding = ledger.book(RULE.cause, &loss);
            finding.place.direction = Some(Direction::Ingress);
            finding.path = view.lost_after(loss.spot, format!("{protocol} checksum"));
            finding.summary = format!(
                "{} arrived{} with a wrong {protocol} checksum.",
                count(loss.packets, "packet"),
                view.on_device(loss.spot)
            );
            finding.remedy(
                "If they share a sender, turn checksum offload off there (`tx off` in ethtool -K); if they share a path, suspect a NAT or tunnel on it.",
                None,
            );
        }
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters().protocol("UdpInCsumErrors", 11).protocol("UdpInErrors", 11),
                Some(11),
            ),
            (
                Scene::traced()
                    .protocol("UdpInCsumErrors", 11)
                    .protocol("UdpInErrors", 11)
                    .drops("UDP_CSUM", "udp_recvmsg", 11)
                    .site(|site| site.netns = None),
                Some(11),
            ),
            (
                Scene::traced().protocol("TcpInCsumErrors", 11).drops("", "tcp_v4_rcv", 500),
                Some(11),
            ),
        ],
        near_miss: vec![Scene::traced().protocol("TcpInErrs", 3).drops("", "tcp_v4_rcv", 500)],
    }
}
