//! NAT found no free source port.

use super::conntrack;
use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::NatPortExhaustion,
    needs: &[Need::Conntrack],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
Source NAT needs a port that is free for the destination. Linux tries the packet's own port \
and then a few runs of ports at random; if all are taken the new connection's first packet \
is dropped, without a log line. Closed connections hold their port for as long as their \
conntrack entry stays.

Conntrack's `insert_failed` and `drop` rise together, and `found`, which counts ports that \
were taken, rises many times faster.

Add source addresses, widen the port range, shorten the hold of closed connections, or reuse \
connections.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let stats = &view.namespace(spot).conntrack;
        let Some(found) = stats.moved("found").filter(|_| stats.moved("searched").is_none()) else {
            continue;
        };
        // A race sees free ports. Totals need a wider margin: on a busy NAT `found` grows all the time.
        let taken_per_failure = found.value() / stats.or_zero("insert_failed").max(1);
        if taken_per_failure < if found.is_total() { 64 } else { 1 } {
            continue;
        }
        let Some(loss) = conntrack::claim_failed_inserts(view, ledger, spot) else { continue };
        let finding = ledger.book(RULE.cause, &loss);
        finding.confidence = Confidence::Likely;
        finding.evidence.push(found.evidence("conntrack found (ports that were taken)"));
        finding.path = view.lost_after(loss.spot, "source NAT");
        finding.summary = format!(
            "NAT found no free source port for {} that began new connections.",
            count(loss.packets, "packet")
        );
        finding.remedy(
            "Give the NAT rule more source addresses or a wider port range.",
            view.command(spot, "nft list ruleset | grep -E 'snat|masquerade'"),
        );
        conntrack::shorten_time_wait(view, spot, finding);
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .conntrack("insert_failed", 40)
                    .conntrack("drop", 40)
                    .conntrack("found", 800),
                Some(40),
            ),
            (
                Scene::traced()
                    .conntrack("insert_failed", 40)
                    .conntrack("drop", 40)
                    .conntrack("found", 800)
                    .drops("NETFILTER_DROP", "nf_hook_slow", 40),
                Some(40),
            ),
        ],
        near_miss: vec![
            Scene::counters()
                .conntrack("insert_failed", 40)
                .conntrack("drop", 40)
                .conntrack("found", 0),
            Scene::counters().conntrack("found", 800),
        ],
    }
}
