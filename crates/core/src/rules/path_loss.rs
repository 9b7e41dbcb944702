//! Packets were lost somewhere that cannot be seen from here.

use super::prelude::*;
use crate::ledger::warn_of_total;

pub const RULE: Rule = Rule {
    cause: Cause::PathLoss,
    needs: &[],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
Packets entered a stretch of the path and did not come out, and nothing that dropsleuth \
could see says why. Captures at several points or a probe between two hosts measure it. On \
one host it is inferred from TCP retransmissions that the receiver did not report as \
duplicates, when the host itself dropped nothing.

Narrow the stretch down: run `dropsleuth diagnose` on the other end and on the hosts in \
between, or compare captures along the path with `dropsleuth pcap`.";

/// Congestion control probes for bandwidth by causing some loss, so little of it is no fault.
const LEAST_SHARE: f64 = 0.01;
const LEAST_SEGMENTS: u64 = 20;

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    super::measured::check(view, ledger);
    // Drops that were found explain the retransmissions, and must not be counted again.
    if ledger.findings().iter().any(|finding| finding.severity == Severity::Loss) {
        return;
    }
    for spot in view.namespace_spots() {
        let protocols = &view.namespace(spot).protocols;
        let (Some(resent), Some(sent)) =
            (protocols.moved("TcpRetransSegs"), protocols.moved("TcpOutSegs"))
        else {
            continue;
        };
        let duplicates = protocols.or_zero("TcpExtTCPDSACKRecvSegs").max(
            protocols.or_zero("TcpExtTCPDSACKRecv") + protocols.or_zero("TcpExtTCPDSACKOfoRecv"),
        );
        let needed = resent
            .value()
            .saturating_sub(duplicates)
            .saturating_sub(protocols.or_zero("TcpExtTCPSynRetrans"));
        if needed < LEAST_SEGMENTS || (needed as f64) < sent.value() as f64 * LEAST_SHARE {
            continue;
        }
        let finding = ledger.remark(RULE.cause, Confidence::Possible, spot);
        finding.evidence = vec![resent.evidence("TcpRetransSegs"), sent.evidence("TcpOutSegs")];
        finding.summary = format!(
            "TCP had to send {} again ({} of all), and no drop that is visible here explains it.",
            count(needed, "segment"),
            share(needed, sent.value()),
        );
        if resent.is_total() {
            warn_of_total(finding);
        }
        finding.next_step("Find the connections that retransmit.", view.command(spot, "ss -tin"));
        finding.next_step(
            "Look for the drop at their other end and on the hosts in between.",
            "sudo dropsleuth diagnose".to_owned(),
        );
    }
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
