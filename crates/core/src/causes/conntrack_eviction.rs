//! A full conntrack table made room by evicting unassured entries.

use super::prelude::*;

rule! {
    CONNTRACK_EVICTION = "conntrack-eviction",
    title: "idle conntrack entries evicted",
    watches: &["early_drop"],
}

const DOC: &str = "\
When the table is full, the kernel evicts an entry that has not yet seen traffic both ways, \
counts it in `early_drop`, and lets the new packet pass. Despite the name, no packet is \
dropped.

It does mean that the table is at its limit. Once all entries are assured, this turns into \
`conntrack-table-full`.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let Some(evicted) = view.namespace(spot).conntrack.moved("early_drop") else { continue };
        let finding = ledger.remark(RULE.cause, Confidence::Confirmed, spot);
        finding.severity = Severity::Harmless;
        finding.evidence.push(evicted.evidence("conntrack early_drop"));
        finding.summary = format!(
            "The full conntrack table made room {} by evicting an unanswered entry; that drops no packet.",
            count(evicted.value(), "time"),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(Scene::counters().conntrack("early_drop", 200), None)],
        near_miss: vec![Scene::counters().conntrack("early_drop", 0).conntrack("invalid", 200)],
    }
}
