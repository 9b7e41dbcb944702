//! A Linux bridge would not forward a frame.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::BridgeDrop,
    needs: &[Need::Tracing],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A bridge drops a frame when the port is not forwarding (spanning tree), when the frame's \
VLAN is not allowed on the port, when its source address is invalid, or when it may not \
leave by the port that its destination is behind (isolated ports, or the port that it came \
from).

No counter records most of these: only the trace shows them.

Check the port's state, its VLANs and its isolation with the `bridge` command.";

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("BRIDGE_*").unicast(),
        Site::reason("MAC_INVALID_SOURCE").at("br_*").unicast(),
        Site::reason("NO_TX_TARGET").at("br_*").unicast(),
        Site::function("br_handle_*").unicast(),
        Site::function("br_allowed_*").unicast(),
        Site::function("__allowed_ingress").unicast(),
        Site::function("*br_forward").unicast(),
        Site::function("br_flood").unicast(),
        Site::function("br_pass_frame_up").unicast(),
    ],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let (spot, device) = (loss.spot, view.device(loss.spot));
        let bridge = device
            .and_then(|port| port.master)
            .filter(|&master| view.device_name(master).is_some());
        let state = device
            .and_then(|port| port.facts.bridge_port_state.as_deref())
            .filter(|&state| state != "forwarding");
        let port = view.device_word(spot);
        let (why, remedy, look) = match state {
            Some(state) => (
                format!("the port is {state}"),
                "Find out why spanning tree holds the port back, or set it to forwarding.",
                format!("bridge -d link show dev {port}"),
            ),
            None if loss.has_site(|site| {
                site.function.contains("allowed") || site.function.contains("vlan")
            }) =>
            {
                (
                    "their VLAN is not allowed on the port".to_owned(),
                    "Add the VLAN to the ports with bridge vlan add.",
                    "bridge vlan show".to_owned(),
                )
            }
            None if loss.has_site(|site| site.reason.as_deref() == Some("MAC_INVALID_SOURCE")) => (
                "their source address is zero or multicast".to_owned(),
                "Give the sender a valid MAC address.",
                format!("tcpdump -c 10 -eni {port}"),
            ),
            None => (
                "no port was allowed to carry them on".to_owned(),
                "Check the state, isolation, hairpin and flood settings of the ports.",
                "bridge -d link show".to_owned(),
            ),
        };
        let name = bridge.map_or("bridge", |bridge| view.the_device(bridge));
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = view.lost_after(spot, name);
        finding.summary = format!(
            "The bridge{} dropped {} from {}: {why}.",
            bridge.map(|_| format!(" {name}")).unwrap_or_default(),
            count(loss.packets, "frame"),
            view.the_device(spot),
        );
        finding.remedy(remedy, view.command(spot, look));
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::traced().device("port0", Some("veth")).drops(
                    "BRIDGE_INGRESS_STP_STATE",
                    "br_handle_frame",
                    40,
                ),
                Some(40),
            ),
            (Scene::traced().device("port0", Some("veth")).drops("", "br_forward", 40), Some(40)),
        ],
        near_miss: vec![
            Scene::traced()
                .device("port0", Some("veth"))
                .drops("NO_TX_TARGET", "br_flood", 4)
                .multicast(),
        ],
    }
}
