//! IPsec had no state for a packet, or its policy refused it.

use super::prelude::*;

rule! {
    IPSEC_DROP = "ipsec-drop",
    title: "dropped by IPsec",
    outranks: &[Cause::NO_ROUTE],
    is_everyday: true,
}

const DOC: &str = "\
IPsec drops a packet that has no security association (a state), that fails its state's checks, \
or that a policy does not allow. A few are lost at many a rekeying.

It is read from `/proc/net/xfrm_stat` in text, not on a live host. The counter names the check.

Compare `ip xfrm state` and `ip xfrm policy` at both ends, and read the IKE daemon's log.";

const STATE: &str = "Have the IKE daemon set the tunnel up again, and see in its log why the state was missing or differed.";
const POLICY: &str = "If the packets are wanted, make the policies' selectors, templates and reqids agree with the states at both ends.";
const BLOCK: &str = "If the packets are wanted, remove the blocking policy or put one of higher priority before it.";
const REPLAY: &str = "Widen the replay window, or end the reordering on the path.";
/// Each counter, what it means, and what helps.
const COUNTERS: &[(&str, &str, &str)] = &[
    ("XfrmInNoStates", "no state has their SPI", STATE),
    ("XfrmInStateProtoError", "they failed decryption or authentication", STATE),
    ("XfrmInStateModeError", "they did not fit their state's mode", STATE),
    ("XfrmInStateSeqError", "they were replayed, or outside the replay window", REPLAY),
    ("XfrmInStateExpired", "their state had expired", STATE),
    ("XfrmInStateMismatch", "their encapsulation or addresses did not fit their state", STATE),
    ("XfrmInStateInvalid", "their state was not valid", STATE),
    (
        "XfrmInTmplMismatch",
        "they did not come through the state that the policy's template asks for",
        POLICY,
    ),
    ("XfrmInNoPols", "no policy allows them in", POLICY),
    ("XfrmInPolBlock", "an inbound policy blocks them", BLOCK),
    ("XfrmInPolError", "their policy could not be looked up", POLICY),
    ("XfrmInHdrError", "their header was malformed", STATE),
    ("XfrmInBufferError", "they had too many layers of IPsec", POLICY),
    ("XfrmInError", "they could not be processed on arrival", STATE),
    ("XfrmOutNoStates", "their policy has no state yet", STATE),
    ("XfrmOutStateProtoError", "they could not be encrypted", STATE),
    (
        "XfrmOutStateModeError",
        "they could not be encapsulated, as when they are too large",
        "Lower the MTU of the route into the tunnel, or clamp the TCP MSS.",
    ),
    ("XfrmOutStateSeqError", "their state ran out of sequence numbers", STATE),
    ("XfrmOutStateExpired", "their state had expired", STATE),
    ("XfrmOutStateInvalid", "their state was not valid", STATE),
    ("XfrmOutPolBlock", "an outbound policy blocks them", BLOCK),
    ("XfrmOutPolDead", "their policy was being removed", POLICY),
    ("XfrmOutPolError", "their policy could not be resolved", POLICY),
    ("XfrmOutBundleGenError", "no route could be built through their states", POLICY),
    ("XfrmOutBundleCheckError", "the route through their states was stale", POLICY),
    ("XfrmOutError", "they could not be processed for sending", STATE),
    ("XfrmFwdHdrError", "their header could not be read for forwarding", POLICY),
    ("XfrmAcquireError", "their state was still being negotiated", STATE),
];

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots().filter(|_| !view.is_live()) {
        for &(name, why, remedy) in COUNTERS {
            let packets = ledger.debit(spot, Protocol(name), u64::MAX);
            if packets == 0 {
                continue;
            }
            // A local sender takes the missing state for a missing route.
            if name == "XfrmOutNoStates" {
                ledger.debit(spot, Protocol("IpOutNoRoutes"), packets);
            }
            let counters = Protocol(name).read(view, spot).into_iter().collect();
            let finding = ledger.book(RULE.cause, &Loss::counted(spot, packets, counters));
            finding.summary = format!("IPsec dropped {}: {why}.", count(packets, "packet"));
            finding.remedy(remedy, None);
            finding.next_step(
                "Compare the policies at both ends.",
                view.command(spot, "ip xfrm policy"),
            );
        }
    }
}

#[cfg(test)]
fn cases() -> Cases {
    let no_state = Scene::pasted().protocol("XfrmOutNoStates", 40).protocol("IpOutNoRoutes", 40);
    Cases {
        fire: vec![(no_state, Some(40))],
        near_miss: vec![Scene::pasted().protocol("XfrmInNoStates", 0)],
    }
}
