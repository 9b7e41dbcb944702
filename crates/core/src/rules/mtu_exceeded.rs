//! A packet was too large for the next link.

use super::nic_length_errors;
use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::MtuExceeded,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A packet did not fit the link that it had to cross. A router that may not fragment it (IPv4 \
with DF, all IPv6) drops it and sends back \"too big\"; if that message is filtered, the \
connection hangs once full-size packets flow. A bridge or a veth drops it and tells nobody.

It shows as PKT_TOO_BIG in the trace and in `IpFragFails` or `Ip6FragFails`. On a veth, the \
sender's `tx_dropped` and the receiver's `rx_dropped` rise together.

Give all devices of one network the same MTU, leave room for tunnel headers, and let ICMP \
\"too big\" through. Clamping the TCP MSS is the quick cure.";

const ROUTER: Signature = Signature {
    sites: &[Site::reason("PKT_TOO_BIG")],
    shared_sites: &[Site::function("ip*_forward"), Site::function("ip*_fragment")],
    counters: &[Protocol("IpFragFails"), Protocol("Ip6FragFails")],
    hints: &[],
};
const VETH: Signature = Signature {
    sites: &[Site::function("*dev_forward_skb*")],
    hints: &[Link("tx_dropped")],
    ..Signature::NONE
};
const BRIDGE: Signature = Signature {
    sites: &[Site::function("br_dev_queue_push_xmit"), Site::reason("PKT_TOO_BIG").at("br_*")],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, _) in view.devices().filter(|(_, device)| device.is_kind("veth")) {
        at_veth(view, ledger, spot);
    }
    nic_length_errors::check(view, ledger);
    super::ovs_mtu::check(view, ledger);
    for loss in ledger.claim_everywhere(&BRIDGE) {
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_leaving(loss.spot, None);
        finding.summary = format!(
            "The bridge silently dropped {} too large for {}.",
            count(loss.packets, "frame"),
            with_mtu(view, loss.spot),
        );
        raise_mtu(view, loss.spot, largest(&loss), finding);
    }
    for loss in ledger.claim_everywhere(&ROUTER) {
        at_router(view, &loss, ledger.book(RULE.cause, &loss));
    }
}

fn mtu(view: &View, spot: Spot) -> Option<u32> {
    view.device(spot)?.facts.mtu
}

fn with_mtu(view: &View, spot: Spot) -> String {
    let mtu = mtu(view, spot).map(|mtu| format!(" (MTU {mtu})")).unwrap_or_default();
    format!("{}{mtu}", view.the_device(spot))
}

fn largest(loss: &Loss) -> Option<u32> {
    // A merged packet's length says nothing about the size of its segments.
    let unmerged = loss.traced.iter().filter(|drops| drops.packets == drops.events);
    unmerged.flat_map(|drops| &drops.examples).map(|example| example.length).max()
}

fn raise_mtu(view: &View, narrow: Spot, wanted: Option<u32>, finding: &mut Finding) {
    finding.remedy(
        format!(
            "Raise the MTU of {} if its network allows it, or lower the sender's.",
            view.the_device(narrow)
        ),
        wanted.map(|mtu| {
            view.command(narrow, format!("ip link set dev {} mtu {mtu}", view.device_word(narrow)))
        }),
    );
}

