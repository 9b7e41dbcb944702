//! The next hop did not answer ARP or NDP.

use super::prelude::*;
use std::collections::BTreeSet;

pub const RULE: Rule = Rule {
    cause: Cause::NeighbourUnresolved,
    needs: &[Need::Tracing],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
Before a packet can leave, the kernel asks for the next hop's link address. Packets wait \
meanwhile, up to `unres_qlen_bytes`; the oldest are dropped when more come, and all when no \
answer has come after about three seconds.

The trace says NEIGH_QUEUEFULL and NEIGH_FAILED. No counter of the namespace records it: \
without tracing there are only the FAILED entries of `ip neigh` and a host-wide count of \
part of the packets.

The next hop is down, has another address, or is in another VLAN.";

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("NEIGH_FAILED"),
        Site::reason("NEIGH_QUEUEFULL"),
        Site::reason("NEIGH_DEAD"),
        Site::function("__neigh_event_send"),
        Site::function("arp_error_report"),
        Site::function("ndisc_error_report"),
        Site::function("neigh_invalidate"),
    ],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let finding = ledger.book(RULE.cause, &loss);
        describe(view, loss.spot, &count(loss.packets, "packet"), finding);
    }
    if view.is_traced() {
        return;
    }
    let host_wide = |name| {
        view.neighbour_tables.iter().find_map(|table| {
            Some(table.stats.moved(name)?.evidence(&format!("{} {name} (host-wide)", table.name)))
        })
    };
    for spot in view.namespace_spots().filter(|&spot| !view.namespace(spot).unresolved.is_empty()) {
        // A failed probe alone loses nothing; an "unreachable" message or a discard is for a real packet.
        let protocols = &view.namespace(spot).protocols;
        let bounced = protocols.moved("IcmpOutDestUnreachs").filter(|_| {
            protocols.moved("UdpNoPorts").is_none() && host_wide("res_failed").is_some()
        });
        let evidence: Vec<_> = host_wide("unresolved_discards")
            .into_iter()
            .chain(bounced.map(|change| change.evidence("IcmpOutDestUnreachs")))
            .collect();
        if !evidence.is_empty() {
            let finding = ledger.remark(RULE.cause, Confidence::Likely, spot);
            finding.evidence = evidence;
            describe(view, spot, "Packets", finding);
        }
    }
}

fn describe(view: &View, spot: Spot, packets: &str, finding: &mut Finding) {
    let ifindex = view.device(spot).and_then(|device| device.facts.ifindex);
    let entries = view
        .namespace(spot)
        .unresolved
        .iter()
        .filter(|(_, index)| ifindex.is_none_or(|own| own == *index));
    let silent: BTreeSet<_> = entries.map(|(address, _)| address).collect();
    finding.place.direction = Some(Direction::Egress);
    finding.path = view.lost_leaving(spot, Some("address resolution"));
    finding.summary = format!(
        "{packets} could not be sent{} because {} did not answer ARP or neighbour discovery.",
        view.on_device(spot),
        if silent.is_empty() { "the next hop".to_owned() } else { list(&silent, 3) },
    );
    finding.remedy(
        "Check that the next hop is up, has that address, and is in the same VLAN.",
        view.command(spot, "ip neigh show nud failed nud incomplete"),
    );
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::traced()
                    .device("eth0", None)
                    .drops("NEIGH_QUEUEFULL", "__neigh_event_send", 60)
                    .drops("NEIGH_FAILED", "arp_error_report", 40),
                Some(100),
            ),
            (Scene::counters().unresolved("10.0.0.9").neighbours("unresolved_discards", 60), None),
        ],
        near_miss: vec![Scene::counters().unresolved("10.0.0.9").neighbours("res_failed", 1)],
    }
}
