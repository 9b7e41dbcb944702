//! An nftables or iptables rule or policy dropped the packet.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::FirewallDrop,
    needs: &[Need::Tracing],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A rule or a chain's policy said `drop` or `reject`. That is often intended, so these \
findings rank last, and `--ignore firewall-drop` turns them harmless.

No kernel counter records it; only the trace does, as NETFILTER_DROP. Conntrack's own drops \
look the same there and are told apart by its counters.

If the packets are wanted, find the rule whose counter rises and accept them before it.";

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("NETFILTER_DROP"),
        Site::function("nf_hook_slow*"),
        Site::function("nft_do_chain"),
    ],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let is_nftables = loss.has_site(|site| site.function.starts_with("nft_"));
        ledger.debit(loss.spot, Conntrack("drop"), loss.packets);
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_after(loss.spot, "firewall");
        finding.summary = format!(
            "The firewall dropped {}{}, possibly as intended.",
            count(loss.packets, "packet"),
            view.on_device(loss.spot)
        );
        finding.remedy(
            "If they are wanted, find the rule or policy that matches them and accept them before it.",
            view.command(loss.spot, "nft list ruleset"),
        );
        if !is_nftables {
            finding.remedy(
                "With iptables, look for the counter that rises.",
                view.command(loss.spot, "iptables-save -c"),
            );
        }
        finding.note("If this is intended, --ignore firewall-drop counts it as harmless.");
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::traced()
                    .drops("NETFILTER_DROP", "nft_do_chain", 33)
                    .protocol("IpOutDiscards", 33),
                Some(33),
            ),
            (Scene::traced().drops("", "nf_hook_slow", 33), Some(33)),
        ],
        near_miss: vec![Scene::traced().conntrack("drop", 33).entries(100, 100).drops(
            "NETFILTER_DROP",
            "nf_hook_slow",
            33,
        )],
    }
}
