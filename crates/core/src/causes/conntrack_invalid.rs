//! Conntrack could not fit a packet to a connection.

use super::prelude::*;

rule! {
    CONNTRACK_INVALID = "conntrack-invalid",
    title: "invalid to conntrack",
    listings: &[RULES, LOGGED],
    turn: Turn::Inference,
    outranks: &[Cause::PATH_LOSS],
    may_be_intended: true,
}

const DOC: &str = "\
Conntrack calls a packet invalid when it fits no connection: the other direction took another way \
(asymmetric routing), the entry has expired, or the segment is outside the window. Such a packet \
gets no NAT, and most firewalls drop it. Late FINs and RSTs cause a little of it everywhere.

It is read from text: the counter of a rule that drops invalid packets, that rule's log lines, or \
`invalid` of `conntrack -S`. On a live host these drops are `firewall-drop`.

Make both directions pass the same firewall. For segments outside the window, set \
`net.netfilter.nf_conntrack_tcp_be_liberal`.";

const WHY: (&str, &str) = (
    "Have the kernel log why each is invalid, and set this back to 0 afterwards.",
    "sysctl -w net.netfilter.nf_conntrack_log_invalid=6",
);
const RULES: Reading = Reading {
    listing: Listing::InvalidRule,
    unit: Unit::Counter,
    severity: Severity::Loss,
    confidence: Confidence::Confirmed,
    summary: "The firewall dropped {amount} that conntrack found invalid, possibly as intended, by {names}.",
    remedy: Some(
        "If connections suffer, make both of their directions pass this host: asymmetric routing makes packets invalid. For segments outside the window, set net.netfilter.nf_conntrack_tcp_be_liberal to 1.",
    ),
    next_step: Some(WHY),
};
const LOGGED: Reading = Reading {
    listing: Listing::LoggedInvalid,
    unit: Unit::Signs("line"),
    confidence: Confidence::Likely,
    summary: "The firewall logged packets{on} as invalid to conntrack, in {amount}: {names}.",
    ..RULES
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    // Every host has some, so the counter is only worth a word when nothing else explains trouble.
    let is_explained = ledger.findings().iter().any(|it| it.severity == Severity::Loss);
    // Only a paste was chosen by someone. Hosts that are watched over a window have it rise all day.
    let is_chosen = !view.is_live() && !view.recording.is_sosreport && view.seconds().is_none();
    if !is_chosen || is_explained {
        return;
    }
    for spot in view.namespace_spots() {
        let Some(invalid) = view.namespace(spot).conntrack.moved("invalid") else { continue };
        let finding = ledger.remark(RULE.cause, Confidence::Possible, spot);
        finding.severity = Severity::Risk;
        finding.evidence.push(invalid.evidence("conntrack invalid"));
        finding.summary = format!(
            "Conntrack found {} invalid. The input does not show whether a rule dropped them, or they went on without NAT.",
            count(invalid.value(), "packet")
        );
        finding.next_step("See whether a rule drops them.", view.command(spot, "iptables-save -c"));
        finding.next_step(WHY.0, view.command(spot, WHY.1));
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::pasted().conntrack("invalid", 300), None),
            (Scene::pasted().listed(Listing::InvalidRule, 30).conntrack("invalid", 30), Some(30)),
        ],
        near_miss: vec![
            Scene::counters().conntrack("invalid", 300),
            Scene::pasted().conntrack("invalid", 0),
        ],
    }
}
