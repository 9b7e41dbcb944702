//! TCP refused segments or connections for their timestamps.

use super::prelude::*;

rule! {
    TCP_TIMESTAMP_REJECT = "tcp-timestamp-reject",
    title: "refused for an old timestamp",
}

const DOC: &str = "\
TCP refuses a segment whose timestamp is older than one that it has seen (PAWS). That is right for \
a stale duplicate, and stalls a connection if a middlebox rewrites timestamps. Before Linux 4.12, \
`net.ipv4.tcp_tw_recycle` also refused the SYNs of clients that share an address behind NAT.

It is read from `PAWSEstab` and `PAWSPassive` in text. On a live host, refused data is \
`other-kernel-drop`.

Turn `tcp_tw_recycle` off, and mend whatever rewrites timestamps.";

const SEGMENTS: Counter = Protocol("TcpExtPAWSEstab");
const SYNS: Counter = Protocol("TcpExtPAWSPassive");
/// Reordering causes this many, or one in so many segments, on a healthy host.
const FEW: u64 = 10;
const RARE: u64 = 10_000;

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots().filter(|_| !view.is_live()) {
        refused_syns(view, ledger, spot);
        let protocols = &view.namespace(spot).protocols;
        let Some((name, refused)) = SEGMENTS.read(view, spot) else { continue };
        // Such an increase is known to be data, and is `other-kernel-drop` as on a live host.
        let is_data = !refused.is_total() && protocols.get("TcpExtPAWSOldAck").is_some();
        if is_data || refused.value() <= FEW.max(protocols.or_zero("TcpInSegs") / RARE) {
            continue;
        }
        let finding = ledger.remark(RULE.cause, Confidence::Possible, spot);
        finding.severity = Severity::Risk;
        finding.evidence.push(refused.evidence(name));
        finding.summary = format!(
            "TCP refused {} for an old timestamp. They may be stale duplicates, or wanted data whose timestamps a middlebox rewrote.",
            count(refused.value(), "segment")
        );
        finding.next_step(
            "See whether TS val steps back within a connection that stalls.",
            view.command(spot, "tcpdump -nn -c 200 -i any tcp"),
        );
    }
}

fn refused_syns<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, spot: Spot) {
    let packets = ledger.debit(spot, SYNS, u64::MAX);
    if packets == 0 {
        return;
    }
    ledger.debit(spot, Protocol("TcpExtListenDrops"), packets);
    let counters = SYNS.read(view, spot).into_iter().collect();
    let finding = ledger.book(RULE.cause, &Loss::counted(spot, packets, counters));
    finding.summary = format!(
        "TCP refused {} whose timestamp was older than the last from that address, as tcp_tw_recycle does to clients behind NAT.",
        count(packets, "SYN")
    );
    finding.remedy(
        "Turn tcp_tw_recycle off.",
        view.set_sysctls(spot, &[("net.ipv4.tcp_tw_recycle", Value::Number(0))]),
    );
}

#[cfg(test)]
fn cases() -> Cases {
    let refused = |scene: Scene| scene.protocol("TcpExtPAWSEstab", 500);
    let syns = Scene::pasted().protocol("TcpExtPAWSPassive", 70).protocol("TcpExtListenDrops", 70);
    Cases {
        fire: vec![(refused(Scene::pasted()), None), (syns, Some(70))],
        near_miss: vec![
            refused(Scene::counters()),
            refused(Scene::pasted()).protocol("TcpInSegs", 90_000_000),
        ],
    }
}
