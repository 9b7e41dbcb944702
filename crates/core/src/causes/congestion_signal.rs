//! A queue dropped a few packets on purpose, to slow their senders.

use super::prelude::*;
use crate::view::QdiscView;

rule! {
    CONGESTION_SIGNAL = "congestion-signal",
    title: "dropped to slow a sender",
    outranks: &[Cause::QDISC_DROP],
}

const DOC: &str = "\
CoDel and CAKE drop a packet now and then when their queue stays long. TCP sends it again and \
slows down, which keeps the delay low for everyone.

It is read from `tc -s qdisc` in text, when the queue never reached a limit and dropped at most 1% \
of its packets. Anything more, and every such drop on a live host, is `qdisc-drop`.

Nothing needs to change. With ECN at both ends, packets are marked instead.";

/// Senders that slow down need no more than one drop in so many packets.
const RAREST: u64 = 100;

fn only_signals(qdisc: &QdiscView) -> bool {
    let option = |name: &str| qdisc.facts.options.get(name).copied();
    let had_room = match qdisc.facts.kind.as_str() {
        "fq_codel" | "codel" => qdisc.stats.get("drop_overlimit").is_some_and(|it| it.value() == 0),
        "cake" => option("memory_peak")
            .zip(option("memory_limit"))
            .is_some_and(|(peak, limit)| peak < limit / 10 * 9),
        _ => false,
    };
    had_room && qdisc.stats.or_zero("drops") <= qdisc.stats.or_zero("packets") / RAREST
}

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, device) in view.devices().filter(|_| !view.is_live()) {
        let signalling = device.qdiscs.iter().filter(|qdisc| only_signals(qdisc));
        let signals = signalling.map(|it| it.stats.or_zero("drops")).fold(0, u64::saturating_add);
        let dropped = ledger.balance(spot, Counter::Qdisc);
        if dropped == 0 || signals < dropped {
            continue;
        }
        ledger.debit(spot, Counter::Qdisc, dropped);
        let finding = ledger.remark(RULE.cause, Confidence::Likely, spot);
        (finding.severity, finding.packets) = (Severity::Harmless, Some(dropped));
        finding
            .evidence
            .extend(Counter::Qdisc.read(view, spot).map(|(name, it)| it.evidence(name)));
        finding.summary = format!(
            "The queue of {} dropped {} to slow their senders, and never reached its limit.",
            view.the_device(spot),
            count(dropped, "packet")
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    let codel = |scene: Scene, sent, overflowed| {
        scene.device("eth0", None).qdisc("fq_codel", None, 30).with(|device| {
            device.qdiscs[0].stats.set("packets", sent);
            device.qdiscs[0].stats.set("drop_overlimit", overflowed);
        })
    };
    Cases {
        fire: vec![(codel(Scene::pasted(), 90_000, 0), Some(30))],
        near_miss: vec![
            codel(Scene::pasted(), 90_000, 30),
            codel(Scene::pasted(), 100, 0),
            codel(Scene::counters(), 90_000, 0),
        ],
    }
}
