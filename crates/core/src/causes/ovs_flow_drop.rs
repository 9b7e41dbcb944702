//! A flow of Open vSwitch's datapath dropped the packet.

use super::prelude::*;
use crate::model::Audience;

rule! {
    OVS_FLOW_DROP = "ovs-flow-drop",
    title: "dropped by an Open vSwitch flow",
    listings: &[FLOWS],
    signatures: &[SIGNATURE],
    meets_merged: Merged::Any,
    may_be_intended: true,
}

const DOC: &str = "\
The packet matched a flow that sends it nowhere: an OpenFlow `drop`, an OVN ACL or security \
group, port security, a meter, or a table with no matching rule. That is often intended; \
`--ignore ovs-flow-drop` turns it harmless.

From Linux 6.6 the trace shows it as OVS_DROP_LAST_ACTION, OVS_DROP_EXPLICIT or OVS_DROP_METER. \
Older kernels free the packet as if it had been delivered, so there, and without tracing, the \
count comes from the datapath's flows that have no action. Those expire after about ten idle \
seconds, and the first packet of each is dropped in ovs-vswitchd and not counted. Flows are read \
only while there are at most 20,000.

Follow one of the packets through the OpenFlow tables to find the rule.";

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("*DROP_LAST_ACTION"),
        Site::reason("*DROP_EXPLICIT"),
        Site::reason("*DROP_METER"),
    ],
    shared_sites: &[Site::function("do_execute_actions"), Site::function("ovs_execute_actions")],
    counters: &[Counter::Ovs("flow_drops")],
    hints: &[],
};

const FLOWS: Reading = Reading {
    listing: Listing::DroppingFlow,
    unit: Unit::Counter,
    severity: Severity::Loss,
    confidence: Confidence::Confirmed,
    summary: "Open vSwitch dropped {amount}, possibly as intended, by {names}.",
    remedy: Some(
        "If they are wanted, add a flow of higher priority for them, or change the ACL or port security behind this one.",
    ),
    next_step: None,
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    // A switch floods broadcasts to tables that have no use for them all day long.
    let is_unicast = |drops: &TracedDrops| drops.site.audience != Audience::Group;
    // Flows cannot always tell broadcasts apart, so they count only where the trace is blind.
    let has_reasons = view.drops.iter().any(|drops| Site::any_matches(SIGNATURE.sites, drops.site));
    let most = if has_reasons { 0 } else { u64::MAX };
    let claim = |spot| ledger.claim_where(spot, &SIGNATURE, most, is_unicast);
    let losses: Vec<_> =
        view.namespace_spots().filter_map(claim).flat_map(Loss::by_device).collect();
    for loss in losses {
        let is_metered = loss
            .has_site(|site| site.reason.as_deref().is_some_and(|name| name.ends_with("METER")));
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_after(loss.spot, "Open vSwitch flow");
        finding.summary = format!(
            "{} of Open vSwitch dropped {}{}, possibly as intended.",
            if is_metered { "A meter or flow" } else { "A flow" },
            count(loss.packets, "packet"),
            view.on_device(loss.spot)
        );
        finding.remedy(
            "If they are wanted, change the OpenFlow rule, ACL or meter that drops them.",
            None,
        );
        finding.next_step(
            "Find their flow, then give it to `ovs-appctl ofproto/trace` to see the rule behind it.",
            view.command(loss.spot, "ovs-dpctl dump-flows --names | grep -E 'actions:(drop|.*meter)'"),
        );
        finding.note("If this is intended, --ignore ovs-flow-drop counts it as harmless.");
    }
}

#[cfg(test)]
fn cases() -> Cases {
    let traced = || Scene::traced().drops("OVS_DROP_LAST_ACTION", "do_execute_actions", 30);
    Cases {
        fire: vec![
            (traced(), Some(30)),
            (traced().ovs("flow_drops", 30), Some(30)),
            (Scene::counters().ovs("flow_drops", 30), Some(30)),
        ],
        near_miss: vec![
            traced().multicast().ovs("flow_drops", 30),
            Scene::counters().ovs("hit", 500).ovs("flow_drops", 0),
        ],
    }
}