fn at_veth<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, spot: Spot) {
    let peer = view.peer(spot);
    let narrower = peer
        .filter(|&peer| mtu(view, peer).zip(mtu(view, spot)).is_some_and(|(peer, own)| peer < own));
    // The same function refuses frames for a peer that is down.
    if peer.and_then(|peer| view.device(peer)).is_some_and(|peer| peer.facts.up == Some(false)) {
        return;
    }
    let refused_by_peer = narrower.map_or(0, |peer| ledger.balance(peer, Link("rx_dropped")));
    let Some(mut loss) = ledger.claim_where(spot, &VETH, refused_by_peer, |_| true) else { return };
    let peer_counter = peer.and_then(|peer| {
        Some((Link("rx_dropped").label(view, peer), Link("rx_dropped").change(view, peer)?))
    });
    loss.counters.extend(peer_counter);
    loss.proven = narrower.is_some() && !loss.traced.is_empty();
    let finding = ledger.book(RULE.cause, &loss);
    finding.place.direction = Some(Direction::Egress);
    finding.path = view.lost_leaving(spot, None);
    finding.summary = format!(
        "{} sent {} too large for its veth peer{}, and nobody was told.",
        with_mtu(view, spot),
        count(loss.packets, "frame"),
        peer.map(|peer| format!(" {}", with_mtu(view, peer))).unwrap_or_default(),
    );
    match peer {
        Some(peer) => raise_mtu(view, peer, mtu(view, spot), finding),
        None => finding.remedy("Give both ends of the veth the same MTU.", None),
    }
}

fn at_router(view: &View, loss: &Loss, finding: &mut Finding) {
    let size = largest(loss).or_else(|| {
        view.devices_in(loss.spot)
            .filter(|(_, device)| !device.is_kind("loopback"))
            .filter_map(|(_, device)| device.facts.mtu)
            .max()
    });
    let is_narrow = |spot: Spot| mtu(view, spot).zip(size).is_some_and(|(mtu, size)| mtu < size);
    let is_up = |spot: Spot| view.device(spot).is_some_and(|device| device.facts.up != Some(false));
    let narrow: Vec<Spot> = view
        .devices_in(loss.spot)
        .map(|(spot, _)| spot)
        .filter(|&spot| is_narrow(spot) && is_up(spot))
        .collect();
    finding.path = view.lost_after(loss.spot, "routing");
    finding.summary = format!(
        "{}{} may not be fragmented and did not fit {}.",
        count(loss.packets, "packet"),
        largest(loss)
            .map(|size| format!(" of up to {} bytes", number(size.into())))
            .unwrap_or_default(),
        match narrow[..] {
            [only] => with_mtu(view, only),
            _ => "the outgoing link".to_owned(),
        },
    );
    if let [only] = narrow[..] {
        finding.path.push(Stage::passed(view.the_device(only)));
        raise_mtu(view, only, size, finding);
    }
    finding.remedy(
        "For TCP, clamp the segment size here, and make sure that ICMP \"too big\" reaches the senders.",
        view.command(loss.spot, "iptables -t mangle -A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu"),
    );
    finding.note("A few such drops for each new destination are normal: that is how senders learn the path's MTU.");
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .device("eth0", None)
                    .link("rx_errors", 6)
                    .link("rx_length_errors", 6)
                    .driver("rx_oversize_pkts_phy", 6),
                Some(6),
            ),
            (Scene::counters().protocol("IpFragFails", 25), Some(25)),
            (
                Scene::traced().protocol("Ip6FragFails", 25).drops(
                    "PKT_TOO_BIG",
                    "ip6_forward",
                    25,
                ),
                Some(25),
            ),
            (
                Scene::counters()
                    .veth(1000, 1500)
                    .link("tx_dropped", 8)
                    .on("peer")
                    .link("rx_dropped", 8)
                    .protocol("IpOutDiscards", 8)
                    .protocol("UdpSndbufErrors", 8),
                Some(8),
            ),
            (
                Scene::traced()
                    .veth(1000, 1500)
                    .link("tx_dropped", 8)
                    .drops("", "__dev_forward_skb2", 8)
                    .on("peer")
                    .link("rx_dropped", 8),
                Some(8),
            ),
        ],
        near_miss: vec![
            Scene::counters()
                .veth(1500, 1500)
                .link("tx_dropped", 8)
                .on("peer")
                .link("rx_dropped", 8),
            Scene::traced().protocol("IpInHdrErrors", 25).drops("", "ip_forward", 25),
        ],
    }
}
