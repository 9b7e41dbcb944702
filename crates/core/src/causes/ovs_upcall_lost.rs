//! Open vSwitch's datapath had no flow for a packet and could not hand it to ovs-vswitchd.

use super::prelude::*;

rule! {
    OVS_UPCALL_LOST = "ovs-upcall-lost",
    title: "Open vSwitch upcalls lost",
    signatures: &[SIGNATURE],
    outranks: &[Cause::OVS_FLOW_DROP],
    meets_merged: Merged::Any,
}

const DOC: &str = "\
A packet that matches no cached flow goes up to ovs-vswitchd through a netlink socket. When that \
socket is full, or nobody listens, the packet is lost. So new flows suffer and established ones \
do not. Common reasons are a burst of new flows, a flushed flow cache, and handler threads that \
get too little CPU.

It shows as `lost` in `ovs-dpctl show`, and in the trace as a drop in `ovs_dp_process_packet`. \
No device counter moves.

See whether ovs-vswitchd runs and gets CPU, and whether the flow cache is at its limit.";

const SIGNATURE: Signature = Signature {
    shared_sites: &[Site::function("ovs_dp_process_packet")],
    counters: &[Counter::Ovs("lost")],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_after(loss.spot, "upcall to ovs-vswitchd");
        finding.summary = format!(
            "Open vSwitch lost {}{} that matched no cached flow: ovs-vswitchd did not take them in time.",
            count(loss.packets, "packet"),
            view.on_device(loss.spot)
        );
        for name in ["missed", "hit"] {
            let counter = Counter::Ovs(name).read(view, loss.spot);
            finding.evidence.extend(counter.map(|(name, change)| change.evidence(name)));
        }
        finding.remedy(
            "Give the handler threads of ovs-vswitchd more CPU. If the flow cache is at its limit, raise other_config:flow-limit or use rules that match fewer fields.",
            None,
        );
        finding.next_step(
            "See that ovs-vswitchd runs, and that its handler threads get CPU.",
            command!("top -H -b -n 1 -p \"$(pidof -s ovs-vswitchd)\""),
        );
        finding.next_step(
            "Compare the number of flows with the limit.",
            command!("ovs-appctl upcall/show"),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::pasted().ovs("missed", 9000).ovs("lost", 120), Some(120)),
            (Scene::counters().ovs("lost", 120), Some(120)),
            (Scene::traced().ovs("lost", 120).drops("", "ovs_dp_process_packet", 120), Some(120)),
        ],
        near_miss: vec![Scene::pasted().ovs("missed", 9000).ovs("lost", 0)],
    }
}
