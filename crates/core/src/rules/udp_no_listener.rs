//! Datagrams for a port that nobody has open.

use super::prelude::*;
use std::collections::BTreeSet;

pub const RULE: Rule = Rule {
    cause: Cause::UdpNoListener,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A datagram arrived for a UDP port with no socket. The service is down, restarting, or bound \
to another address; or it is a scan, or a late answer to a client that has gone. That is \
often intended, so these findings rank last, and `--ignore udp-no-listener` turns them \
harmless.

It shows in `UdpNoPorts` and `Udp6NoPorts`, and as NO_SOCKET in the trace, which also gives \
the port.

Start the service, or point the sender at the right port.";

const SIGNATURE: Signature = Signature {
    sites: &[Site::reason("NO_SOCKET").at("*udp*").unicast()],
    shared_sites: &[Site::function("__udp*_lib_rcv"), Site::function("udp*_rcv").unicast()],
    counters: &[Protocol("UdpNoPorts"), Protocol("Udp6NoPorts")],
    hints: &[],
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let ports: BTreeSet<u16> = loss.traced.iter().filter_map(|drops| drops.site.port).collect();
        let finding = ledger.book(RULE.cause, &loss);
        finding.place.direction = Some(Direction::Ingress);
        finding.place.socket =
            ports.first().filter(|_| ports.len() == 1).map(|port| format!("udp *:{port}"));
        finding.path = view.lost_after(loss.spot, "no socket");
        finding.summary = format!(
            "{} came for {} that nobody has open, possibly as intended.",
            count(loss.packets, "datagram"),
            match ports.len() {
                0 => "UDP ports".to_owned(),
                1 => format!("UDP port {}", list(&ports, 1)),
                _ => format!("UDP ports {}", list(&ports, 4)),
            },
        );
        finding.remedy(
            "If a service should be there, start it or mend the address that it binds.",
            view.command(loss.spot, "ss -ulnp"),
        );
        finding.note("If this is intended, --ignore udp-no-listener counts it as harmless.");
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::counters().protocol("UdpNoPorts", 21), Some(21)),
            (
                Scene::traced().protocol("Udp6NoPorts", 21).drops("NO_SOCKET", "udpv6_rcv", 21),
                Some(21),
            ),
        ],
        near_miss: vec![Scene::traced().protocol("UdpNoPorts", 0).drops(
            "NO_SOCKET",
            "tcp_v4_rcv",
            21,
        )],
    }
}
