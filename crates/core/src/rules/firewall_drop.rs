//! An nftables or iptables rule or policy dropped the packet.

use std::collections::BTreeMap;

use super::firewall_blame::{Basis, Blame, Readings};
use super::prelude::*;
use crate::model::DropRule;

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

The trace shows it as NETFILTER_DROP, without the rule. Conntrack's own drops look the same there \
and are told apart by its counters. The rule is named from the rules' own counters, and by \
following the traced packets through the ruleset; where several rules fit, they are listed \
instead. Without tracing, only rules that have a counter are seen.

If the packets are wanted, accept them before that rule.";

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("NETFILTER_DROP"),
        Site::function("nf_hook_slow*"),
        Site::function("nft_do_chain"),
    ],
    ..Signature::NONE
};

const COUNTER_ORIGIN: &str = "firewall: rule counters";
const RULESET_ORIGIN: &str = "firewall: ruleset";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let mut sums = BTreeMap::new();
    for snapshot in view.recording.snapshots.iter().skip(1) {
        snapshot.firewalls.iter().for_each(|reading| reading.clone().add_to(&mut sums));
    }
    for spot in view.namespace_spots() {
        let namespace = view.namespace(spot);
        let sum = namespace.seen.and_then(|seen| sums.remove(&seen.id)).unwrap_or_default();
        let readings = Readings::new(&sum);
        let none_invalid = namespace.conntrack.get("invalid").is_some_and(|it| it.value() == 0);
        let shares = match ledger.claim(spot, &SIGNATURE) {
            Some(loss) => readings.share_out(loss, none_invalid),
            None if view.is_traced() => continue,
            None => (readings.risen())
                .map(|(rule, rise)| {
                    (Blame::Rule(rule, Basis::Counter), Loss::counted(spot, rise, Vec::new()))
                })
                .collect(),
        };
        for (blame, mut loss) in shares {
            // The examples of a site that several rules share may be another rule's.
            if matches!(blame, Blame::Rule(_, Basis::Counter | Basis::Examples)) {
                loss.traced.iter_mut().for_each(|drops| drops.examples.clear());
            }
            ledger.debit(loss.spot, Conntrack("drop"), loss.packets);
            let finding = ledger.book(RULE.cause, &loss);
            finding.path = view.lost_after(loss.spot, "firewall");
            match blame {
                Blame::Rule(rule, basis) => {
                    name_rule(view, finding, &loss, rule, basis, &readings);
                }
                Blame::Undecided(rules) => list_candidates(view, finding, &loss, &rules),
            }
            finding.note("If this is intended, --ignore firewall-drop counts it as harmless.");
        }
    }
}

fn label(rule: &DropRule) -> String {
    format!("{}: {}", rule.name, rule.text)
}

fn dropped(view: &View, loss: &Loss) -> String {
    format!("The firewall dropped {}{}", count(loss.packets, "packet"), view.on_device(loss.spot))
}

fn name_rule(
    view: &View,
    finding: &mut Finding,
    loss: &Loss,
    rule: &DropRule,
    basis: Basis,
    readings: &Readings,
) {
    finding.place.rule = Some(label(rule));
    finding.summary =
        format!("{}, possibly as intended, by {} ({}).", dropped(view, loss), rule.name, rule.text);
    match (readings.rise(rule.id).filter(|&rise| rise > 0), basis) {
        (Some(rise), _) => {
            finding.cite(format!("the rule's counter rose by {}", number(rise)), COUNTER_ORIGIN);
        }
        (None, Basis::Examples) => {
            finding.cite("no other rule can drop the packets that were sampled", RULESET_ORIGIN);
            let rivals = readings.rivals(rule, loss);
            let rivals = match list(rivals.iter().map(|rival| &rival.name), 3) {
                names if names.is_empty() => "other rules".to_owned(),
                names => names,
            };
            finding.note(format!(
                "The rule was judged from samples. The count includes any packets of the same device and protocol that {rivals} dropped unsampled; `counter` in the rules would tell them apart."
            ));
        }
        (None, _) => finding.cite("no other rule can have dropped them", RULESET_ORIGIN),
    }
    if let Some(flow) = rule.example.filter(|_| loss.examples().next().is_none()) {
        finding.cite(format!("for example {flow}"), crate::ledger::TRACE_ORIGIN);
    }
    finding.remedy(
        "If they are wanted, accept them earlier in that chain.",
        view.command(loss.spot, &rule.listing),
    );
}

fn list_candidates(view: &View, finding: &mut Finding, loss: &Loss, rules: &[&DropRule]) {
    finding.summary = format!("{}, possibly as intended.", dropped(view, loss));
    let Some(first) = rules.first() else {
        finding.remedy(
            "If they are wanted, find the rule or policy that matches them and accept them before it.",
            view.command(loss.spot, "nft list ruleset"),
        );
        if !loss.has_site(|site| site.function.starts_with("nft_")) {
            finding.remedy(
                "With iptables, look for the counter that rises.",
                view.command(loss.spot, "iptables-save -c"),
            );
        }
        return;
    };
    let names = rules.iter().map(|rule| format!("{} ({})", rule.name, rule.text));
    finding.summary += &format!(" The candidates are {}.", list(names, 3));
    for rule in rules {
        finding.cite(format!("candidate {}", label(rule)), RULESET_ORIGIN);
    }
    finding.next_step(
        "To count each rule's part, put `counter` before its verdict (for a policy, end the chain with `counter drop`) and watch again.",
        view.command(loss.spot, &first.listing),
    );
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
