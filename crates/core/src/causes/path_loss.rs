//! Packets were lost somewhere that cannot be seen from here.

mod measured;
mod resent;

use super::prelude::*;

rule! {
    PATH_LOSS = "path-loss",
    title: "lost on the path",
    listings: &[SYNS],
    watches: &[
        "TcpRetransSegs",
        "TcpExtTCPSynRetrans",
        "TcpExtTCPDSACKRecv",
        "TcpExtTCPDSACKRecvSegs",
    ],
    turn: Turn::Inference,
    settings: &["mtu", "offload"],
}

const DOC: &str = "\
Packets entered a stretch of the path and did not come out, and nothing that dropsleuth \
could see says why. Captures at several points or a probe between two hosts measure it. On \
one host it is inferred from TCP retransmissions, when the host itself dropped nothing: a \
client's resent SYNs, a client's data that stays unanswered, or more than 1% of all segments \
resent and not reported as duplicates. With tracing, the finding names the peer.

Narrow the stretch down: run `dropsleuth diagnose` on the other end and on the hosts in \
between, or compare captures along the path with `dropsleuth pcap`.";

const SYNS: Reading = Reading {
    listing: Listing::RepeatedSyn,
    unit: Unit::Signs("SYN"),
    severity: Severity::Loss,
    confidence: Confidence::Possible,
    summary: "The capture shows {amount} sent again, to {names}. One capture cannot tell whether the SYN or its answer was lost, or where.",
    remedy: None,
    next_step: Some((
        "Capture at the other end too, and give both files to `dropsleuth pcap`.",
        "tcpdump -i any -c 10000 -w syn.pcap tcp",
    )),
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    measured::check(view, ledger);
    resent::check(view, ledger);
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters().protocol("TcpOutSegs", 10_000).protocol("TcpRetransSegs", 500),
            None,
        )],
        near_miss: vec![
            Scene::counters()
                .protocol("TcpOutSegs", 10_000)
                .protocol("TcpRetransSegs", 500)
                .protocol("TcpExtTCPDSACKRecvSegs", 495),
            Scene::counters()
                .protocol("TcpOutSegs", 10_000)
                .protocol("TcpRetransSegs", 500)
                .protocol("TcpInCsumErrors", 500),
        ],
    }
}
