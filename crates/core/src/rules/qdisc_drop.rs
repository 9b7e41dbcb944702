//! A device's transmit queue dropped packets.

use super::prelude::*;
use crate::ledger::holds_filters;
use crate::view::QdiscView;

pub const RULE: Rule = Rule {
    cause: Cause::QdiscDrop,
    needs: &[Need::Qdiscs],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A queueing discipline holds the packets that wait to be sent. It drops when its limit is \
reached, when a shaper's rate is exceeded for too long, when one flow takes more than its \
share (fq), or on purpose to signal congestion (fq_codel) or to emulate loss (netem).

It shows in `tc -s qdisc` and as QDISC_DROP in the trace. A root qdisc's count includes its \
children's. A local sender also sees the same packets in `IpOutDiscards` and \
`UdpSndbufErrors`.

Raise the rate or the limit if the drops are not wanted, or pace the sender.";

const UNICAST: &[Site] = &[
    Site::reason("QDISC_*").unicast(),
    Site::reason("FQ_*").unicast(),
    Site::reason("CAKE_*").unicast(),
];
/// A device without a carrier discards its own multicast as QDISC_DROP too, and counts no qdisc drop.
const SIGNATURE: Signature = Signature {
    sites: UNICAST,
    shared_sites: &[
        Site::reason("QDISC_*"),
        Site::reason("FQ_*"),
        Site::reason("CAKE_*"),
        Site::function("*kfree_skb_list*"),
        Site::function("__dev_queue_xmit"),
        Site::function("__dev_xmit_skb"),
        Site::function("*_enqueue"),
        Site::function("*_dequeue*"),
        Site::function("drop_func"),
    ],
    counters: &[Counter::Qdisc],
    hints: &[],
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, device) in view.devices() {
        let Some(loss) = ledger.claim(spot, &SIGNATURE) else { continue };
        let queues = || device.qdiscs.iter().filter(|qdisc| !holds_filters(qdisc));
        // mq only gathers its children, which are the ones that drop.
        let dropping = queues().filter(|qdisc| qdisc.stats.moved("drops").is_some());
        let culprit = dropping
            .min_by_key(|qdisc| (qdisc.facts.kind.starts_with("mq"), qdisc.facts.parent.is_some()));
        let kind = culprit.map_or("transmit", |qdisc| &qdisc.facts.kind);
        if culprit.is_none() {
            ledger.debit(spot, Link("tx_dropped"), loss.packets);
        }
        let finding = ledger.book(RULE.cause, &loss);
        finding.place.direction = Some(Direction::Egress);
        finding.path = view.lost_leaving(spot, Some(&format!("{kind} queue")));
        let root = queues().find(|qdisc| qdisc.facts.parent.is_none());
        finding.out_of = out_of(&loss, root.and_then(|root| root.stats.get("packets")));
        let why = match culprit {
            Some(qdisc) => advise(view, spot, qdisc, finding),
            None if device.facts.carrier == Some(false) || device.facts.up == Some(false) => {
                finding.remedy(
                    "Bring the link, or its other end, up.",
                    view.command(spot, format!("ip link show dev {}", view.device_word(spot))),
                );
                "the device has no carrier".to_owned()
            }
            None => "it was full or being replaced".to_owned(),
        };
        if finding.remedies.is_empty() {
            finding.remedy(
                "Raise the queue's limit or rate, or pace the sender.",
                view.command(spot, format!("tc -s qdisc show dev {}", view.device_word(spot))),
            );
        }
        finding.summary = format!(
            "The {kind} queue of {} dropped {}: {why}.",
            view.the_device(spot),
            count(loss.packets, "packet")
        );
    }
}

/// Adds the remedy for this kind of qdisc, and says why it dropped.
fn advise(view: &View, spot: Spot, qdisc: &QdiscView, finding: &mut Finding) -> String {
    let (facts, device) = (qdisc.facts, view.device_word(spot));
    let option = |name: &str| facts.options.get(name).copied();
    let change = |settings: String| {
        let position = facts
            .parent
            .as_deref()
            .map_or("root".to_owned(), |parent| format!("parent {}", shell_word(parent)));
        view.command(
            spot,
            format!(
                "tc qdisc replace dev {device} {position} {} {settings}",
                shell_word(&facts.kind)
            ),
        )
    };
    if let Some(over) = qdisc.stats.moved("flows_plimit") {
        let limit = option("flow_limit").unwrap_or(100);
        finding.evidence.push(over.evidence("flows_plimit"));
        finding.remedy(
            format!("Let one flow queue more than {limit} packets (on each queue of the device), or pace the sender."),
            change(format!("flow_limit {}", limit.saturating_mul(10))),
        );
        return format!("single flows went over their limit of {limit} packets");
    }
    match (facts.kind.as_str(), option("limit")) {
        ("tbf" | "htb" | "hfsc" | "cake", _) => {
            let rate =
                option("rate").map_or("its rate".to_owned(), |bytes| bit_rate(bytes as f64 * 8.0));
            finding.remedy(
                format!("If shaping to {rate} is not meant, raise the rate or remove the shaper; otherwise pace the sender."),
                view.command(spot, format!("tc qdisc show dev {device}")),
            );
            format!("traffic came faster than {rate} for longer than the queue can hold")
        }
        ("netem", _) => {
            finding.remedy(
                "Remove netem if the test is over.",
                view.command(spot, format!("tc qdisc del dev {device} root")),
            );
            "netem emulates a bad network".to_owned()
        }
        ("fq_codel" | "codel" | "pie" | "fq_pie" | "red", _)
            if qdisc.stats.moved("drop_overlimit").is_none() =>
        {
            finding.remedy("The link is the bottleneck: add capacity, or turn on ECN so that TCP is slowed without loss.", None);
            "packets waited too long, and it drops some to slow the senders".to_owned()
        }
        ("pfifo_fast", _) => {
            let length = view
                .device(spot)
                .and_then(|device| device.facts.txqueuelen)
                .unwrap_or(1000)
                .saturating_mul(4);
            finding.remedy(
                format!("Lengthen the queue to {length} packets. A full queue adds delay."),
                view.command(spot, format!("ip link set dev {device} txqueuelen {length}")),
            );
            "it was full".to_owned()
        }
        (_, Some(limit)) => {
            finding.remedy(
                "Lengthen the queue. A full queue adds delay.",
                change(format!("limit {}", limit.saturating_mul(4).max(100))),
            );
            format!("it was full at {}", count(limit, "packet"))
        }
        (_, None) => "it was full".to_owned(),
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .device("eth0", None)
                    .qdisc("tbf", None, 30)
                    .qdisc("bfifo", Some("1:1"), 30)
                    .protocol("IpOutDiscards", 30)
                    .protocol("UdpSndbufErrors", 30),
                Some(30),
            ),
            (
                Scene::traced().device("eth0", None).qdisc("tbf", None, 30).drops(
                    "QDISC_DROP",
                    "__dev_xmit_skb",
                    30,
                ),
                Some(30),
            ),
            (
                Scene::traced().device("eth0", None).qdisc("tbf", None, 30).drops(
                    "",
                    "kfree_skb_list",
                    30,
                ),
                Some(30),
            ),
        ],
        near_miss: vec![
            Scene::counters().device("eth0", None).qdisc("ingress", Some("ffff:fff1"), 30),
            Scene::traced()
                .device("tap0", Some("tun"))
                .drops("QDISC_DROP", "__dev_xmit_skb", 3)
                .multicast(),
        ],
    }
}
