//! There was no route for a packet.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::NoRoute,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A packet arrived for an address that is not this host's, and there was no route to pass it \
on, the route was `unreachable`, `prohibit` or `blackhole`, or forwarding is off.

It shows as IP_INNOROUTES or IP_INADDRERRORS in the trace, and in `IpExtInNoRoutes`, \
`Ip6InNoRoutes` and `IpInAddrErrors`. `IpOutNoRoutes` is different: it counts local calls \
that failed with an error, as when a program tries IPv6 first, and no packet is lost \
unnoticed.

Add the route, or turn forwarding on if this host is meant to be a router.";

const NO_ROUTE: Signature = Signature {
    sites: &[
        Site::reason("IP_INNOROUTES").unicast(),
        Site::reason("IP_OUTNOROUTES").unicast(),
        Site::function("dst_discard*").unicast(),
    ],
    shared_sites: &[Site::function("ip_error").unicast(), Site::function("ip6_pkt_*").unicast()],
    counters: &[],
    hints: &[Protocol("IpExtInNoRoutes"), Protocol("Ip6InNoRoutes")],
};
const NOT_FORWARDING: Signature = Signature {
    sites: &[Site::reason("IP_INADDRERRORS").unicast()],
    shared_sites: &[Site::function("ip_error").unicast(), Site::function("ip6_forward").unicast()],
    counters: &[],
    hints: &[Protocol("IpInAddrErrors"), Protocol("Ip6InAddrErrors")],
};
/// `prohibit` and `blackhole` routes give neither a reason nor a counter.
const REJECTING_ROUTE: Signature = Signature {
    sites: &[Site::function("ip_error").unicast(), Site::function("ip_rcv_finish*").unicast()],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let kinds = [
        (NO_ROUTE, "there is no route"),
        (NOT_FORWARDING, "the address is not this host's, and it does not forward there"),
        (REJECTING_ROUTE, "the route lookup refused them, as a blackhole or prohibit route does"),
    ];
    for (signature, why) in kinds {
        for loss in ledger.claim_everywhere(&signature) {
            let destinations: std::collections::BTreeSet<_> =
                loss.examples().filter_map(|example| Some(example.flow?.destination)).collect();
            let finding = ledger.book(RULE.cause, &loss);
            finding.path = view.lost_after(loss.spot, "routing");
            finding.summary = format!(
                "{}{}{} could not be routed: {why}.",
                count(loss.packets, "packet"),
                view.on_device(loss.spot),
                if destinations.is_empty() {
                    String::new()
                } else {
                    format!(" for {}", list(&destinations, 3))
                },
            );
            finding.remedy(
                "Add the missing route, or mend the sender's route that leads here.",
                route_lookup(view, &loss),
            );
            let is_ipv6 = destinations.iter().any(|address| address.is_ipv6())
                || loss.counters.iter().any(|(name, _)| name.starts_with("Ip6"));
            let forwarding = if is_ipv6 {
                "net.ipv6.conf.all.forwarding"
            } else {
                "net.ipv4.conf.all.forwarding"
            };
            if view.sysctl_number(loss.spot, forwarding) == Some(0) {
                finding.remedy(
                    "Forwarding is off. Turn it on if this is meant to be a router.",
                    view.command(loss.spot, format!("sysctl -w {forwarding}=1")),
                );
            }
        }
    }
    view.namespace_spots().for_each(|spot| refused_calls(view, ledger, spot));
}

fn refused_calls<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, spot: Spot) {
    let counters = ["IpOutNoRoutes", "Ip6OutNoRoutes"].into_iter();
    let evidence: Vec<_> = counters
        .filter_map(|name| Some(view.namespace(spot).protocols.moved(name)?.evidence(name)))
        .collect();
    if !evidence.is_empty() {
        let finding = ledger.remark(RULE.cause, Confidence::Likely, spot);
        finding.severity = Severity::Harmless;
        finding.evidence = evidence;
        finding.summary = "Programs tried addresses that have no route and got an error at once; no packet was lost unnoticed.".to_owned();
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::counters().protocol("IpExtInNoRoutes", 14), Some(14)),
            (
                Scene::traced().protocol("IpInAddrErrors", 14).drops(
                    "IP_INADDRERRORS",
                    "ip_error",
                    14,
                ),
                Some(14),
            ),
        ],
        near_miss: vec![
            Scene::traced()
                .protocol("Ip6InNoRoutes", 2)
                .drops("IP_INNOROUTES", "ip6_pkt_drop", 2)
                .multicast(),
        ],
    }
}
